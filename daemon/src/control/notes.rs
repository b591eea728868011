//! Notes: the few facts about a job's life that every node must know.
//!
//! A note is a file in the node folder, so it outlives a restart of the daemon, and a hook can read
//! it without asking anyone.

use std::path::Path;
use std::{fs, io};

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Note {
    /// Stage-in is complete: from now on there may be something to stage out.
    Ready,
    /// The start failed; the text says why.
    Failed,
    /// Some node has begun to leave. Only the coordinator of that barrier knows.
    Ending,
    /// The batch script has ended, so the job is over on every node.
    Over,
}

impl Note {
    fn file_name(self) -> &'static str {
        match self {
            Note::Ready => "ready",
            Note::Failed => "failed",
            Note::Ending => "ending",
            Note::Over => "over",
        }
    }

    /// The note's text, if it has reached the node.
    pub fn read(self, node_folder: &Path) -> Option<String> {
        fs::read_to_string(node_folder.join(self.file_name())).ok()
    }
}

pub(super) fn write(node: &Node, note: Note, text: &str) -> io::Result<()> {
    let path = node.settings.node_folder.join(note.file_name());
    let draft = path.with_extension("draft");
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}

/// Leaves a note on every node that can be reached.
pub(super) async fn announce(node: &Node, note: Note, text: &str) {
    let post = |rank| node.call(Rank(rank), Post { note, text: text.to_owned() });
    join_all((0..node.settings.nodes).map(post)).await;
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(crate) struct Post {
    note: Note,
    text: String,
}

impl Call for Post {
    type Reply = ();

    async fn serve(self, node: &Node, _: Rank) -> Result<()> {
        Ok(write(node, self.note, &self.text)?)
    }
}
