//! Bases: what the kernel's pages of a file held before any mapping changed them.
//!
//! FUSE is not told of mappings, and gets whole pages back. So while a file is open for reading and
//! writing, each page that the kernel takes is copied here, and only the bytes that differ from
//! that base are written. A base is freed by having the kernel drop its page.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use mayfly_protocol::limits::BLOCK_BYTES;
use mayfly_storage::blocks::{self, BLOCK};
use mayfly_storage::chunks::{Content, Patch};

#[derive(Default)]
pub(super) struct Bases {
    by_block: BTreeMap<u64, Base>,
    /// Bytes that have been written without the pages, which have yet to be dropped.
    overwritten: Vec<(Moment, Range<u64>)>,
    now: Moment,
}

/// Orders the events of one file's pages.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(u64);

struct Base {
    filled: Moment,
    bytes: Box<[u8; BLOCK]>,
}

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)
}

/// Each part of `bytes` that lies in one block, with its offset.
fn parts(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let parts = blocks::split(offset..offset + bytes.len() as u64, BLOCK_BYTES);
    parts.map(move |part| {
        (part.start, &bytes[(part.start - offset) as usize..(part.end - offset) as usize])
    })
}

impl Bases {
    pub(super) fn tick(&mut self) -> Moment {
        self.now.0 += 1;
        self.now
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.by_block.len() as u64 * BLOCK_BYTES
    }

    pub(super) fn has_any(&self, bytes: &Range<u64>) -> bool {
        self.by_block.range(blocks_of(bytes)).next().is_some()
    }

    /// A range that holds the older half of the bases.
    pub(super) fn older_half(&self) -> Option<Range<u64>> {
        let mut blocks: Vec<_> =
            self.by_block.iter().map(|(block, base)| (base.filled, *block)).collect();
        blocks.sort_unstable();
        let older = blocks[..blocks.len().div_ceil(2)].iter().map(|(_, block)| block * BLOCK_BYTES);
        Some(older.clone().min()?..older.max()? + BLOCK_BYTES)
    }

    /// The kernel has read pages, and fills with zeros what `bytes` lack of `length`.
    pub(super) fn note_read(&mut self, offset: u64, length: u64, bytes: &[u8]) {
        blocks_of(&(offset..offset + length)).for_each(|block| self.begin(block));
        parts(offset, bytes).for_each(|(offset, part)| self.update(offset, part));
    }

    /// The kernel has copied a write into its pages. It keeps those that it has filled.
    pub(super) fn note_written(&mut self, offset: u64, bytes: &[u8]) {
        for (offset, part) in parts(offset, bytes) {
            if part.len() == BLOCK {
                self.begin(offset / BLOCK_BYTES);
            }
            self.update(offset, part);
        }
    }

    fn begin(&mut self, block: u64) {
        let base = Base { filled: self.tick(), bytes: Box::new([0; _]) };
        self.by_block.insert(block, base);
    }

    fn update(&mut self, offset: u64, part: &[u8]) {
        if let Some(base) = self.by_block.get_mut(&(offset / BLOCK_BYTES)) {
            base.bytes[offset as usize % BLOCK..][..part.len()].copy_from_slice(part);
        }
    }

    pub(super) fn note_overwritten(&mut self, bytes: Range<u64>) {
        let now = self.tick();
        self.overwritten.push((now, bytes));
    }

    pub(super) fn overwritten(&self) -> Vec<Range<u64>> {
        self.overwritten.iter().map(|(_, bytes)| bytes.clone()).collect()
    }

    /// The writes that pages amount to which the kernel is writing back.
    pub(super) fn changes(&mut self, offset: u64, new: Bytes) -> Vec<(u64, Content)> {
        let mut old = Vec::with_capacity(new.len());
        let mut unknown = Vec::new();
        for (start, part) in parts(offset, &new) {
            let Some(base) = self.by_block.get(&(start / BLOCK_BYTES)) else {
                old.extend_from_slice(part);
                unknown.push((start, Content::Data(new.slice_ref(part))));
                continue;
            };
            let place = old.len();
            old.extend_from_slice(&base.bytes[start as usize % BLOCK..][..part.len()]);
            // A store must not undo a write that came after it.
            for (_, later) in self.overwritten.iter().filter(|(at, _)| *at > base.filled) {
                let [from, to] = [later.start, later.end]
                    .map(|end| end.saturating_sub(start).min(part.len() as u64) as usize);
                old[place..][from..to].copy_from_slice(&part[from..to]);
            }
            self.update(start, part);
        }
        let patch = Patch { old: old.into(), new, is_applied_here: false };
        let runs = patch.runs().map(|(place, run)| (offset + place, Content::Patch(run)));
        runs.chain(unknown).collect()
    }

    /// The kernel has dropped the pages that it had of these bytes at that moment.
    pub(super) fn note_dropped(&mut self, bytes: &Range<u64>, asked: Moment) {
        let is_dropped = |at: Moment, part: &Range<u64>| {
            at < asked && bytes.start <= part.start && part.end <= bytes.end
        };
        self.overwritten.retain(|(at, part)| !is_dropped(*at, part));
    }

    /// Frees the bases of those pages.
    pub(super) fn free(&mut self, bytes: &Range<u64>, asked: Moment) {
        self.by_block.extract_if(blocks_of(bytes), |_, base| base.filled < asked).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes that a write-back of one page writes.
    fn written(bases: &mut Bases, page: &[u8]) -> Vec<(u64, u8)> {
        let mut found = Vec::new();
        for (offset, content) in bases.changes(0, Bytes::copy_from_slice(page)) {
            let Content::Patch(Patch { old, new, .. }) = content else { panic!("no base") };
            let bytes = (offset..).zip(old.iter().zip(&new));
            found.extend(
                bytes.filter(|(_, (old, new))| old != new).map(|(at, (_, new))| (at, *new)),
            );
        }
        found
    }

    #[test]
    fn only_stores_that_no_write_has_followed_are_written_back_and_only_once() {
        let (mut bases, mut page) = (Bases::default(), *b"aaaaaaaa\0\0");
        bases.note_read(0, BLOCK_BYTES, &page[..8]);
        page[1] = b'w';
        bases.note_written(1, b"w");
        (page[0], page[4], page[9]) = (b'x', b'y', b'z');
        bases.note_overwritten(3..5);
        assert_eq!(written(&mut bases, &page), [(0, b'x'), (9, b'z')]);
        assert_eq!(written(&mut bases, &page), []);
    }

    #[test]
    fn a_page_that_is_read_again_while_it_is_being_dropped_keeps_its_base() {
        let mut bases = Bases::default();
        bases.note_read(0, 2 * BLOCK_BYTES, &[1; 2 * BLOCK]);
        let asked = bases.tick();
        bases.note_read(0, BLOCK_BYTES, &[1; BLOCK]);
        bases.free(&(0..2 * BLOCK_BYTES), asked);
        assert!(bases.has_any(&(0..1)) && !bases.has_any(&(BLOCK_BYTES..2 * BLOCK_BYTES)));
        assert_eq!(bases.memory_bytes(), BLOCK_BYTES);
    }
}
