//! Newborns: the files that this node has made, which it lets go of in spare moments.
//!
//! Letting go of a file costs a quarter of making it, and more once it has left the processor's
//! caches. Those for which no moment comes are left to the chores.

use super::file::File;
use crate::node::Node;

/// A program often goes on to change the attributes or the name of what it has just made.
const LATEST_SPARED: usize = 16;

impl Node {
    pub(crate) fn note_opened(&self, file: &File, created: bool) {
        file.state_mut().newborn = created;
        if created {
            self.mark_busy(file.ino);
            self.cache.newborns.borrow_mut().push(file.ino);
        }
    }

    /// Lets go of one, if it is closed. Returns false if there is none to look at.
    pub(crate) fn release_newborn(&self) -> bool {
        let mut newborns = self.cache.newborns.borrow_mut();
        let Some(place) = newborns.len().checked_sub(LATEST_SPARED + 1) else { return false };
        let ino = newborns.remove(place);
        drop(newborns);
        if self.release_if_closed(ino) {
            self.cache.busy.borrow_mut().remove(&ino);
        }
        true
    }
}
