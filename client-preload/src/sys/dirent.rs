//! The records that `getdents64` returns.

use core::mem::offset_of;

const LENGTH_AT: usize = offset_of!(libc::dirent64, d_reclen);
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

pub(crate) fn records_mut(mut bytes: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
    core::iter::from_fn(move || {
        let length = first_length(bytes)?;
        let record;
        (record, bytes) = core::mem::take(&mut bytes).split_at_mut(length);
        Some(record)
    })
}
