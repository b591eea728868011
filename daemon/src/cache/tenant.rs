//! How the cache follows what this node's own home does to the images.

use std::ops::Range;

use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Rank};

use crate::error::Result;
use crate::home::Tenant;
use crate::node::Node;
use crate::store::Side;

impl Tenant for Node {
    fn note_stored(&self, ino: Ino, range: &Range<u64>) {
        let Some(file) = self.file(ino) else { return };
        // A plain `read` would run past the size, through holes where other bytes are yet to come.
        if file.state_mut().blocks.complete_size.take_if(|size| range.end > *size).is_some() {
            self.publish(&file);
            self.shared_cache().advance_stamp(ino);
        }
    }

    fn cut_cached(&self, ino: Ino, size: u64) {
        let Some(file) = self.file(ino) else { return };
        let mut state = file.state_mut();
        state.inode.attr.size = state.inode.attr.size.min(size);
        state.blocks.cuts += 1;
        state.cut_ticket = Some(state.recalled_ticket);
        self.outdate_blocks(&mut state);
        let freed = state.blocks.chunks.split_off(&size.div_ceil(CHUNK_BYTES));
        self.room.cached.subtract(freed.values().map(|chunk| chunk.occupied.bytes()).sum());
        if let Some(mapping) = state.mapping_mut() {
            mapping.cut(size);
        }
        drop(state);
        self.cut_twin(ino, size);
        self.publish(&file);
        self.shared_cache().advance_stamp(ino);
    }

    fn forget_deleted(&self, ino: Ino) {
        let Some(file) = self.file(ino) else { return };
        let mut state = file.state_mut();
        (state.fresh, state.may_write, state.unlinked) = (false, false, true);
        self.drop_names(&mut state);
        self.shared_cache().withdraw(ino);
        self.mark_busy(ino);
    }

    fn drop_unused_image(&self, ino: Ino) -> Result<()> {
        if self.file(ino).is_none() && !self.owns_chunks_of(Side::Own, ino)? {
            self.images.remove(Side::Own, ino);
        }
        Ok(())
    }

    fn is_mapped_for_writing(&self, ino: Ino) -> bool {
        self.is_mapper(ino) || self.images.twin(ino).is_some()
    }

    fn is_mapper(&self, ino: Ino) -> bool {
        self.file(ino).is_some_and(|file| file.state().mapping().is_some())
    }

    fn inodes_in_use(&self, home: Rank) -> Vec<Ino> {
        self.files_of(home)
            .iter()
            .filter(|file| !self.withdraw_if_idle(file))
            .map(|file| file.ino)
            .collect()
    }
}
