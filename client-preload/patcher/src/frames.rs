//! Where an object's functions start and end, from the unwind tables that stripping keeps.
//!
//! An instruction can only be recognised by decoding from a known start. `.eh_frame_hdr` is a
//! sorted index of such starts, and each entry's record in `.eh_frame` gives the length.

use crate::elf::{Object, Reader};

/// Version 1, with the encodings that every linker uses: 4-byte pointer, count and entries.
const INDEX_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

pub(crate) struct Frames<'a> {
    object: Object<'a>,
    /// The address of the index, from which its entries count.
    base: usize,
    /// Pairs of a function's start and its record.
    entries: &'a [[u8; 8]],
}

/// One function, or one part of a function that the compiler has split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) start: usize,
    pub(crate) end: usize,
    /// Where the next function starts.
    pub(crate) limit: usize,
    /// The unwinder may enter it at places that no jump leads to.
    pub(crate) catches_exceptions: bool,
    /// It is where signal handlers return to, and `start` is a byte before its first instruction.
    pub(crate) returns_from_signal: bool,
}

impl<'a> Frames<'a> {
    /// An object without an index has no known functions.
    pub(crate) fn of(object: Object<'a>) -> Self {
        let (base, entries) = index(object).unwrap_or_default();
        Self { object, base, entries }
    }

    /// The last function that starts at or before `address`.
    pub(crate) fn before(&self, address: usize) -> Option<Frame> {
        let next = self.entries.partition_point(|entry| self.field(entry, 0) <= address);
        let entry = self.entries.get(next.checked_sub(1)?)?;
        let (start, record) = (self.field(entry, 0), self.field(entry, 4));

        let mut fields = Reader(self.object.bytes_from(record)?);
        let (_length, to_common) = (fields.u32()?, fields.u32()?);
        let common = Common::read(self.object, (record + 4).checked_sub(to_common as usize)?)?;
        fields.take(common.address_bytes)?;
        Some(Frame {
            start,
            end: start.checked_add(fields.u32()? as usize)?,
            limit: self.entries.get(next).map_or(usize::MAX, |entry| self.field(entry, 0)),
            catches_exceptions: common.augmentation.contains(&b'L'),
            returns_from_signal: common.augmentation.contains(&b'S'),
        })
    }

    fn field(&self, entry: &[u8; 8], at: usize) -> usize {
        let distance = i32::from_le_bytes([entry[at], entry[at + 1], entry[at + 2], entry[at + 3]]);
        self.base.wrapping_add_signed(distance as isize)
    }
}

fn index(object: Object<'_>) -> Option<(usize, &[[u8; 8]])> {
    let header = object.find(libc::PT_GNU_EH_FRAME).next()?;
    let mut fields = Reader(object.contents(header)?);
    if fields.take(4)? != INDEX_FORMAT {
        return None;
    }
    let (_frames, count) = (fields.u32()?, fields.u32()?);
    Some((header.p_vaddr as usize, fields.0.as_chunks().0.get(..count as usize)?))
}

/// What a function's record shares with others: DWARF's "common information entry".
struct Common<'a> {
    augmentation: &'a [u8],
    address_bytes: usize,
}

impl<'a> Common<'a> {
    fn read(object: Object<'a>, address: usize) -> Option<Self> {
        let mut fields = Reader(object.bytes_from(address)?);
        let _length_id_and_version = fields.take(9)?;
        let augmentation = fields.take(fields.0.iter().position(|&byte| byte == 0)?)?;
        // The terminator, two alignments, the return register and the length of the data.
        for _ in 0..5 {
            while fields.u8()? & 0x80 != 0 {}
        }
        let mut address_bytes = 8;
        for letter in augmentation {
            match letter {
                b'R' => address_bytes = encoded_bytes(fields.u8()?)?,
                b'L' => _ = fields.u8()?,
                b'P' => {
                    let routine_bytes = encoded_bytes(fields.u8()?)?;
                    fields.take(routine_bytes)?;
                }
                _ => {}
            }
        }
        Some(Self { augmentation, address_bytes })
    }
}

fn encoded_bytes(encoding: u8) -> Option<usize> {
    match encoding & 7 {
        3 => Some(4),
        0 | 4 => Some(8),
        _ => None,
    }
}
