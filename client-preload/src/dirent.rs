//! The records that `getdents64` returns.

use core::mem::offset_of;

const LENGTH_AT: usize = offset_of!(libc::dirent64, d_reclen);
const TYPE_AT: usize = offset_of!(libc::dirent64, d_type);
const NAME_AT: usize = offset_of!(libc::dirent64, d_name);

pub(crate) struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    pub(crate) fn name(&self) -> &'a [u8] {
        self.0[NAME_AT..].split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

fn first_length(bytes: &[u8]) -> Option<usize> {
    let length = u16::from_ne_bytes(*bytes.get(LENGTH_AT..)?.first_chunk()?).into();
    (NAME_AT < length && length <= bytes.len()).then_some(length)
}

pub(crate) fn records(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    core::iter::from_fn(move || {
        let record;
        (record, bytes) = bytes.split_at(first_length(bytes)?);
        Some(Record(record))
    })
}

/// Rewrites records for the older `getdents`, which has the type after the name.
pub(crate) fn make_old(mut bytes: &mut [u8]) {
    while let Some(length) = first_length(bytes) {
        let record;
        (record, bytes) = bytes.split_at_mut(length);
        record[TYPE_AT..].rotate_left(1);
    }
}
