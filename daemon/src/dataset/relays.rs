//! Relays: how a chunk that all nodes want at once comes not to rest on its owner's bandwidth.
//!
//! The nodes form groups of about √N. Once an owner has sent a chunk to a few nodes, it turns the
//! others away, to one member of their group, which fetches the chunk once and passes it on. No
//! daemon then sends much more than √N copies, and a chunk that few want costs no extra hop.

use std::cell::RefCell;

use mayfly_protocol::{Ino, Rank};
use rustc_hash::FxHashMap;

/// How often an owner sends a chunk before it turns to relays.
const DIRECT_COPIES_MAX: u32 = 4;
/// Beyond this many chunks, the counts start again.
const COUNTED_CHUNKS_MAX: usize = 1024;

/// How often an owner has lately been asked for each chunk.
#[derive(Default)]
pub(super) struct Demand(RefCell<FxHashMap<(Ino, u64), u32>>);

impl Demand {
    /// Counts a request, and says whether it is one too many.
    pub(super) fn is_high(&self, ino: Ino, chunk: u64) -> bool {
        let mut counts = self.0.borrow_mut();
        if counts.len() >= COUNTED_CHUNKS_MAX {
            counts.clear();
        }
        let count = counts.entry((ino, chunk)).or_default();
        *count = count.saturating_add(1);
        *count > DIRECT_COPIES_MAX
    }
}

/// The member of `reader`'s group that passes on `owner`'s chunks. In its own group, the owner.
pub(super) fn relay(reader: Rank, owner: Rank, nodes: u16) -> Rank {
    let group_size = nodes.isqrt().max(DIRECT_COPIES_MAX as u16);
    let first = reader.0 / group_size * group_size;
    Rank(first + owner.0 % group_size % (nodes - first).min(group_size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_daemon_serves_many_more_than_the_root_of_the_nodes() {
        for (nodes, owner) in [(2, 1), (16, 5), (130, 129), (1250, 0), (1250, 700)] {
            let mut readers = FxHashMap::<Rank, u16>::default();
            for reader in 0..nodes {
                *readers.entry(relay(Rank(reader), Rank(owner), nodes)).or_default() += 1;
            }
            let limit = nodes.isqrt() + 2;
            assert_eq!(relay(Rank(owner), Rank(owner), nodes), Rank(owner));
            assert!(readers.len() <= limit.into());
            assert!(readers.iter().all(|(relay, count)| relay.0 < nodes && *count <= limit));
        }
    }
}
