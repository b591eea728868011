//! One file's writes on this node.
//!
//! A write is *queued*, then *flushed* (its chunk owners have it), then *committed* (the inode's
//! owner has the size, and other nodes are recalled).

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::Error;
use mayfly_base::clock::Stamp;
use mayfly_protocol::limits::{FILE_BYTES_MAX, PAIR_BYTES};
use mayfly_protocol::{Attr, Rank};
use mayfly_server::api::Commit;
use mayfly_storage::blocks::Ranges;
use mayfly_storage::chunks::{Content, Extent};

/// Flushing starts by itself at this many queued bytes. Less waits for a commit, so that a small
/// file needs one message, and the owner of a pair of chunks gets both at once.
pub(crate) const FLUSH_BYTES: u64 = PAIR_BYTES;
pub(crate) const ANYWHERE: Range<u64> = 0..FILE_BYTES_MAX;
const BATCH_WRITES_MAX: usize = 1024;

/// Where a write's bytes lie.
pub enum Origin {
    /// In this process.
    Daemon,
    /// In a client's arena, until this is called.
    Client(Box<dyn FnOnce()>),
}

#[derive(Default)]
pub(crate) struct WriteQueue {
    pub(crate) queue: VecDeque<(Extent, Origin)>,
    pub(crate) queued_bytes: u64,
    /// The sum of what is queued or in flight.
    pub(crate) queued: Option<Commit>,
    pub(crate) flushed: Option<Commit>,
    /// Writes are committed, and these nodes may still show the old bytes.
    pub(crate) unrefreshed: Option<Vec<Rank>>,
    /// The nodes that the latest commit had to refresh.
    pub(crate) last_exposed: Vec<Rank>,
    /// A task that flushes the queue is on its way.
    pub(crate) scheduled: bool,
    /// The kernel's page cache for FUSE has not seen some of the writes.
    pub(crate) behind_page_cache: bool,
    /// A mapping here has changed the file since this node's first lock on it.
    pub(crate) mapped_stores: bool,
    /// A mapping has changed a byte that another node or front changed too, unknown to it.
    pub(crate) collided: bool,
    pub(crate) quiesced_ticket: u64,
    /// When a program here last opened the file for writing, and last synced it.
    pub(crate) opened: Stamp,
    pub(crate) synced: Stamp,
    pub(crate) error: Option<Error>,
    /// Where the writes that were dropped with that error belonged.
    pub(crate) lost: Vec<Range<u64>>,
    /// Each write that is queued for another node has a reference.
    pub(crate) relays: Rc<()>,
}

impl WriteQueue {
    pub(crate) fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    /// If so and this node is lost, the other makes its write again.
    pub(crate) fn is_relaying(&self) -> bool {
        Rc::strong_count(&self.relays) > 1
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.queued.is_some() || self.flushed.is_some() || self.unrefreshed.is_some()
    }

    /// Leaves it to the next commit to refresh these nodes.
    pub(crate) fn note_unrefreshed(&mut self, ranks: impl IntoIterator<Item = Rank>) {
        let unrefreshed = self.unrefreshed.get_or_insert_default();
        unrefreshed.extend(ranks);
        unrefreshed.sort_unstable();
        unrefreshed.dedup();
    }

    pub(crate) fn note_lost(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.lost.extend(ranges);
        if self.lost.len() > BATCH_WRITES_MAX {
            self.lost = vec![ANYWHERE];
        }
    }

    /// The attributes with these writes.
    pub(crate) fn overlay(&self, mut attr: Attr) -> Attr {
        self.flushed.iter().chain(&self.queued).for_each(|commit| commit.show(&mut attr));
        attr
    }

    /// How many writes, up to `limit`, make a batch of about `bytes`; and a range that holds them.
    /// A batch ends at a multiple of `bytes`, so that those of a long run are whole pairs of chunks.
    ///
    /// It also ends before a write over one of its patches. A batch may be sent twice, and the patch
    /// would then take that write for another writer's.
    pub(crate) fn next_batch(&self, bytes: u64, limit: usize) -> (usize, Range<u64>) {
        let (mut count, mut total, mut start, mut end) = (0, 0, u64::MAX, 0);
        let mut patched = Ranges::default();
        for (extent, _) in self.queue.iter().take(limit.min(BATCH_WRITES_MAX)) {
            if !patched.within(extent.range()).is_empty() {
                break;
            }
            if matches!(extent.content, Content::Patch(_)) {
                patched.add(extent.range());
            }
            (start, end) = (start.min(extent.offset), end.max(extent.range().end));
            (count, total) = (count + 1, total + extent.byte_count());
            if total >= bytes || extent.range().end.is_multiple_of(bytes) {
                break;
            }
        }
        (count, start..end)
    }
}

#[cfg(test)]
mod tests {
    use mayfly_storage::chunks::Patch;

    use super::*;

    #[test]
    fn a_batch_ends_before_a_write_over_one_of_its_patches() {
        let data = |offset| Extent::data(offset, vec![2].into());
        let patch = Patch { old: vec![0; 8].into(), new: vec![1; 8].into(), is_applied_here: true };
        let patch = Extent { offset: 8, content: Content::Patch(patch) };
        let queue = [data(9), patch, data(16), data(15)].map(|extent| (extent, Origin::Daemon));
        let writes = WriteQueue { queue: queue.into(), ..WriteQueue::default() };
        assert_eq!(writes.next_batch(FLUSH_BYTES, usize::MAX), (3, 8..17));
    }
}
