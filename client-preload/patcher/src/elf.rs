//! An ELF object, loaded or in a file, seen through its program headers alone.
//!
//! Section headers and symbols are never needed, so a stripped object is as good as any. Every
//! address here is the object's own, before the load bias. The bytes are not trusted: whatever
//! lies outside a readable segment is `None`.

use core::ops::Range;
use core::slice;

use libc::{Elf64_Ehdr, Elf64_Phdr};

#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    headers: &'a [Elf64_Phdr],
    source: Source<'a>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Loaded { bias: usize },
    File(&'a [u8]),
}

impl<'a> Object<'a> {
    /// # Safety
    /// The segments must be mapped, `bias` above their own addresses, for as long as `'a`.
    pub(crate) unsafe fn loaded(headers: &'a [Elf64_Phdr], bias: usize) -> Self {
        Self { headers, source: Source::Loaded { bias } }
    }

    pub(crate) fn from_file(file: &'a [u8]) -> Option<Self> {
        Some(Self { headers: program_headers(file)?, source: Source::File(file) })
    }

    pub(crate) fn find(&self, kind: u32) -> impl Iterator<Item = &'a Elf64_Phdr> + use<'a> {
        self.headers.iter().filter(move |header| header.p_type == kind)
    }

    /// The addresses from the start of the first segment to the end of the last.
    pub(crate) fn span(&self) -> Range<usize> {
        let start = self.find(libc::PT_LOAD).map(|load| load.p_vaddr).min();
        let end = self.find(libc::PT_LOAD).map(|load| load.p_vaddr.wrapping_add(load.p_memsz));
        start.unwrap_or(0) as usize..end.max().unwrap_or(0) as usize
    }

    /// Each executable segment, with its bytes.
    pub(crate) fn code(self) -> impl Iterator<Item = (&'a Elf64_Phdr, &'a [u8])> {
        let executable = self.find(libc::PT_LOAD).filter(|load| load.p_flags & libc::PF_X != 0);
        executable.filter_map(move |load| Some((load, self.segment(load)?)))
    }

    /// The bytes from `address` to the end of its segment.
    pub(crate) fn bytes_from(&self, address: usize) -> Option<&'a [u8]> {
        self.find(libc::PT_LOAD).find_map(|load| {
            let offset = address.checked_sub(load.p_vaddr as usize)?;
            self.segment(load)?.get(offset..).filter(|rest| !rest.is_empty())
        })
    }

    pub(crate) fn bytes(&self, range: Range<usize>) -> Option<&'a [u8]> {
        self.bytes_from(range.start)?.get(..range.len())
    }

    pub(crate) fn contents(&self, header: &Elf64_Phdr) -> Option<&'a [u8]> {
        self.bytes_from(header.p_vaddr as usize)?.get(..header.p_filesz as usize)
    }

    /// The hash of the object's contents that its linker recorded, if it did.
    pub(crate) fn build_id(&self) -> Option<&'a [u8]> {
        const BUILD_ID: u32 = 3;
        self.find(libc::PT_NOTE).filter(|notes| notes.p_align <= 4).find_map(|notes| {
            let mut notes = Reader(self.contents(notes)?);
            loop {
                let (name, value, kind) = (notes.u32()?, notes.u32()?, notes.u32()?);
                let name = notes.take((name as usize).next_multiple_of(4))?;
                let value = notes.take((value as usize).next_multiple_of(4))?;
                if kind == BUILD_ID && name == b"GNU\0" && value.len() >= 8 {
                    return Some(value);
                }
            }
        })
    }

    /// Whether the two are the same build, as far as their headers tell.
    pub(crate) fn matches(&self, other: &Object) -> bool {
        let layout = |header: &Elf64_Phdr| (header.p_vaddr, header.p_offset, header.p_filesz);
        self.headers.iter().map(layout).eq(other.headers.iter().map(layout))
            && self.build_id() == other.build_id()
    }

    fn segment(&self, load: &Elf64_Phdr) -> Option<&'a [u8]> {
        let length = load.p_filesz as usize;
        load.p_vaddr.checked_add(load.p_filesz).filter(|&end| end <= isize::MAX as u64)?;
        match self.source {
            _ if load.p_flags & libc::PF_R == 0 => None,
            Source::File(file) => file.get(load.p_offset as usize..)?.get(..length),
            Source::Loaded { bias } => {
                let start = bias.wrapping_add(load.p_vaddr as usize) as *const u8;
                // SAFETY: `loaded` was promised that the segment is mapped, and it is readable.
                Some(unsafe { slice::from_raw_parts(start, length) })
            }
        }
    }
}

/// The file header, if `file` starts a 64-bit program or library.
pub(crate) fn file_header(file: &[u8]) -> Option<Elf64_Ehdr> {
    let bytes = file.get(..size_of::<Elf64_Ehdr>())?;
    // SAFETY: the bytes are there, and any bytes make a header.
    let header = unsafe { bytes.as_ptr().cast::<Elf64_Ehdr>().read_unaligned() };
    let ours = header.e_ident.starts_with(b"\x7fELF\x02\x01")
        && matches!(header.e_type, libc::ET_EXEC | libc::ET_DYN)
        && usize::from(header.e_phentsize) == size_of::<Elf64_Phdr>();
    ours.then_some(header)
}

fn program_headers(file: &[u8]) -> Option<&[Elf64_Phdr]> {
    let header = file_header(file)?;
    let table = file.get(header.e_phoff as usize..)?;
    // SAFETY: any bytes make a program header.
    let (misaligned, headers, _) = unsafe { table.align_to::<Elf64_Phdr>() };
    headers.get(..usize::from(header.e_phnum)).filter(|_| misaligned.is_empty())
}

/// Takes little-endian fields off the front of some bytes.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.take(4)?.try_into().ok()?))
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(self.take(8)?.try_into().ok()?))
    }
}
