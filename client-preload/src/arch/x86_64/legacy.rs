//! The older forms of calls, which x86-64 has kept and newer processors never had.

use core::mem::offset_of;

use libc::{AT_REMOVEDIR, O_CREAT, O_TRUNC, O_WRONLY, S_IFDIR};
use mayfly_patcher::{Call, Handler};

use crate::calls::attributes::{self, Times};
use crate::calls::table::{at, link, path, table};
use crate::calls::{closing, directories, link_rename, names, open, spawning, status};
use crate::paths::operand::Operand;
use crate::paths::route::Outcome;
use crate::sys::dirent;

/// `stat` and `lstat`, as the `newfstatat` that does the same.
#[inline(always)]
fn stat(call: &Call, flags: usize) -> Outcome {
    let [path, into, ..] = call.args;
    let args = [libc::AT_FDCWD as usize, path, into, flags, 0, 0];
    let call = Call { number: libc::SYS_newfstatat, args };
    status::stat(&call, at(&call).with(flags), into)
}

/// `getdents` has a record's type after its name.
fn to_old_records(bytes: &mut [u8]) {
    for record in dirent::records_mut(bytes) {
        record[offset_of!(libc::dirent64, d_type)..].rotate_left(1);
    }
}

table! { c, a, otherwise none;
    SYS_open "sxo" => open::open(c, path(), a[1] as i32, a[2] as u32),
    SYS_creat "so" => open::open(c, path(), O_CREAT | O_WRONLY | O_TRUNC, a[1] as u32),
    SYS_dup2 "dd" => closing::replace(c),
    SYS_stat "s" => stat(c, 0),
    SYS_lstat "s" => stat(c, libc::AT_SYMLINK_NOFOLLOW as usize),
    SYS_access "so" => status::access(c, path(), a[1]),
    SYS_mkdir "so" => names::make(c, path(), S_IFDIR | a[1] as u32 & 0o1777, 0),
    SYS_mknod "sox" => names::make_node(c, path(), a[1] as u32, a[2] as u32),
    SYS_symlink "ss" => names::symlink(c, Operand::path(1)),
    SYS_readlink "s" => names::read_link(c, path(), a[1], a[2]),
    SYS_link "ss" => link_rename::link(c, link(), Operand::path(1), 0),
    SYS_unlink "s" => names::remove(c, path(), 0),
    SYS_rmdir "s" => names::remove(c, path(), AT_REMOVEDIR),
    SYS_rename "ss" => link_rename::rename(c, path(), Operand::path(1), 0),
    SYS_getdents "dxn" => directories::list(c, to_old_records),
    SYS_chmod "so" => attributes::set_mode_by_path(c, path(), a[1]),
    SYS_chown "sdd" => attributes::set_owner(c, path(), a[1], a[2]),
    SYS_lchown "sdd" => attributes::set_owner(c, link(), a[1], a[2]),
    SYS_utime "s" => attributes::set_times(c, path(), Times::Seconds(a[1])),
    SYS_utimes "s" => attributes::set_times(c, path(), Times::Microseconds(a[1])),
    SYS_futimesat "ds" => attributes::set_times_at(c, 0, Times::Microseconds(a[2])),
    SYS_vfork "" => spawning::clone(Ok((libc::CLONE_VM | libc::CLONE_VFORK) as u64)),
}

fn none(_: i64) -> Option<Handler> {
    None
}
