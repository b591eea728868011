//! Notes: the few facts about a job's life that every node must know.
//!
//! A note is a file in the node directory, so it outlives a restart of the daemon, and a hook can read
//! it without asking anyone.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_base::clock::now_ns;
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_storage::metadata::MetadataStore;
use rkyv::Archive;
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
    pub(super) rpc: Rc<Rpc>,
    pub(super) metadata: Rc<MetadataStore>,
    pub(super) node_dir: PathBuf,
    pub(super) scratch: PathBuf,
}

impl Notes {
    pub(super) fn serve(self, router: &Router) -> Rc<Notes> {
        let this = Rc::new(self);
        router.add(&this, async |this, Post { note, text }, _| Ok(this.write(note, &text).await?));
        router.add(&this, async |this, GetNotes, _| {
            let read = |note: Note| Some((note, note.read(&this.node_dir)?));
            let notes =
                [Note::Ready, Note::Failed, Note::Over, Note::Output].into_iter().filter_map(read);
            Ok((notes.collect(), unsaved::marked_ns(&this.metadata, &this.scratch).await.ok()))
        });
        this
    }

    pub(super) async fn write(&self, note: Note, text: &str) -> io::Result<()> {
        self.write_dated(note, text, now_ns()).await
    }

    async fn write_dated(&self, note: Note, text: &str, time_ns: i64) -> io::Result<()> {
        if note == Note::Ready && note.read(&self.node_dir).is_none() {
            let (scratch, id) = (self.scratch.clone(), text.to_owned());
            self.metadata.on_device(move || unsaved::write_mark(&scratch, &id, time_ns)).await?;
        }
        note.write(&self.node_dir, text)
    }

    /// Gets the notes that were left while this node was out.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let (notes, marked_ns) = self.rpc.ask_any_member(GetNotes).await?;
        let time_ns = marked_ns.unwrap_or_else(now_ns);
        for (note, text) in notes {
            self.write_dated(note, &text, time_ns).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_up(self: Rc<Self>) {
        loop {
            self.rpc.roster().readmitted().await;
            if let Err(error) = self.catch_up().await {
                tracing::warn!("cannot find out how far the job has come: {error}");
            }
        }
    }
}

/// The reply has the notes that all nodes get, and the time of the mark.
#[derive(Clone, Archive, rkyv::Serialize, rkyv::Deserialize)]
struct GetNotes;

impl Call for GetNotes {
    type Reply = (Vec<(Note, String)>, Option<i64>);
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
    const FOR_OUTSIDERS: bool = true;
}
