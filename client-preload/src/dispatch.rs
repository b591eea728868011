//! The table of the system calls that the shim looks at, and what serves each.
//!
//! A row gives the call, how a trace shows its arguments (see `trace`), and what serves it. Rows
//! turn the older forms of a call into its `*at` form, so that `calls` has one of each.

use libc::{AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, O_CREAT, O_TRUNC, O_WRONLY, S_IFDIR};
use mayfly_patcher::{Call, Handler, Verdict};
use mayfly_protocol::Errno;

use crate::calls::attributes::{self, Times};
use crate::calls::copy::{self, Kind};
use crate::calls::read::{self, Position};
use crate::calls::{
    asynchronous, closing, control, directories, exec, locks, mapping, names, open, pairs, sockets,
    spawning, status, through_fuse, uring, write, xattrs,
};
use crate::kernel::{self, Result};
use crate::memory::Buffers;
use crate::route::{Operand, Outcome};
use crate::{settings, trace};

/// The calls that are newer than the `libc` crate's list.
#[allow(non_upper_case_globals)]
mod number {
    pub(super) use libc::*;
    pub(super) const SYS_setxattrat: i64 = 463;
    pub(super) const SYS_getxattrat: i64 = 464;
    pub(super) const SYS_listxattrat: i64 = 465;
    pub(super) const SYS_removexattrat: i64 = 466;
}

macro_rules! table {
    ($call:ident, $args:ident; $($name:ident $shown:literal => $serve:expr,)*) => {
        /// The call's name, and how to show its arguments.
        fn describe(number: i64) -> Option<(&'static str, &'static str)> {
            match number {
                $(number::$name => Some((stringify!($name), $shown)),)*
                _ => None,
            }
        }

        pub(crate) fn handler(number: i64) -> Option<Handler> {
            match number {
                $(number::$name => Some(|$call| {
                    #[allow(unused_variables)]
                    let $args = &$call.args;
                    verdict($call, $serve)
                }),)*
                _ => None,
            }
        }
    };
}

/// The hook reaches a row's handler by a jump, and the way of a call outside the mount should need
/// no further frame: after a system call the processor mispredicts every return.
#[inline(always)]
fn verdict(call: &Call, outcome: Outcome) -> Verdict {
    let result = match outcome {
        Outcome::Pass => return Verdict::PASS,
        Outcome::Native(result) => result,
        Outcome::Served(result) => {
            if !settings::get().trace.is_empty() {
                show(call, result);
            }
            result
        }
    };
    Verdict(result.map_or_else(|error| -error.0 as isize, |value| value as isize))
}

/// Makes a call for the program that it has asked for in another way.
pub(crate) fn make(call: &Call) -> Result<usize> {
    match handler(call.number).map(|serve| serve(call)) {
        Some(verdict) if verdict.0 != Verdict::PASS.0 => match verdict.0 {
            error @ ..0 => Err(Errno(-error as i32)),
            value => Ok(value as usize),
        },
        _ => kernel::run(call),
    }
}

#[cold]
fn show(call: &Call, result: Result<usize>) {
    if let Some((name, shown)) = describe(call.number) {
        trace::served(name, shown, call, result);
    }
}

fn path() -> Operand {
    Operand::path(0)
}

fn link() -> Operand {
    Operand::path(0).no_follow()
}

fn at(call: &Call) -> Operand {
    Operand::at(call, 0)
}

fn fd(call: &Call) -> Operand {
    Operand::descriptor(call)
}

fn one(args: &[usize; 6]) -> impl FnOnce() -> Result<Buffers> {
    || Ok(Buffers::one(args[1], args[2]))
}

fn many(args: &[usize; 6]) -> impl FnOnce() -> Result<Buffers> {
    || Buffers::many(args[1], args[2])
}

/// The source of `linkat` or `name_to_handle_at`, which follows a link only when asked to.
fn link_source(call: &Call) -> Operand {
    let source = at(call).with(call.args[4]);
    if call.args[4] as i32 & AT_SYMLINK_FOLLOW != 0 { source } else { source.no_follow() }
}

fn watched(call: &Call) -> Operand {
    let follows = call.args[2] as u32 & libc::IN_DONT_FOLLOW == 0;
    if follows { Operand::path(1) } else { Operand::path(1).no_follow() }
}

