//! Has the daemon keep a backing file current for whatever uses it behind the shim's back: a
//! mapping, an io_uring, or a program without the shim.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_protocol::Ino;
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::message::{PinUse, Reply, Request};

use super::descriptors::{self, Descriptor, fact};
use super::reading;
use crate::client::{self, Client};
use crate::process::mappings::{self, Access};
use crate::sys::kernel::Result;

/// Returns false if `or_fuse` is set, and the range is to be mapped through FUSE.
pub(crate) fn try_pin(
    ino: Ino,
    offset: u64,
    length: u64,
    usage: PinUse,
    or_fuse: bool,
) -> Result<bool> {
    let client = Client::begin()?;
    client.link.has_written.fetch_or(usage != PinUse::Read, Relaxed);
    Ok(client.ask(Request::Pin { ino, offset, length, usage, or_fuse })? != Reply::UseFuse)
}

pub(crate) fn pin(ino: Ino, offset: u64, length: u64, usage: PinUse) -> Result<()> {
    try_pin(ino, offset, length, usage, false).map(drop)
}

/// Makes a descriptor right for whatever may use it behind the shim's back.
pub(crate) fn expose(file: Descriptor) -> Result<()> {
    if file.is(fact::BACKING_FILE) {
        let usage = if file.is(fact::WRITES) { PinUse::Expose } else { PinUse::Read };
        pin(file.ino, 0, FILE_BYTES_MAX, usage)?;
        file.set(fact::EXPOSED, file.is(fact::WRITES));
    }
    reading::verify_if_whole(file)
}

/// Exposes every descriptor, present and future, for a ring whose requests the shim cannot read.
pub(crate) fn expose_everything() -> Result<()> {
    if descriptors::note_unread_ring() {
        descriptors::each(expose).inspect_err(|_| descriptors::forget_unread_ring())?;
    }
    Ok(())
}

/// Call for each new descriptor.
pub(crate) fn prepare_for_rings(file: Descriptor) -> Result<()> {
    if descriptors::has_unread_ring() { expose(file) } else { Ok(()) }
}

/// Commits the files that can be written through `addresses`, and says whether there are any.
pub(crate) fn commit_mapped(addresses: Range<usize>) -> Option<Result<usize>> {
    mappings::within(addresses)
        .filter(|mapping| mapping.access == Access::Writes)
        .map(|mapping| client::ask(Request::Commit { ino: mapping.ino }).map(|_| 0))
        .reduce(Result::and)
}

/// Commits every writable mapping, inherited ones too. An error sticks to its file.
pub(crate) fn commit_all_mapped() {
    commit_mapped(0..usize::MAX);
}
