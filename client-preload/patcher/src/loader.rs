//! Learns of objects from ld.so: those that it has loaded, and those that it loads and unloads.
//!
//! ld.so maps an object's segments and then closes its file, before it relocates the object or
//! runs any of its code. So that `close` is the moment to patch. Watching ld.so's own system calls,
//! and not `dlopen`, also catches dependencies, `dlmopen` and what libc loads for itself.

use alloc::vec::Vec;
use core::ffi::{CStr, c_int, c_void};
use core::ops::Range;
use core::slice;

use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::arch::{self, page_bytes};
use crate::elf;
use crate::interface::Call;
use crate::kernel::Descriptor;
use crate::patch::Origin;

/// The calls of ld.so that tell what it is doing.
pub(crate) const WATCHED: [i64; 3] = [libc::SYS_mmap, libc::SYS_munmap, libc::SYS_close];

/// An object that is in memory.
pub(crate) struct Loaded<'a> {
    pub(crate) headers: &'a [Elf64_Phdr],
    pub(crate) bias: usize,
    pub(crate) origin: Origin<'a>,
}

/// The start of ld.so's `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    _version_list_breakpoint_and_state: [usize; 4],
    loader_bias: usize,
}

// A weak reference, which Rust cannot write. With it, any C library's loader can load the shim.
core::arch::global_asm!(
    ".weak _r_debug",
    ".pushsection .data.rel.ro.mayfly_rendezvous, \"aw\"",
    ".balign 8",
    ".globl mayfly_rendezvous",
    ".hidden mayfly_rendezvous",
    "mayfly_rendezvous: .quad _r_debug",
    ".popsection",
);

unsafe extern "C" {
    /// Unlike `AT_BASE`, this is also right when ld.so is itself run as the program.
    safe static mayfly_rendezvous: Option<&'static Rendezvous>;
}

/// Whether the program was loaded by glibc's ld.so, the only one that the patcher can follow.
pub fn has_glibc() -> bool {
    mayfly_rendezvous.is_some()
}

impl Loaded<'_> {
    pub(crate) fn is_loader(&self) -> bool {
        mayfly_rendezvous.is_some_and(|it| it.loader_bias == self.bias)
    }

    fn is_shim(&self) -> bool {
        let entry = arch::entry_address().wrapping_sub(self.bias) as u64;
        let holds_entry = |load: &Elf64_Phdr| entry.wrapping_sub(load.p_vaddr) < load.p_memsz;
        self.headers.iter().any(|header| header.p_type == libc::PT_LOAD && holds_entry(header))
    }
}

/// Visits every loaded object but the shim and the vDSO.
pub(crate) fn for_each_loaded(visit: &mut dyn FnMut(Loaded)) {
    let mut saw_program = false;
    for_each_in_namespace(&mut |object| {
        saw_program |= matches!(object.origin, Origin::Program);
        visit(object);
    });
    // A shim that was loaded as an auditor has a namespace of its own.
    if !saw_program && let Some(program) = program() {
        visit(program);
    }
}

fn program() -> Option<Loaded<'static>> {
    // SAFETY: the kernel tells where the program's headers are, and they stay mapped.
    let headers = unsafe {
        let first = (libc::getauxval(libc::AT_PHDR) as *const Elf64_Phdr).as_ref()?;
        slice::from_raw_parts(first, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    let table = headers.iter().find(|header| header.p_type == libc::PT_PHDR)?;
    let bias = (headers.as_ptr() as usize).wrapping_sub(table.p_vaddr as usize);
    Some(Loaded { headers, bias, origin: Origin::Program })
}

fn for_each_in_namespace(mut visit: &mut dyn FnMut(Loaded)) {
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: ld.so describes a loaded object, and `visit` is the pointer given below.
        let (name, headers, bias, visit) = unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let visit = &mut *visit.cast::<&mut dyn FnMut(Loaded)>();
            (CStr::from_ptr(info.dlpi_name), headers, info.dlpi_addr as usize, visit)
        };
        let origin = if name.is_empty() { Origin::Program } else { Origin::Path(name) };
        let object = Loaded { headers, bias, origin };
        if !object.is_shim() && name != c"linux-vdso.so.1" {
            visit(object);
        }
        0
    }
    // SAFETY: `each` takes the pointer for what it is, and only during the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

/// The object that ld.so is in the middle of mapping.
pub(crate) struct Arrival {
    file: Descriptor,
    /// Where its first segment is.
    start: usize,
    executable: bool,
}

impl Arrival {
    /// Follows an `mmap` of ld.so that returned `result`.
    pub(crate) fn mapped(arrival: &mut Option<Self>, call: &Call, result: isize) {
        let [_, _, protection, flags, file, _] = call.args;
        let file = Descriptor(file as i32);
        if result < 0 {
            *arrival = None;
        } else if flags as i32 & libc::MAP_ANONYMOUS == 0 {
            let first = Self { file, start: result as usize, executable: false };
            let so_far = arrival.take().filter(|arrival| arrival.file == file).unwrap_or(first);
            let executable = so_far.executable || protection as i32 & libc::PROT_EXEC != 0;
            *arrival = Some(Self { executable, ..so_far });
        }
    }

    pub(crate) fn is_in(&self, range: &Range<usize>) -> bool {
        range.contains(&self.start)
    }

    /// ld.so is about to close `file`: visits the object, if that completes one.
    pub(crate) fn complete(self, file: Descriptor, visit: impl FnOnce(Loaded)) -> Option<()> {
        if file != self.file || !self.executable {
            return None;
        }
        // The program headers need not be in any segment, so they are read from the file.
        let mut header = [0; size_of::<Elf64_Ehdr>()];
        file.read_at(&mut header, 0).ok()?;
        let header = elf::file_header(&header)?;
        // SAFETY: zeros make a program header.
        let empty = unsafe { core::mem::zeroed::<Elf64_Phdr>() };
        let (mut few, mut many) = ([empty; 16], Vec::new());
        let headers = few.get_mut(..header.e_phnum.into()).unwrap_or_else(|| {
            many.resize(header.e_phnum.into(), empty);
            &mut many
        });
        // SAFETY: a program header is plain bytes with no padding.
        let bytes = unsafe { headers.align_to_mut::<u8>().1 };
        file.read_at(bytes, header.e_phoff as usize).ok().filter(|&read| read == bytes.len())?;

        let first = headers.iter().find(|header| header.p_type == libc::PT_LOAD)?;
        let bias = self.start.wrapping_sub(first.p_vaddr as usize & !(page_bytes() - 1));
        visit(Loaded { headers, bias, origin: Origin::Open(file) });
        Some(())
    }
}