table! { c, a;
    SYS_read "dxn" => read::read(c, one(a), Position::Shared),
    SYS_readv "dxn" => read::read(c, many(a), Position::Shared),
    SYS_pread64 "dxnn" => read::read(c, one(a), Position::At(a[3] as i64)),
    SYS_preadv "dxnn" => read::read(c, many(a), Position::At(a[3] as i64)),
    SYS_preadv2 "dxnn" => read::read(c, many(a), Position::unless_minus_one(a[3])),
    SYS_lseek "dnd" => read::seek(c),
    SYS_write "dxn" => write::write(c, one(a), Position::Shared, 0),
    SYS_writev "dxn" => write::write(c, many(a), Position::Shared, 0),
    SYS_pwrite64 "dxnn" => write::write(c, one(a), Position::At(a[3] as i64), 0),
    SYS_pwritev "dxnn" => write::write(c, many(a), Position::At(a[3] as i64), 0),
    SYS_pwritev2 "dxnn" => write::write(c, many(a), Position::unless_minus_one(a[3]), a[5] as i32),
    SYS_fsync "d" => write::sync_file(c),
    SYS_fdatasync "d" => write::sync_file(c),
    SYS_syncfs "d" => write::sync_mount(c),
    SYS_sync "" => write::sync_everything(),
    SYS_fallocate "dxnn" => write::allocate(c),
    SYS_sendfile "ddxn" => copy::copy(Kind::SendFile, (a[1], a[2]), (a[0], 0), a[3]),
    SYS_splice "dxdxn" => copy::copy(Kind::Splice(a[5] as u32), (a[0], a[1]), (a[2], a[3]), a[4]),
    SYS_copy_file_range "dxdxn" => copy::copy(Kind::Range(a[5] as u32), (a[0], a[1]), (a[2], a[3]), a[4]),

    SYS_open "sxo" => open::open(c, path(), a[1] as i32, a[2] as u32),
    SYS_creat "so" => open::open(c, path(), O_CREAT | O_WRONLY | O_TRUNC, a[1] as u32),
    SYS_openat "dsxo" => open::open(c, at(c), a[2] as i32, a[3] as u32),
    SYS_openat2 "dsx" => open::open_with_rules(c),
    SYS_close "d" => closing::close(c),
    SYS_close_range "ddx" => closing::close_range(c),
    SYS_dup2 "dd" => closing::replace(c),
    SYS_dup3 "ddx" => closing::replace(c),
    SYS_fcntl "ddx" => control::fcntl(c),
    SYS_ioctl "dxx" => control::ioctl(c),
    SYS_flock "dd" => locks::flock(c),

    SYS_stat "s" => status::stat(c, path(), a[1]),
    SYS_lstat "s" => status::stat(c, link(), a[1]),
    SYS_fstat "d" => status::stat(c, fd(c), a[1]),
    SYS_newfstatat "dsxx" => status::stat(c, at(c).with(a[3]), a[2]),
    SYS_statx "dsx" => status::statx(c, at(c).with(a[2]), a[4]),
    SYS_statfs "s" => status::statfs(c),
    SYS_fstatfs "d" => status::fstatfs(c),
    SYS_access "so" => status::access(c, path(), a[1]),
    SYS_faccessat "dso" => status::access(c, at(c), a[2]),
    SYS_faccessat2 "dsox" => status::access(c, at(c).with(a[3]), a[2]),

    SYS_mkdir "so" => names::make(c, path(), S_IFDIR | a[1] as u32 & 0o1777, 0),
    SYS_mkdirat "dso" => names::make(c, at(c), S_IFDIR | a[2] as u32 & 0o1777, 0),
    SYS_mknod "sox" => names::make_node(c, path(), a[1] as u32, a[2] as u32),
    SYS_mknodat "dsox" => names::make_node(c, at(c), a[2] as u32, a[3] as u32),
    SYS_symlink "ss" => names::symlink(c, Operand::path(1)),
    SYS_symlinkat "sds" => names::symlink(c, Operand::at(c, 1)),
    SYS_readlink "s" => names::read_link(c, path(), a[1], a[2]),
    SYS_readlinkat "ds" => names::read_link(c, at(c).with(AT_EMPTY_PATH as usize), a[2], a[3]),
    SYS_link "ss" => pairs::link(c, link(), Operand::path(1), 0),
    SYS_linkat "dsdsx" => pairs::link(c, link_source(c), Operand::at(c, 2), a[4] as i32),
    SYS_unlink "s" => names::remove(c, path(), 0),
    SYS_rmdir "s" => names::remove(c, path(), AT_REMOVEDIR),
    SYS_unlinkat "dsx" => names::remove(c, at(c), a[2] as i32),
    SYS_rename "ss" => pairs::rename(c, path(), Operand::path(1), 0),
    SYS_renameat "dsds" => pairs::rename(c, at(c), Operand::at(c, 2), 0),
    SYS_renameat2 "dsdsx" => pairs::rename(c, at(c), Operand::at(c, 2), a[4] as u32),
    SYS_inotify_add_watch "ds" => through_fuse::on_path(c, watched(c)),
    SYS_name_to_handle_at "ds" => through_fuse::on_path(c, link_source(c)),

    SYS_getdents64 "dxn" => directories::list(c),
    SYS_getdents "dxn" => directories::list(c),
    SYS_chdir "s" => directories::change_to(c, path()),
    SYS_fchdir "d" => directories::change_to_descriptor(c),
    SYS_getcwd "xn" => directories::current(c),

    SYS_chmod "so" => attributes::set_mode_by_path(c, path(), a[1]),
    SYS_fchmod "do" => attributes::set_mode(c, fd(c), a[1]),
    SYS_fchmodat "dso" => attributes::set_mode_by_path(c, at(c), a[2]),
    SYS_fchmodat2 "dsox" => attributes::set_mode(c, at(c).with(a[3]), a[2]),
    SYS_chown "sdd" => attributes::set_owner(c, path(), a[1], a[2]),
    SYS_lchown "sdd" => attributes::set_owner(c, link(), a[1], a[2]),
    SYS_fchown "ddd" => attributes::set_owner(c, fd(c), a[1], a[2]),
    SYS_fchownat "dsddx" => attributes::set_owner(c, at(c).with(a[4]), a[2], a[3]),
    SYS_utime "s" => attributes::set_times(c, path(), Times::Seconds(a[1])),
    SYS_utimes "s" => attributes::set_times(c, path(), Times::Microseconds(a[1])),
    SYS_futimesat "ds" => attributes::set_times_at(c, 0, Times::Microseconds(a[2])),
    SYS_utimensat "dsxx" => attributes::set_times_at(c, a[3], Times::Nanoseconds(a[2])),
    SYS_truncate "sn" => attributes::truncate(c),
    SYS_ftruncate "dn" => attributes::truncate_descriptor(c),

    SYS_getxattr "ss" => xattrs::get(c, path()),
    SYS_lgetxattr "ss" => xattrs::get(c, link()),
    SYS_fgetxattr "ds" => xattrs::get(c, fd(c)),
    SYS_listxattr "s" => xattrs::list(c, path()),
    SYS_llistxattr "s" => xattrs::list(c, link()),
    SYS_flistxattr "d" => xattrs::list(c, fd(c)),
    SYS_setxattr "ssxnx" => xattrs::set(c, path()),
    SYS_lsetxattr "ssxnx" => xattrs::set(c, link()),
    SYS_fsetxattr "dsxnx" => xattrs::set(c, fd(c)),
    SYS_removexattr "ss" => xattrs::remove(c, path()),
    SYS_lremovexattr "ss" => xattrs::remove(c, link()),
    SYS_fremovexattr "ds" => xattrs::remove(c, fd(c)),
    // Callers of these fall back to the ones above, as they must on most kernels.
    SYS_getxattrat "dsx" => names::refuse(c, at(c).with(a[2]), libc::ENOSYS),
    SYS_listxattrat "dsx" => names::refuse(c, at(c).with(a[2]), libc::ENOSYS),
    SYS_setxattrat "dsx" => names::refuse(c, at(c).with(a[2]), libc::ENOSYS),
    SYS_removexattrat "dsx" => names::refuse(c, at(c).with(a[2]), libc::ENOSYS),

    SYS_mmap "xnxxdn" => mapping::map(c),
    SYS_munmap "xn" => mapping::unmap(c),
    SYS_mremap "xnnx" => mapping::remap(c),
    SYS_mprotect "xnx" => mapping::protect(c),
    SYS_pkey_mprotect "xnxd" => mapping::protect(c),
    SYS_madvise "xnd" => mapping::advise(c),
    SYS_msync "xnx" => mapping::sync(c),

    SYS_bind "dxd" => sockets::bind(c),
    SYS_connect "dxd" => sockets::reach(c, 1),
    SYS_sendto "dxn" => sockets::reach(c, 4),
    SYS_sendmsg "dxx" => sockets::send_message(c),
    SYS_sendmmsg "dxd" => sockets::send_messages(c),
    SYS_getsockname "d" => sockets::name(c),
    SYS_getpeername "d" => sockets::name(c),

    SYS_io_submit "xn" => asynchronous::submit(c),
    SYS_io_uring_setup "dx" => uring::set_up(c),
    SYS_io_uring_enter "dddx" => uring::enter(c),
    SYS_io_uring_register "ddxd" => uring::register(c),

    SYS_execve "s" => exec::execute(c, path(), a[1], a[2]),
    SYS_execveat "ds" => exec::execute(c, at(c).with(a[4]), a[2], a[3]),
    SYS_vfork "" => spawning::clone(Ok((libc::CLONE_VM | libc::CLONE_VFORK) as u64)),
    SYS_clone "x" => spawning::clone(Ok(a[0] as u64)),
    SYS_clone3 "x" => spawning::clone(crate::memory::load(a[0])),
    SYS_umask "o" => spawning::set_umask(c),
    SYS_exit_group "d" => spawning::exit(),
}
