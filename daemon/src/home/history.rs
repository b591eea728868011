//! What an inode records of how it was written: when it was finished, and whether it was.

use mayfly_protocol::{Attr, Errno, Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::inode::Inode;
use super::size::Commit;
use crate::clock::Stamp;
use crate::error::Result;
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::Side;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    /// When the file was made, or last truncated to nothing.
    pub(crate) began: Stamp,
    /// When its bytes last changed.
    pub(crate) changed: Stamp,
    /// Counts the changes other than growth. While it stands, earlier content is a prefix.
    pub(crate) rewrites: u32,
    /// It has been written with `O_APPEND` since it began.
    pub(crate) appended: bool,
    /// The latest open for writing that has led to a commit.
    opened: Stamp,
    /// The latest moment at which a writer was at work that was then killed, or whose append failed.
    abandoned: Stamp,
    /// The latest [`AnnounceWriter`]: its time, and its run unless it told of a close.
    announced: (Stamp, Option<u32>),
}

impl History {
    pub(super) fn begin(now: Stamp) -> History {
        History { began: now, changed: now, ..History::default() }
    }

    /// `size` is the file's size before the commit.
    pub(super) fn commit(&mut self, commit: &Commit, size: u64, now: Stamp) {
        self.changed = now;
        self.opened = self.opened.max(commit.opened);
        if commit.start.is_some_and(|start| start < size) {
            self.rewrites = self.rewrites.wrapping_add(1);
        }
    }

    pub(super) fn resize(&mut self, from: u64, to: u64, now: Stamp) {
        let rewrites = self.rewrites.wrapping_add(u32::from(to < from));
        *self =
            History { changed: now, rewrites, ..if to == 0 { History::begin(now) } else { *self } };
    }

    pub(super) fn abandon(&mut self, at: Stamp) {
        self.abandoned = self.abandoned.max(at);
    }

    /// When its writer was killed, unless another has taken the file up since.
    pub(crate) fn abandoned(&self) -> Option<Stamp> {
        self.of_latest_writer(self.abandoned)
    }

    /// When the file was last known to be open, if its writer's node can no longer tell of a kill:
    /// it is silent, or all daemons have ended since. `run` is `None` for a silent one.
    pub(crate) fn left_open(&self, run: Option<u32>) -> Option<Stamp> {
        let (at, announced_in) = self.announced;
        let is_lost = announced_in.is_some() && announced_in != run;
        self.of_latest_writer(at).filter(|_| is_lost).map(|at| at.max(self.changed))
    }

    fn of_latest_writer(&self, at: Stamp) -> Option<Stamp> {
        Some(at).filter(|at| *at > self.began.max(self.opened))
    }
}

/// A writer that was at work at `at` has been killed with the file open.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Abandon {
    pub(crate) ino: Ino,
    pub(crate) at: Stamp,
}

impl Call for Abandon {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let Some(mut inode) = node.store.get::<Inode>(Side::Own, self.ino.0, 0)? else {
            return Ok(());
        };
        node.clock.observe(self.at);
        inode.history.abandon(self.at);
        node.save_inode(&inode)?;
        node.log_content(&inode.attr);
        Ok(())
    }
}

/// A file has stayed open for writing on the caller's node, or with no `run` is closed again.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct AnnounceWriter {
    pub(crate) ino: Ino,
    pub(crate) at: Stamp,
    pub(crate) run: Option<u32>,
}

impl Call for AnnounceWriter {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let inode = node.store.get::<Inode>(Side::Own, self.ino.0, 0)?;
        let Some(mut inode) = inode.filter(|inode| inode.history.announced.0 < self.at) else {
            return Ok(());
        };
        inode.history.announced = (self.at, self.run);
        node.save_inode(&inode)
    }
}

/// What write-back needs of an inode.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Facts {
    pub(crate) attr: Attr,
    pub(crate) history: History,
    /// Why a write that had returned was lost.
    pub(crate) failed: Option<Errno>,
}

/// Asks for the facts of inodes of one home; `None` for one that is gone.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct GetFacts(pub(crate) Vec<Ino>);

impl GetFacts {
    fn answer(self, node: &Node, side: Side) -> Result<Vec<Option<Facts>>> {
        let facts = |Inode { attr, history, failed, .. }| Facts { attr, history, failed };
        self.0.into_iter().map(|ino| Ok(node.store.get(side, ino.0, 0)?.map(facts))).collect()
    }
}

impl Call for GetFacts {
    type Reply = Vec<Option<Facts>>;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        self.answer(node, Side::Own)
    }

    fn serve_mirror(self, node: &Node) -> Result<Self::Reply> {
        self.answer(node, Side::Mirror)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_report_of_a_kill_spares_what_was_written_since() {
        let mut rewritten = History::begin(1);
        rewritten.resize(10, 0, 3);
        rewritten.abandon(2);
        assert_eq!(rewritten.abandoned(), None);

        let mut resumed = History::begin(1);
        resumed.commit(&Commit { opened: 1, ..Commit::default() }, 0, 4);
        resumed.abandon(2);
        assert_eq!(resumed.abandoned(), Some(2));
        resumed.commit(&Commit { opened: 5, ..Commit::default() }, 0, 6);
        resumed.abandon(2);
        assert_eq!(resumed.abandoned(), None);
    }

    #[test]
    fn an_open_file_is_unfinished_only_if_its_node_cannot_tell() {
        let mut history = History { announced: (2, Some(7)), ..History::begin(1) };
        assert_eq!(
            [Some(7), Some(8), None].map(|run| history.left_open(run)),
            [None, Some(2), Some(2)]
        );
        history.announced = (3, None);
        assert_eq!([Some(8), None].map(|run| history.left_open(run)), [None, None]);
    }

    #[test]
    fn only_growth_keeps_the_earlier_content() {
        let mut history = History::begin(1);
        history.commit(&Commit { start: Some(10), ..Commit::default() }, 10, 2);
        history.resize(20, 30, 3);
        assert_eq!(history.rewrites, 0);
        history.commit(&Commit { start: Some(29), ..Commit::default() }, 30, 4);
        history.resize(30, 0, 5);
        assert_eq!((history.rewrites, history.began), (2, 5));
    }
}
