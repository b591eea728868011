//! Extents: writes to one range of a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use mayfly_base::Result;
use mayfly_protocol::limits::BLOCK_BYTES;

use crate::blocks::{self, HOLE};
use crate::device::{BackingFile, Operation};

#[derive(Clone, Debug)]
pub struct Extent {
    pub offset: u64,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Data(Bytes),
    Summed(Arc<Summed>),
    /// Bytes that a mapping has already put in the writer's backing file.
    Mapped(Bytes),
    Patch(Patch),
    /// So many zeros, which become a hole.
    Zeros(u64),
}

/// Bytes in a client's arena, which the client has summed.
#[derive(Debug)]
pub struct Summed {
    pub bytes: Bytes,
    /// Of the whole blocks among them.
    pub sums: Vec<u32>,
}

impl Extent {
    pub fn data(offset: u64, bytes: Bytes) -> Extent {
        Extent { offset, content: Content::Data(bytes) }
    }

    /// An empty range only extends the file.
    pub fn zeros(range: Range<u64>) -> Extent {
        Extent { offset: range.start, content: Content::Zeros(range.end - range.start) }
    }

    pub fn range(&self) -> Range<u64> {
        let length =
            if let Content::Zeros(length) = self.content { length } else { self.byte_count() };
        self.offset..self.offset + length
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.content {
            Content::Data(bytes) | Content::Mapped(bytes) => Some(bytes),
            Content::Summed(summed) => Some(&summed.bytes),
            Content::Patch(patch) => Some(&patch.new),
            Content::Zeros(_) => None,
        }
    }

    /// The memory that it takes, to which zeros add nothing.
    pub fn byte_count(&self) -> u64 {
        self.bytes().map_or(0, Bytes::len) as u64
    }

    pub fn part(&self, part: &Range<u64>) -> Extent {
        let within = blocks::place(part, self.offset);
        let content = match &self.content {
            Content::Data(bytes) => Content::Data(bytes.slice(within)),
            Content::Summed(_) if *part == self.range() => self.content.clone(),
            Content::Summed(summed) => {
                let (first, end) = (part.start.div_ceil(BLOCK_BYTES), part.end / BLOCK_BYTES);
                let skipped = (first - self.offset.div_ceil(BLOCK_BYTES)) as usize;
                let sums =
                    summed.sums.iter().skip(skipped).take(end.saturating_sub(first) as usize);
                let (bytes, sums) = (summed.bytes.slice(within), sums.copied().collect());
                Content::Summed(Arc::new(Summed { bytes, sums }))
            }
            Content::Mapped(bytes) => Content::Mapped(bytes.slice(within)),
            Content::Patch(patch) => Content::Patch(patch.part(within)),
            Content::Zeros(_) => Content::Zeros(part.end - part.start),
        };
        Extent { offset: part.start, content }
    }

    /// Its parts between the multiples of `unit`.
    pub fn split(&self, unit: u64) -> impl Iterator<Item = Extent> {
        blocks::split(self.range(), unit).map(|part| self.part(&part))
    }

    /// A checksum for its part of each block that it touches.
    pub fn fragment_sums(&self) -> Vec<u32> {
        let mut known = match &self.content {
            Content::Summed(summed) => summed.sums.iter(),
            _ => [].iter(),
        };
        let sum = |part: Range<u64>| {
            let whole = (part.end - part.start == BLOCK_BYTES).then(|| known.next()).flatten();
            let of_part =
                |bytes: &[u8]| blocks::checksum(&bytes[blocks::place(&part, self.offset)]);
            whole.copied().unwrap_or_else(|| self.bytes().map_or(HOLE, |bytes| of_part(bytes)))
        };
        blocks::split(self.range(), BLOCK_BYTES).map(sum).collect()
    }

    /// How many bytes [`Extent::fragment_sums`] has to go through, but for the edges.
    pub fn unsummed_bytes(&self) -> usize {
        if let Content::Summed(_) = self.content { 0 } else { self.byte_count() as usize }
    }

    /// What makes a backing file hold it. Not for a patch.
    pub(super) fn operation(&self) -> Option<Operation> {
        match (&self.content, self.bytes()) {
            // Writing them again would undo what the mapping has changed since.
            (Content::Mapped(_), _) => None,
            (_, Some(bytes)) => Some(Operation::Write(self.offset, bytes.clone())),
            (_, None) => Some(Operation::Punch(self.range())),
        }
    }

    /// Returns whether it is a patch that met another writer's change.
    pub(super) fn write_to(&self, file: &BackingFile) -> Result<bool> {
        match &self.content {
            Content::Patch(Patch { is_applied_here: true, .. }) => {}
            Content::Patch(patch) => {
                let before = file.read_padded(&self.range())?;
                let mut after = before.clone();
                let collided = patch.apply(&mut after);
                file.write_changes(self.offset, &before, &after)?;
                return Ok(collided);
            }
            _ => self.operation().iter().try_for_each(|operation| file.apply(operation))?,
        }
        Ok(false)
    }
}

/// Writes the bytes of `new` that differ from those of `old`, and leaves the others alone.
///
/// The kernel reports a mapping's changes by the page, or not at all. Writing a whole page back
/// would undo what others have written to the rest of it.
#[derive(Clone, Debug)]
pub struct Patch {
    pub old: Bytes,
    pub new: Bytes,
    /// A mapping has already made the changes in this node's backing file.
    pub is_applied_here: bool,
}

impl Patch {
    fn part(&self, within: Range<usize>) -> Patch {
        Patch { old: self.old.slice(within.clone()), new: self.new.slice(within), ..*self }
    }

    /// One patch for each run of changed blocks, with its place in this one.
    pub fn runs(&self) -> impl Iterator<Item = (u64, Patch)> {
        blocks::changed_runs(&self.old, &self.new)
            .into_iter()
            .map(|run| (run.start as u64, self.part(run)))
    }

    /// Returns whether another writer had given one of the changed bytes a value of its own.
    pub fn apply(&self, bytes: &mut [u8]) -> bool {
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
}
