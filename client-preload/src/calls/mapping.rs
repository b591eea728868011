//! `mmap` and its kin. The kernel maps the image, once the daemon has pinned the range in it.
//!
//! Beside programs that have the file open through FUSE, a shared mapping is made through FUSE too.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_patcher::Call;
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::message::{PinUse, Reply, Request};
use mayfly_protocol::{Errno, Ino};

use super::{through_fuse, uring};
use crate::client::{self, Client};
use crate::descriptors::{self, Descriptor, fact};
use crate::kernel::{self, PAGE_BYTES, Result, sys};
use crate::mappings::{self, Access, Mapping};
use crate::route::Outcome;
use crate::{memory, rings};

fn pages(start: usize, length: usize) -> Range<usize> {
    start..start.saturating_add(length.checked_next_multiple_of(PAGE_BYTES).unwrap_or(0))
}

/// Returns false if `or_fuse` is set, and the range is to be mapped through FUSE.
fn try_pin(ino: Ino, offset: u64, length: u64, usage: PinUse, or_fuse: bool) -> Result<bool> {
    let client = Client::begin()?;
    client.link.has_written.fetch_or(usage != PinUse::Read, Relaxed);
    Ok(client.ask(Request::Pin { ino, offset, length, usage, or_fuse })? != Reply::UseFuse)
}

fn pin(ino: Ino, offset: u64, length: u64, usage: PinUse) -> Result<()> {
    try_pin(ino, offset, length, usage, false).map(drop)
}

fn usage_of(access: Access) -> PinUse {
    if access == Access::Writes { PinUse::Write } else { PinUse::Read }
}

/// Makes a descriptor right for whatever may use it behind the shim's back.
pub(super) fn expose(file: Descriptor) -> Result<()> {
    if file.is(fact::IMAGE) {
        let usage = if file.is(fact::WRITES) { PinUse::Expose } else { PinUse::Read };
        pin(file.ino, 0, FILE_BYTES_MAX, usage)?;
        file.set(fact::EXPOSED, file.is(fact::WRITES));
    }
    Ok(())
}

/// Commits the files that can be written through `addresses`, and says whether there are any.
fn commit(addresses: Range<usize>) -> Option<Result<usize>> {
    mappings::within(addresses)
        .filter(|mapping| mapping.access == Access::Writes)
        .map(|mapping| client::ask(Request::Commit { ino: mapping.ino }).map(|_| 0))
        .reduce(Result::and)
}

/// Commits every writable mapping, inherited ones too. An error sticks to its file.
pub(super) fn commit_all() {
    commit(0..usize::MAX);
}

fn release(addresses: Range<usize>) {
    memory::forget_pages();
    if addresses.start.is_multiple_of(PAGE_BYTES) {
        commit(addresses.clone());
        rings::forget_within(&addresses);
        mappings::remove(addresses);
    }
}

pub(crate) fn map(call: &Call) -> Outcome {
    let [address, length, _, flags, fd, offset] = call.args;
    if flags as i32 & libc::MAP_FIXED != 0 {
        release(pages(address, length));
    }
    if flags as i32 & libc::MAP_ANONYMOUS != 0 || length == 0 || offset % PAGE_BYTES != 0 {
        return Outcome::Pass;
    }
    match descriptors::get(fd as i32) {
        Some(file) if file.is(fact::IMAGE) => Outcome::Served(map_image(call, file)),
        Some(_) => Outcome::Pass,
        None => uring::map(call).map_or(Outcome::Pass, Outcome::Native),
    }
}

fn map_image(call: &Call, file: Descriptor) -> Result<usize> {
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
    let address = if try_pin(file.ino, offset as u64, bytes, usage, shared)? {
        kernel::run(call)?
    } else if let Some(on_fuse) = through_fuse::open(file.ino, mode) {
        let mut call = *call;
        call.args[4] = on_fuse.0 as usize;
        kernel::run(&call)?
    } else {
        pin(file.ino, offset as u64, bytes, usage)?;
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
    let Some(committed) = commit(pages(call.args[0], call.args[1])) else { return Outcome::Pass };
    // The image need not reach the disk, but the kernel checks the arguments.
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
            pin(mapping.ino, mapping.offset, mapping.addresses.len() as u64, PinUse::Write)?;
            mappings::remove(mapping.addresses.clone());
            mappings::insert(&Mapping { access: Access::Writes, ..mapping })
        });
    upgraded.map_or_else(|error| Outcome::Served(Err(error)), |()| Outcome::Pass)
}

/// `MADV_REMOVE` would punch the image, and the daemon does not look for changes in holes.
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
        pin(old.ino, old.offset, pages(0, length).len() as u64, usage_of(old.access))?;
        let start = kernel::run(call)?;
        if flags as i32 & libc::MREMAP_DONTUNMAP == 0 {
            mappings::remove(pages(address, old_length));
        }
        mappings::insert(&Mapping { addresses: pages(start, length), ..old })?;
        Ok(start)
    };
    Outcome::Served(moved())
}
