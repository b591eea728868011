//! What a keeper is told and what it answers, in lines of JSON.
//!
//! Its launcher sends [`Order`]s to its standard input, and reads [`Report`]s from its standard
//! output. Any other command can bring it a [`Wish`].

use std::time::Duration;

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
    /// Wait for the other nodes, bringing them any `trouble` of this one. On rank 0, then stage in.
    Open {
        hosts: Vec<String>,
        trouble: Option<String>,
        stage_in_deadline: Duration,
    },
    End(Wish),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Listening {
        rank: u16,
        addresses: Vec<String>,
    },
    Ready {
        without_fuse: Option<String>,
    },
    Failed(String),
    /// A command has ended the instance on purpose, and nothing in it is needed.
    Discarded,
}

/// What the task prolog brings in place of a [`Wish`]: the process that is about to become the script.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchScript {
    pub(crate) pid: u32,
}

/// How a command on this machine wants the keeper to end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Wish {
    /// Wait for the other nodes, and stage out first.
    Leave,
    /// At once. Unsaved results are kept.
    Stop,
    Discard,
}
