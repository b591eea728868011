//! What a keeper is told and what it answers, in lines of JSON.
//!
//! Its launcher sends [`Order`]s to its standard input, and reads [`Report`]s from its standard
//! output. Any other command can bring it a [`Wish`].

use serde::{Deserialize, Serialize};

use crate::plan::Plan;

/// In the instance folder: where the keeper takes a [`Wish`].
pub(crate) const WISH_SOCKET: &str = "keeper";

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Prepare(Box<Plan>),
    Serve {
        secret: [u8; 32],
        peers: Vec<Vec<String>>,
    },
    /// Outlive the launcher.
    Release,
    Discard,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Listening { rank: u16, addresses: Vec<String> },
    Ready { without_fuse: Option<String> },
    Failed(String),
}

/// How a command on this machine wants the keeper to end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Wish {
    /// Wait for the other nodes, and stage out first.
    Leave,
    Discard,
}
