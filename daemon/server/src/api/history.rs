//! What an inode records of how it was written: when it was finished, and whether it was.

use mayfly_base::clock::Stamp;
use mayfly_cluster::{ClusterMap, Tenure};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    /// When the file was made, or last truncated to nothing.
    pub began: Stamp,
    /// When its bytes last changed.
    pub changed: Stamp,
    /// Counts the changes other than growth. While it stands, earlier content is a prefix.
    pub rewrites: u32,
    /// It has been written with `O_APPEND` since it began.
    pub appended: bool,
    /// The latest open for writing that has led to a commit.
    opened: Stamp,
    /// The latest moment at which a writer was at work that was then killed, or whose append failed.
    abandoned: Stamp,
    /// The latest [`AnnounceWriter`](super::AnnounceWriter): its time, and unless it told of a close its run and its node.
    announced: (Stamp, Option<(u32, Tenure)>),
}

impl History {
    pub(crate) fn begin(now: Stamp) -> History {
        History { began: now, changed: now, ..History::default() }
    }

    /// For what a buffer's source had before any other change.
    pub(crate) fn imported() -> History {
        History { changed: 1, ..History::default() }
    }

    /// Whether it was imported, and has been neither written nor, as a directory, given attributes.
    pub fn is_as_imported(&self) -> bool {
        self.changed == History::imported().changed
    }

    /// From the latest writer's open to its last change.
    pub fn writing(&self) -> std::ops::Range<Stamp> {
        self.began.max(self.opened).min(self.changed)..self.changed
    }

    /// `opened` is when its writer opened the file. It `rewrites` if it began below the old size.
    pub(crate) fn commit(&mut self, opened: Stamp, rewrites: bool, now: Stamp) {
        (self.changed, self.opened) = (now, self.opened.max(opened));
        self.rewrites = self.rewrites.wrapping_add(rewrites.into());
    }

    /// Returns false if a later announcement has overtaken this one.
    pub(crate) fn announce(&mut self, at: Stamp, run: Option<(u32, Tenure)>) -> bool {
        let is_news = self.announced.0 < at;
        if is_news {
            self.announced = (at, run);
        }
        is_news
    }

    pub(crate) fn resize(&mut self, from: u64, to: u64, now: Stamp) {
        let rewrites = self.rewrites.wrapping_add(u32::from(to < from));
        *self =
            History { changed: now, rewrites, ..if to == 0 { History::begin(now) } else { *self } };
    }

    pub(crate) fn abandon(&mut self, at: Stamp) {
        self.abandoned = self.abandoned.max(at);
    }

    /// When its writer was killed, unless another has taken the file up since.
    pub fn abandoned(&self) -> Option<Stamp> {
        self.of_latest_writer(self.abandoned)
    }

    /// When the file was last known to be open, if its writer's node can no longer tell of a kill:
    /// it is silent or has been lost, or all daemons have ended since. `run` is `None` for a silent one.
    pub fn left_open(&self, run: Option<u32>, map: &ClusterMap) -> Option<Stamp> {
        let (at, announced_in) = self.announced;
        let is_lost =
            announced_in.is_some_and(|(known, node)| Some(known) != run || !map.has_lasted(node));
        self.of_latest_writer(at).filter(|_| is_lost).map(|at| at.max(self.changed))
    }

    fn of_latest_writer(&self, at: Stamp) -> Option<Stamp> {
        Some(at).filter(|at| *at > self.began.max(self.opened))
    }
}

#[cfg(test)]
mod tests {
    use mayfly_cluster::{Epoch, MapChange};
    use mayfly_protocol::Rank;

    use super::*;

    #[test]
    fn a_late_report_of_a_kill_spares_what_was_written_since() {
        let mut rewritten = History::begin(1);
        rewritten.resize(10, 0, 3);
        rewritten.abandon(2);
        assert_eq!(rewritten.abandoned(), None);

        let mut resumed = History::begin(1);
        resumed.commit(1, false, 4);
        resumed.abandon(2);
        assert_eq!(resumed.abandoned(), Some(2));
        resumed.commit(5, false, 6);
        resumed.abandon(2);
        assert_eq!(resumed.abandoned(), None);
    }

    #[test]
    fn an_open_file_is_unfinished_only_if_its_node_cannot_tell() {
        let mut map = ClusterMap::first(3, 2);
        let node = map.tenure(Rank(1));
        let mut history = History { announced: (2, Some((7, node))), ..History::begin(1) };
        assert_eq!(
            [Some(7), Some(8), None].map(|run| history.left_open(run, &map)),
            [None, Some(2), Some(2)]
        );
        map.apply(&MapChange::Expel(node, 0), Epoch(2));
        assert_eq!(history.left_open(Some(7), &map), Some(2));
        history.announced = (3, None);
        assert_eq!([Some(8), None].map(|run| history.left_open(run, &map)), [None, None]);
    }

    #[test]
    fn only_growth_keeps_the_earlier_content() {
        let mut history = History::begin(1);
        history.commit(0, false, 2);
        history.resize(20, 30, 3);
        assert_eq!(history.rewrites, 0);
        history.commit(0, true, 4);
        history.resize(30, 0, 5);
        assert_eq!((history.rewrites, history.began), (2, 5));
    }
}
