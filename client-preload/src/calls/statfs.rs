//! `statfs`, which describes the whole pool.

use core::mem::zeroed;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{BLOCK_BYTES, NAME_BYTES_MAX};
use mayfly_protocol::message::{Reply, Request};

use crate::client;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::Result;
use crate::sys::memory;

/// "MFLY".
const FILE_SYSTEM_TYPE: i64 = 0x4d46_4c59;

/// Space that a name takes, by which free bytes are told as free inodes.
const ENTRY_BYTES: u64 = 256;

fn describe_pool(into: usize) -> Result<usize> {
    /// Says that `f_flags` is filled in.
    const ST_VALID: u64 = 0x20;
    let Reply::Space(space) = client::ask(Request::StatFs)? else { return Err(Errno::EIO) };
    // SAFETY: the structure holds only integers.
    let mut stat: libc::statfs64 = unsafe { zeroed() };
    stat.f_type = FILE_SYSTEM_TYPE;
    (stat.f_bsize, stat.f_frsize) = (BLOCK_BYTES as i64, BLOCK_BYTES as i64);
    stat.f_blocks = space.total_bytes / BLOCK_BYTES;
    stat.f_bfree = space.free_bytes / BLOCK_BYTES;
    stat.f_bavail = stat.f_bfree;
    stat.f_ffree = space.free_bytes / ENTRY_BYTES;
    stat.f_files = stat.f_ffree + space.entries;
    stat.f_namelen = NAME_BYTES_MAX as i64;
    stat.f_flags = (ST_VALID | libc::ST_NOSUID | libc::ST_NODEV | libc::ST_NOATIME) as i64;
    memory::store(into, stat).map(|()| 0)
}

pub(crate) fn statfs(call: &Call) -> Outcome {
    route::look_first(call, Operand::path(0), |target| {
        client::attr_at(target, true)?;
        Ok(describe_pool(call.args[1])?)
    })
}

pub(crate) fn fstatfs(call: &Call) -> Outcome {
    route::on_checked_descriptor(call, u64::MAX, |_| describe_pool(call.args[1]))
}
