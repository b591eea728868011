//! Notes: the few facts about a job's life that every node must know.
//!
//! A note is a file in the node folder, so it outlives a restart of the daemon, and a hook can read
//! it without asking anyone.

use std::path::Path;
use std::{fs, io};

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::{Deserialize, Serialize};

use super::unsaved;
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
    /// Stage-in is complete: from now on there may be something to stage out. The text is the
    /// instance's id.
    Ready,
    /// The start failed; the text says why.
    Failed,
    /// Some node has begun to leave. Only the coordinator of that barrier knows.
    Ending,
    /// The batch script has ended, so the job is over on every node.
    Over,
    /// The other nodes have left without this one.
    Left,
    /// The final stage-out has failed; the text says why.
    Unsaved,
    /// The text is the path of the Slurm job's output.
    Output,
}

impl Note {
    fn file_name(self) -> &'static str {
        match self {
            Note::Ready => "ready",
            Note::Failed => "failed",
            Note::Ending => "ending",
            Note::Over => "over",
            Note::Left => "left",
            Note::Unsaved => "unsaved",
            Note::Output => "output",
        }
    }

    /// The note's text, if it has reached the node.
    pub fn read(self, node_folder: &Path) -> Option<String> {
        fs::read_to_string(node_folder.join(self.file_name())).ok()
    }

    /// Leaves the note on one node.
    pub fn write(self, node_folder: &Path, text: &str) -> io::Result<()> {
        let path = node_folder.join(self.file_name());
        let draft = path.with_extension("draft");
        fs::write(&draft, text)?;
        fs::rename(draft, path)
    }
}

pub(super) fn write(node: &Node, note: Note, text: &str) -> io::Result<()> {
    let folder = &node.settings.node_folder;
    if note == Note::Ready && note.read(folder).is_none() {
        unsaved::write_mark(&node.settings.scratch, text)?;
    }
    note.write(folder, text)
}

/// Leaves a note on every node that can be reached, and returns the ranks of the others.
pub(super) async fn announce(node: &Node, note: Note, text: &str) -> Vec<u16> {
    let post = async |rank| {
        node.call(Rank(rank), Post { note, text: text.to_owned() }).await.err().map(|_| rank)
    };
    join_all((0..node.settings.nodes).map(post)).await.into_iter().flatten().collect()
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
