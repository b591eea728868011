//! Reads from a program's headers what decides how it can be served.

use libc::{Elf64_Ehdr, Elf64_Phdr};
use mayfly_patcher::arch::GLIBC_LOADER;

use super::auditor;
use crate::sys::kernel::Result;
use crate::sys::text::{Text, split_path};

const GO_BUILD_ID: &[u8] = b"\x04\0\0\0Go\0\0";
const STRING_BYTES_MAX: usize = 4096;

const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_RPATH: u64 = 15;
const DT_RUNPATH: u64 = 29;

/// Reads a C structure made of integers.
fn structure_at<T: Copy>(bytes: &[u8], offset: usize) -> Option<T> {
    let bytes = bytes.get(offset..)?.get(..size_of::<T>())?;
    // SAFETY: the bytes are as many as a `T` has, and any value of them is valid.
    Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

pub(super) fn has_magic(head: &[u8]) -> bool {
    head.starts_with(b"\x7fELF")
}

/// A 64-bit program: its first page, and a way to read the rest.
pub(crate) struct Elf<'a> {
    head: &'a [u8],
    header: Elf64_Ehdr,
    read: &'a dyn Fn(&mut [u8], u64) -> Result<usize>,
}

impl<'a> Elf<'a> {
    pub(crate) fn new(
        head: &'a [u8],
        read: &'a dyn Fn(&mut [u8], u64) -> Result<usize>,
    ) -> Option<Elf<'a>> {
        let header: Elf64_Ehdr = structure_at(head, 0).filter(|_| has_magic(head))?;
        (header.e_ident[libc::EI_CLASS] == libc::ELFCLASS64).then_some(Elf { head, header, read })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Elf64_Phdr> {
        let table = self.head.get(self.header.e_phoff as usize..).unwrap_or_default();
        (0..usize::from(self.header.e_phnum))
            .map_while(|index| structure_at::<Elf64_Phdr>(table, index * size_of::<Elf64_Phdr>()))
            .filter(move |segment| segment.p_type == kind)
    }

    fn bytes_at(&self, offset: u64, length: u64) -> Option<Text> {
        let length = STRING_BYTES_MAX.min(length as usize);
        Text::filled(|space| (self.read)(&mut space[..length], offset)).ok()
    }

    /// The path of the program's ld.so, if that is glibc's.
    pub(super) fn glibc_loader(&self) -> Option<Text> {
        let segment = self.segments(libc::PT_INTERP).next()?;
        let path = self.bytes_at(segment.p_offset, segment.p_filesz)?;
        path.c_str().to_bytes().ends_with(split_path(GLIBC_LOADER.as_bytes()).1).then_some(path)
    }

    /// Go makes its calls from code that the patcher cannot confirm.
    pub(super) fn is_go(&self) -> bool {
        self.segments(libc::PT_NOTE).any(|segment| {
            let notes = self.head.get(segment.p_offset as usize..).unwrap_or_default();
            let notes = &notes[..notes.len().min(segment.p_filesz as usize)];
            notes.windows(GO_BUILD_ID.len()).any(|bytes| bytes == GO_BUILD_ID)
        })
    }

    /// Whether ld.so will look in the mount for one of the program's libraries.
    pub(super) fn links_into_mount(&self, is_inside: bool) -> Option<bool> {
        let dynamic = self.segments(libc::PT_DYNAMIC).next()?;
        let table = self.bytes_at(dynamic.p_offset, dynamic.p_filesz)?;
        let mut entries = (0..)
            .map_while(|index| structure_at::<[u64; 2]>(&table, index * size_of::<[u64; 2]>()));
        let [_, address] = entries.clone().find(|[tag, _]| *tag == DT_STRTAB)?;
        let strings = self.segments(libc::PT_LOAD).find_map(|segment| {
            let within =
                address.checked_sub(segment.p_vaddr).filter(|&at| at < segment.p_filesz)?;
            segment.p_offset.checked_add(within)
        })?;
        Some(entries.any(|[tag, name]| {
            let test = match tag {
                DT_NEEDED => auditor::names_mount,
                DT_RPATH | DT_RUNPATH => auditor::lists_mount,
                _ => return false,
            };
            self.bytes_at(strings.wrapping_add(name), u64::MAX)
                .is_some_and(|text| test(text.c_str().to_bytes(), is_inside))
        }))
    }
}
