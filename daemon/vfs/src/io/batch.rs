//! A batch of writes that has left its queue.

use bytes::BytesMut;
use mayfly_storage::chunks::{Content, Extent};

use crate::cache::{Origin, WriteQueue};

/// Neighbouring writes below this size travel as one.
const MERGED_BYTES_MAX: usize = 32 << 10;

pub(super) struct TakenWrites {
    pub(super) extents: Vec<Extent>,
    origins: Vec<Origin>,
    /// Those of its bytes that lie in this process.
    pub(super) buffered_bytes: u64,
}

impl TakenWrites {
    pub(super) fn take(writes: &mut WriteQueue, count: usize) -> TakenWrites {
        let (mut extents, mut origins, mut buffered_bytes) = (Vec::new(), Vec::new(), 0);
        for (extent, origin) in writes.queue.drain(..count) {
            writes.queued_bytes -= extent.byte_count();
            buffered_bytes +=
                if matches!(origin, Origin::Daemon) { extent.byte_count() } else { 0 };
            extents.push(extent);
            origins.push(origin);
        }
        TakenWrites { extents: merge(&extents), origins, buffered_bytes }
    }

    /// Gives the bytes back to their writers: in order, so that a kill in between leaves only the
    /// latest writes to be repeated.
    pub(super) fn free(self) {
        for origin in self.origins {
            if let Origin::Client(free) = origin {
                free();
            }
        }
    }
}

/// Joins small writes that follow each other, so that an owner handles each block once.
fn merge(extents: &[Extent]) -> Vec<Extent> {
    let small = |extent: &Extent| matches!(&extent.content, Content::Data(bytes) if bytes.len() < MERGED_BYTES_MAX);
    let runs = extents.chunk_by(|before, after| {
        small(before) && small(after) && before.range().end == after.offset
    });
    let join = |run: &[Extent]| match run {
        [only] => only.clone(),
        _ => {
            let mut joined =
                BytesMut::with_capacity(run.iter().map(Extent::byte_count).sum::<u64>() as usize);
            run.iter().filter_map(Extent::bytes).for_each(|bytes| joined.extend_from_slice(bytes));
            Extent::data(run[0].offset, joined.freeze())
        }
    };
    runs.map(join).collect()
}
