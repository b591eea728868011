//! A file has one image on a node, which the home shares with the cache.

use std::ops::Range;

use mayfly_protocol::{Ino, Rank};

use crate::error::Result;

/// What the home tells and asks the other user of its images.
pub(crate) trait Tenant {
    /// This node is about to store `range` of a file in its image, for any writer.
    fn note_stored(&self, ino: Ino, range: &Range<u64>);

    /// The file has been truncated, and the image is about to be.
    fn cut_cached(&self, ino: Ino, size: u64);

    /// The file is gone. A node that was cut off while it had it open learns that here.
    fn forget_deleted(&self, ino: Ino);

    /// Removes an image in which nothing is stored any more, and which no deletion would look for.
    fn drop_unused_image(&self, ino: Ino) -> Result<()>;

    /// If so, the image changes at any moment.
    fn is_mapped_for_writing(&self, ino: Ino) -> bool;

    /// If so, no twin keeps the bytes that its checksums were made from, and those lag.
    fn is_mapper(&self, ino: Ino) -> bool;

    /// Those of `home` that must outlive their last name.
    fn inodes_in_use(&self, home: Rank) -> Vec<Ino>;
}
