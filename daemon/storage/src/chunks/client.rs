//! What the chunk store tells and asks whoever lets programs read its backing files.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::{Rc, Weak};

use mayfly_protocol::Ino;

/// The defaults are for a store that no program uses.
pub trait ChunkClient {
    /// `range` is about to be stored in the backing file, for any writer.
    fn storing(&self, _ino: Ino, _range: &Range<u64>) {}

    /// The file has been truncated, and the backing file is about to be.
    fn truncating(&self, _ino: Ino, _size: u64) {}

    /// The file is gone. A node that was cut off while it had it open learns that here.
    fn deleted(&self, _ino: Ino) {}

    /// If so, the backing file stays even if nothing is stored in it.
    fn holds(&self, _ino: Ino) -> bool {
        false
    }

    /// If so, a mapping changes the backing file at any moment, and no twin keeps the bytes that
    /// its checksums were made from.
    fn is_mapper(&self, _ino: Ino) -> bool {
        false
    }

    /// A mapping's stores to `range` are being read before their commit. Whoever gets them has to
    /// hear of the next one, even if the program has put the old bytes back by then.
    fn showing(&self, _ino: Ino, _range: Range<u64>) {}

    /// Has some cached blocks evicted, from a drive or from any. Returns false if none can go.
    fn evict_cached(&self, _drive: Option<usize>) -> bool {
        false
    }

    /// A dataset's chunk, or one that has moved to another node, is to leave its backing file, alone or with the `whole` file. Returns
    /// false if it is needed where it is.
    fn release_chunk(&self, _ino: Ino, _chunk: u64, _whole: bool) -> bool {
        true
    }
}

impl ChunkClient for () {}

/// The client is made after the store, and owns it.
#[derive(Clone, Default)]
pub(super) struct ClientSlot(Rc<OnceCell<Weak<dyn ChunkClient>>>);

impl ClientSlot {
    pub(super) fn set(&self, client: Weak<dyn ChunkClient>) {
        _ = self.0.set(client);
    }

    pub(super) fn get(&self) -> Rc<dyn ChunkClient> {
        self.0.get().and_then(Weak::upgrade).unwrap_or_else(|| Rc::new(()))
    }
}
