//! Pins: ranges of a backing file that programs read without asking, through a mapping or otherwise.
//!
//! A pinned range is never evicted. After another node's commit it is refilled in place, before
//! that commit returns. Pins are journalled, and end when nobody has the backing file open.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use mayfly_protocol::limits::{BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_storage::blocks::{self, BLOCK, BlockSet, HOLE, Ranges};
use mayfly_storage::chunks::{Content, Extent};
use mayfly_storage::metadata::{Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

/// Stand for the hash of a block of zeros, and of one that has to go out whatever it holds.
const ZEROS: u64 = 0;
const UNKNOWN: u64 = 1;

#[derive(Default)]
pub(crate) struct Pins {
    pub(crate) ranges: Ranges,
    /// Present while this node is the file's mapper.
    pub(crate) mapping: Option<Mapping>,
    /// The cache generation and size at which all of the ranges were present.
    pub(crate) filled: Option<(u64, u64)>,
    /// When the wait for the next unasked scan began.
    pub(crate) scanned: Option<Instant>,
}

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct SavedPins {
    ranges: Ranges,
    writable: Option<Ranges>,
}

impl Record for SavedPins {
    const TABLE: Table = Table::Pins;
}

impl SavedPins {
    pub(super) fn of(pins: &Pins) -> SavedPins {
        SavedPins {
            ranges: pins.ranges.clone(),
            writable: pins.mapping.as_ref().map(|mapping| mapping.ranges.clone()),
        }
    }

    /// After a restart, nothing is known to be unchanged.
    pub(super) fn resume(self) -> Pins {
        let mapping =
            self.writable.map(|ranges| Mapping { ranges, assumed: UNKNOWN, ..Mapping::default() });
        Pins { ranges: self.ranges, mapping, ..Pins::default() }
    }
}

/// The ranges that programs may write behind the daemon's back, and their hashes at the last scan.
#[derive(Default)]
pub(crate) struct Mapping {
    /// The backing file is the truth about these, even past the end of the file.
    pub(crate) ranges: Ranges,
    /// The backing file's length as the daemon left it.
    pub(crate) length: u64,
    hashes: BTreeMap<u64, Box<[u64; BLOCKS_PER_CHUNK]>>,
    /// The hash of a block in a chunk that `hashes` lacks.
    assumed: u64,
    /// The chunks with changes that have been found, and lost on their way.
    pub(crate) lost: BTreeSet<u64>,
}

impl Mapping {
    pub(crate) fn new(length: u64) -> Mapping {
        Mapping { length, assumed: ZEROS, ..Mapping::default() }
    }

    fn hashes(&mut self, chunk: u64) -> &mut [u64; BLOCKS_PER_CHUNK] {
        self.hashes.entry(chunk).or_insert_with(|| Box::new([self.assumed; _]))
    }

    /// Notes the hashes of the mapped blocks among `bytes`, apart from those to `skip`, and returns
    /// the ones that have changed. `part` lies within one chunk, and `bytes` are whole blocks.
    pub(crate) fn rehash(&mut self, part: &Range<u64>, bytes: &[u8], skip: BlockSet) -> BlockSet {
        let (chunk, blocks) = blocks::locate(part);
        let (wanted, hashes) = (self.ranges.blocks_in(chunk).without(skip), self.hashes(chunk));
        let has_changed = |(block, bytes): &(usize, &[u8])| {
            let hash =
                if blocks::matches(bytes, HOLE) { ZEROS } else { xxh3_64(bytes).max(UNKNOWN + 1) };
            std::mem::replace(&mut hashes[*block], hash) != hash
        };
        let blocks = blocks.zip(bytes.chunks(BLOCK)).filter(|(block, _)| wanted.contains(*block));
        blocks.filter(has_changed).map(|(block, _)| block).collect()
    }

    pub(super) fn truncate(&mut self, size: u64) {
        self.length = self.length.min(size);
        self.hashes.split_off(&size.div_ceil(CHUNK_BYTES));
        self.forget_hashes(size..size.next_multiple_of(CHUNK_BYTES));
    }

    /// A mapping may put back the old bytes of a block that a write has changed.
    pub(super) fn note_written(&mut self, extent: &Extent) {
        if !matches!(extent.content, Content::Mapped(_)) {
            self.forget_hashes(extent.range());
        }
    }

    pub(crate) fn note_lost(&mut self, extents: &[Extent]) {
        let mapped = extents.iter().filter(|extent| matches!(extent.content, Content::Mapped(_)));
        self.lost.extend(mapped.map(|extent| extent.offset / CHUNK_BYTES));
    }

    pub(super) fn forget_hashes(&mut self, range: Range<u64>) {
        for (chunk, blocks) in blocks::split(range, CHUNK_BYTES).map(|part| blocks::locate(&part)) {
            if !self.ranges.blocks_in(chunk).is_empty() {
                self.hashes(chunk)[blocks].fill(UNKNOWN);
            }
        }
    }
}
