//! `mmap` and its kin. The kernel maps the backing file, once the daemon has pinned the range in
//! it.
//!
//! Beside programs that have the file open through FUSE, a shared mapping is made through FUSE too.

use core::ops::Range;

use mayfly_patcher::Call;
use mayfly_patcher::arch::page_bytes;
use mayfly_protocol::Errno;
use mayfly_protocol::message::PinUse;

use super::through_fuse;
use crate::client;
use crate::files::descriptors::{self, Descriptor, fact};
use crate::files::{pins, reading};
use crate::paths::route::Outcome;
use crate::process::mappings::{self, Access, Mapping};
use crate::process::rings;
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory;

fn pages(start: usize, length: usize) -> Range<usize> {
    start..start.saturating_add(length.checked_next_multiple_of(page_bytes()).unwrap_or(0))
}

fn usage_of(access: Access) -> PinUse {
    if access == Access::Writes { PinUse::Write } else { PinUse::Read }
}

fn release(addresses: Range<usize>) {
    memory::forget_pages();
    if addresses.start.is_multiple_of(page_bytes()) {
        pins::commit_mapped(addresses.clone());
        rings::forget_within(&addresses);
        mappings::remove(addresses);
    }
}

pub(crate) fn map(call: &Call) -> Outcome {
    let [address, length, _, flags, fd, offset] = call.args;
    if flags as i32 & libc::MAP_FIXED != 0 {
        release(pages(address, length));
    }
    if flags as i32 & libc::MAP_ANONYMOUS != 0
        || length == 0
        || !offset.is_multiple_of(page_bytes())
    {
        return Outcome::Pass;
    }
    let Some(file) = descriptors::get(fd as i32) else {
        return map_ring(call).map_or(Outcome::Pass, Outcome::Native);
    };
    let mapped = match file.is(fact::BACKING_FILE) {
        true => map_backing_file(call, file),
        false => reading::verify_if_whole(file).and_then(|()| kernel::run(call)),
    };
    Outcome::Served(mapped.inspect(|_| count(call, file)))
}

fn count(call: &Call, file: Descriptor) {
    let [_, length, protection, flags, _, offset] = call.args;
    let is_shared = flags as i32 & libc::MAP_TYPE != libc::MAP_PRIVATE;
    let writes = is_shared && protection as i32 & libc::PROT_WRITE != 0;
    // ld.so maps a whole library, and then its parts over that.
    if !writes
        && flags as i32 & libc::MAP_FIXED == 0
        && let Ok(attr) = reading::attr_of(file)
    {
        let bytes = attr.size.saturating_sub(offset as u64).min(length as u64);
        client::totals().count_mapped(file.ino, offset as u64, bytes);
    }
}

fn map_backing_file(call: &Call, file: Descriptor) -> Result<usize> {
    let [_, length, protection, flags, _, offset] = call.args;
    let shared = flags as i32 & libc::MAP_TYPE != libc::MAP_PRIVATE;
    let access = match (shared, protection as i32 & libc::PROT_WRITE != 0, file.is(fact::WRITES)) {
        _ if !file.is(fact::READS) => return Err(Errno::EACCES),
        (true, true, false) => return Err(Errno::EACCES),
        (true, true, true) => Access::Writes,
        (true, false, true) => Access::MayWrite,
        _ => Access::Reads,
    };
    let (bytes, usage) = (pages(0, length).len() as u64, usage_of(access));
    let mode = if access == Access::Reads { libc::O_RDONLY } else { libc::O_RDWR };
    let address = if pins::try_pin(file.ino, offset as u64, bytes, usage, shared)? {
        kernel::run(call)?
    } else if let Some(on_fuse) = through_fuse::open(file.ino, mode) {
        let mut call = *call;
        call.args[4] = on_fuse.0 as usize;
        kernel::run(&call)?
    } else {
        pins::pin(file.ino, offset as u64, bytes, usage)?;
        kernel::run(call)?
    };
    let addresses = pages(address, length);
    if let Err(error) =
        mappings::insert(&Mapping { addresses, ino: file.ino, offset: offset as u64, access })
    {
        // SAFETY: the program has not been told of this mapping.
        let _ = unsafe { sys!(SYS_munmap, address, length) };
        return Err(error);
    }
    Ok(address)
}

