//! Notes: the few facts about a job's life that every node must know.
//!
//! A note is a file in the node directory, so it outlives a restart of the daemon, and a hook can read
//! it without asking anyone.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use futures::future::join_all;
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Router, Rpc};
use serde::{Deserialize, Serialize};

use super::unsaved;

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
    pub fn read(self, node_dir: &Path) -> Option<String> {
        fs::read_to_string(node_dir.join(self.file_name())).ok()
    }

    /// Leaves the note on one node.
    pub fn write(self, node_dir: &Path, text: &str) -> io::Result<()> {
        let path = node_dir.join(self.file_name());
        let draft = path.with_extension("draft");
        fs::write(&draft, text)?;
        fs::rename(draft, path)
    }
}

/// This node's notes.
pub(super) struct Notes {
    pub(super) node_dir: PathBuf,
    pub(super) scratch: PathBuf,
}

impl Notes {
    pub(super) fn serve(self, router: &Router) -> Rc<Notes> {
        let this = Rc::new(self);
        router.add(&this, async |this, Post { note, text }, _| Ok(this.write(note, &text)?));
        this
    }

    pub(super) fn write(&self, note: Note, text: &str) -> io::Result<()> {
        if note == Note::Ready && note.read(&self.node_dir).is_none() {
            unsaved::write_mark(&self.scratch, text)?;
        }
        note.write(&self.node_dir, text)
    }
}

/// Leaves a note on every node that can be reached, and returns the ranks of the others.
pub(super) async fn announce(rpc: &Rpc, note: Note, text: &str) -> Vec<u16> {
    let post = async |rank| {
        rpc.call(Rank(rank), Post { note, text: text.to_owned() }).await.err().map(|_| rank)
    };
    join_all((0..rpc.map().nodes()).map(post)).await.into_iter().flatten().collect()
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Post {
    note: Note,
    text: String,
}

impl Call for Post {
    type Reply = ();
}
