//! Bulk: file data that travels beside a message, without a copy.

use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use crate::error::{Error, Result};

/// It arrives from another daemon as one part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bulk(pub(super) Vec<Part>);

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Bytes(Bytes),
    /// Only for another daemon.
    Excerpt(Excerpt),
}

/// A range of a file, which is read only as it is sent. The receiver must verify it: it may have
/// changed by then, and zeros take the place of what cannot be read.
#[derive(Clone, Debug)]
pub(crate) struct Excerpt {
    pub(crate) file: Rc<File>,
    pub(crate) range: Range<u64>,
}

impl Excerpt {
    pub(super) fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

impl Part {
    pub(super) fn bytes(&self) -> Option<&Bytes> {
        match self {
            Part::Bytes(bytes) => Some(bytes),
            Part::Excerpt(_) => None,
        }
    }

    fn len(&self) -> usize {
        match self {
            Part::Bytes(bytes) => bytes.len(),
            Part::Excerpt(excerpt) => excerpt.len(),
        }
    }
}

impl From<Bytes> for Part {
    fn from(bytes: Bytes) -> Part {
        Part::Bytes(bytes)
    }
}

impl From<Excerpt> for Part {
    fn from(excerpt: Excerpt) -> Part {
        Part::Excerpt(excerpt)
    }
}

impl Bulk {
    pub(crate) fn of(part: impl Into<Part>) -> Bulk {
        let mut bulk = Bulk::default();
        bulk.push(part);
        bulk
    }

    pub(crate) fn push(&mut self, part: impl Into<Part>) {
        self.0.extend(Some(part.into()).filter(|part| part.len() > 0));
    }

    pub(crate) fn append(&mut self, more: Bulk) {
        self.0.extend(more.0);
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(Part::len).sum()
    }

    /// The parts that are in memory.
    pub(crate) fn slices(&self) -> impl Iterator<Item = &Bytes> {
        self.0.iter().filter_map(Part::bytes)
    }

    /// Takes `length` bytes off the front, which the sender must have added as one part.
    pub(crate) fn take(&mut self, length: usize) -> Result<Bytes> {
        match self.0.first_mut() {
            _ if length == 0 => Ok(Bytes::new()),
            Some(Part::Bytes(first)) if first.len() >= length => {
                let taken = first.split_to(length);
                if first.is_empty() {
                    self.0.remove(0);
                }
                Ok(taken)
            }
            _ => Err(Error::io("a message names more bytes than came with it")),
        }
    }

    pub(crate) fn take_all(&mut self) -> Result<Bytes> {
        self.take(self.len())
    }
}