pub(crate) fn unmap(call: &Call) -> Outcome {
    release(pages(call.args[0], call.args[1]));
    Outcome::Pass
}

pub(crate) fn sync(call: &Call) -> Outcome {
    let Some(committed) = pins::commit_mapped(pages(call.args[0], call.args[1])) else {
        return Outcome::Pass;
    };
    // The backing file need not reach the disk, but the kernel checks the arguments.
    let mut call = *call;
    if call.args[2] as i32 & libc::MS_ASYNC == 0 {
        call.args[2] &= !(libc::MS_SYNC as usize);
    }
    Outcome::Served(kernel::run(&call).and(committed))
}

pub(crate) fn protect(call: &Call) -> Outcome {
    let protection = call.args[2] as i32;
    if protection == libc::PROT_NONE {
        memory::forget_pages();
    }
    if protection & libc::PROT_WRITE == 0 {
        return Outcome::Pass;
    }
    let upgraded = mappings::within(pages(call.args[0], call.args[1]))
        .filter(|mapping| mapping.access == Access::MayWrite)
        .try_for_each(|mapping| {
            pins::pin(mapping.ino, mapping.offset, mapping.addresses.len() as u64, PinUse::Write)?;
            mappings::remove(mapping.addresses.clone());
            mappings::insert(&Mapping { access: Access::Writes, ..mapping })
        });
    upgraded.map_or_else(|error| Outcome::Served(Err(error)), |()| Outcome::Pass)
}

/// `MADV_REMOVE` would punch the backing file, and the daemon does not look for changes in holes.
pub(crate) fn advise(call: &Call) -> Outcome {
    let removes = call.args[2] as i32 == libc::MADV_REMOVE;
    if removes && mappings::within(pages(call.args[0], call.args[1])).next().is_some() {
        return Outcome::Served(Err(Errno::EOPNOTSUPP));
    }
    Outcome::Pass
}

pub(crate) fn remap(call: &Call) -> Outcome {
    let [address, old_length, length, flags, destination, _] = call.args;
    memory::forget_pages();
    if flags as i32 & libc::MREMAP_FIXED != 0 {
        release(pages(destination, length));
    }
    let Some(old) = mappings::within(pages(address, 1)).next() else { return Outcome::Pass };
    let moved = || {
        pins::pin(old.ino, old.offset, pages(0, length).len() as u64, usage_of(old.access))?;
        let start = kernel::run(call)?;
        if flags as i32 & libc::MREMAP_DONTUNMAP == 0 {
            mappings::remove(pages(address, old_length));
        }
        mappings::insert(&Mapping { addresses: pages(start, length), ..old })?;
        Ok(start)
    };
    Outcome::Served(moved())
}

/// Makes an `mmap` that gives the program a part of a ring's queue.
fn map_ring(call: &Call) -> Option<Result<usize>> {
    let offset = call.args[5];
    let ring =
        rings::with_descriptor(call.args[4] as i32).filter(|ring| ring.awaits_mapping(offset))?;
    if !is_ring(call.args[4] as i32) {
        // The ring was closed before it was mapped, and a file has its number now.
        ring.forget();
        return None;
    }
    Some(kernel::run(call).inspect(|address| ring.note_mapped(offset, *address)))
}

fn is_ring(fd: i32) -> bool {
    // SAFETY: the call submits nothing and waits for nothing.
    let result = unsafe { sys!(SYS_io_uring_enter, fd, 0, 0, 0) };
    !matches!(result, Err(Errno::EOPNOTSUPP | Errno::EBADF))
}
