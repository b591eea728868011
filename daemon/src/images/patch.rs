//! Patches: what a mapping has changed in some blocks, to the byte.
//!
//! The kernel reports changes by the page, or not at all. Writing a whole page back would undo what
//! others have written to the rest of it, so only the bytes that differ from an earlier copy count.

use std::fs::File;
use std::ops::Range;

use bytes::Bytes;
use nix::fcntl::{FallocateFlags, fallocate};

use crate::blocks::BLOCK;
use crate::error::Result;
use crate::raw;

/// Writes the bytes of `new` that differ from those of `old`, and leaves the others alone.
#[derive(Clone, Debug)]
pub(crate) struct Patch {
    pub(crate) old: Bytes,
    pub(crate) new: Bytes,
    /// A mapping has already made the changes in this node's image.
    pub(crate) in_image: bool,
}

impl Patch {
    pub(crate) fn part(&self, within: Range<usize>) -> Patch {
        Patch { old: self.old.slice(within.clone()), new: self.new.slice(within), ..*self }
    }

    /// One patch for each run of changed blocks, with its place in this one.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (u64, Patch)> {
        changed_runs(&self.old, &self.new).into_iter().map(|run| (run.start as u64, self.part(run)))
    }

    /// Returns whether another writer had given one of the changed bytes a value of its own.
    pub(crate) fn apply(&self, bytes: &mut [u8]) -> bool {
        if *bytes == self.old {
            bytes.copy_from_slice(&self.new);
            return false;
        }
        let mut collided = false;
        for ((byte, old), new) in bytes.iter_mut().zip(&self.old).zip(&self.new) {
            if old != new {
                collided |= byte != old && byte != new;
                *byte = *new;
            }
        }
        collided
    }

    /// As [`Patch::apply`], to an image whose other bytes programs may be changing at this moment.
    pub(crate) fn write_to(&self, image: &File, offset: u64) -> Result<bool> {
        let before = raw::read_padded(image, offset, self.new.len())?;
        let mut after = before.clone();
        let collided = self.apply(&mut after);
        store_changes(image, offset, &before, &after)?;
        Ok(collided)
    }
}

/// The runs of blocks that differ, each from its first changed byte to its last.
pub(super) fn changed_runs(old: &[u8], new: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, (old, new)) in old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate() {
        let block = index * BLOCK..index * BLOCK + new.len();
        match runs.last_mut() {
            _ if old == new => {}
            Some(run) if run.end == block.start => run.end = block.end,
            _ => runs.push(block),
        }
    }
    for run in &mut runs {
        let mut changed = run.clone().filter(|at| old[*at] != new[*at]);
        let first = changed.next().unwrap_or(run.start);
        *run = first..changed.next_back().unwrap_or(first) + 1;
    }
    runs
}

/// Stores those bytes of `after` that differ from `before`, and lets the image reach their end.
pub(super) fn store_changes(image: &File, offset: u64, before: &[u8], after: &[u8]) -> Result<()> {
    let end = offset + after.len() as u64;
    if image.metadata()?.len() < end {
        image.set_len(end)?;
    }
    for run in changed_runs(before, after) {
        let start = offset + run.start as u64;
        // A store to a hole has no way to report that the scratch is full.
        match fallocate(image, FallocateFlags::empty(), start as i64, run.len() as i64) {
            Ok(()) | Err(nix::Error::EOPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        raw::store_differences(image, start, &before[run.clone()], &after[run])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const BYTES: usize = 3 * BLOCK + 100;

    proptest! {
        #![proptest_config(crate::simulation::seeded(100))]

        #[test]
        fn patches_of_different_bytes_add_up(stores in vec((0..BYTES, 1..=255u8), 0..12)) {
            let (image, mut model) = (tempfile::tempfile().unwrap(), vec![0; BYTES]);
            image.write_all_at(&model, 0).unwrap();
            for writer in 0..3 {
                let mut new = vec![0; BYTES];
                for &(at, value) in stores.iter().filter(|(at, _)| at % 3 == writer) {
                    (new[at], model[at]) = (value, value);
                }
                let patch = Patch { old: vec![0; BYTES].into(), new: new.into(), in_image: false };
                for (offset, run) in patch.runs() {
                    prop_assert!(!run.write_to(&image, offset).unwrap());
                }
            }
            prop_assert_eq!(raw::read_up_to(&image, 0, 2 * BYTES).unwrap(), model);
        }
    }

    #[test]
    fn only_another_value_in_a_changed_byte_is_a_collision() {
        let patch = Patch { old: b"aa"[..].into(), new: b"ba"[..].into(), in_image: false };
        for (before, after, collides) in
            [(b"ax", b"bx", false), (b"ba", b"ba", false), (b"xa", b"ba", true)]
        {
            let mut bytes = *before;
            assert_eq!((patch.apply(&mut bytes), &bytes), (collides, after));
        }
    }
}
