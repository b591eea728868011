//! The table of the system calls that the shim looks at, and what serves each.
//!
//! A row gives the call, how a trace shows its arguments (see `trace`), and what serves it. Older
//! forms that only some processors have, such as `open` and `stat`, are in `arch`.

use libc::{AT_EMPTY_PATH, AT_SYMLINK_FOLLOW, S_IFDIR};
use mayfly_patcher::{Call, Verdict};
use mayfly_protocol::Errno;

use crate::arch;
use crate::calls::attributes::{self, Times};
use crate::calls::table::{at, fd, link, path, table};
use crate::calls::{
    aio, closing, control, copy, directories, exec, link_rename, locks, mapping, names, open, read,
    sockets, spawning, statfs, status, through_fuse, uring, write, xattrs,
};
use crate::files::reading::Position;
use crate::paths::operand::Operand;
use crate::sys::kernel::{self, Result};
use crate::sys::memory::{self, Buffers};

/// Makes a call for the program that it has asked for in another way.
fn make(call: &Call) -> Result<usize> {
    match handler(call.number).map(|serve| serve(call)) {
        Some(verdict) if verdict.0 != Verdict::PASS.0 => match verdict.0 {
            error @ ..0 => Err(Errno(-error as i32)),
            value => Ok(value as usize),
        },
        _ => kernel::run(call),
    }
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

table! { c, a, otherwise arch::legacy_handler;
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
    SYS_sendfile "ddxn" => copy::copy(copy::Kind::SendFile, (a[1], a[2]), (a[0], 0), a[3]),
    SYS_splice "dxdxn" => copy::copy(copy::Kind::Splice(a[5] as u32), (a[0], a[1]), (a[2], a[3]), a[4]),
    SYS_copy_file_range "dxdxn" => copy::copy(copy::Kind::Range(a[5] as u32), (a[0], a[1]), (a[2], a[3]), a[4]),

    SYS_openat "dsxo" => open::open(c, at(c), a[2] as i32, a[3] as u32),
    SYS_openat2 "dsx" => open::open_with_rules(c),
    SYS_close "d" => closing::close(c),
    SYS_close_range "ddx" => closing::close_range(c),
    SYS_dup3 "ddx" => closing::replace(c),
    SYS_fcntl "ddx" => control::fcntl(c),
    SYS_ioctl "dxx" => control::ioctl(c),
    SYS_flock "dd" => locks::flock(c),

    SYS_fstat "d" => status::stat(c, fd(c), a[1]),
    SYS_newfstatat "dsxx" => status::stat(c, at(c).with(a[3]), a[2]),
    SYS_statx "dsx" => status::statx(c, at(c).with(a[2]), a[4]),
    SYS_statfs "s" => statfs::statfs(c),
    SYS_fstatfs "d" => statfs::fstatfs(c),
    SYS_faccessat "dso" => status::access(c, at(c), a[2]),
    SYS_faccessat2 "dsox" => status::access(c, at(c).with(a[3]), a[2]),

    SYS_mkdirat "dso" => names::make(c, at(c), S_IFDIR | a[2] as u32 & 0o1777, 0),
    SYS_mknodat "dsox" => names::make_node(c, at(c), a[2] as u32, a[3] as u32),
    SYS_symlinkat "sds" => names::symlink(c, Operand::at(c, 1)),
    SYS_readlinkat "ds" => names::read_link(c, at(c).with(AT_EMPTY_PATH as usize), a[2], a[3]),
    SYS_linkat "dsdsx" => link_rename::link(c, link_source(c), Operand::at(c, 2), a[4] as i32),
    SYS_unlinkat "dsx" => names::remove(c, at(c), a[2] as i32),
    SYS_renameat "dsds" => link_rename::rename(c, at(c), Operand::at(c, 2), 0),
    SYS_renameat2 "dsdsx" => link_rename::rename(c, at(c), Operand::at(c, 2), a[4] as u32),
    SYS_inotify_add_watch "ds" => through_fuse::on_path(c, watched(c)),
    SYS_name_to_handle_at "ds" => through_fuse::on_path(c, link_source(c)),

    SYS_getdents64 "dxn" => directories::list(c, |_| ()),
    SYS_chdir "s" => directories::change_to(c, path()),
    SYS_fchdir "d" => directories::change_to_descriptor(c),
    SYS_getcwd "xn" => directories::current(c),

    SYS_fchmod "do" => attributes::set_mode(c, fd(c), a[1]),
    SYS_fchmodat "dso" => attributes::set_mode_by_path(c, at(c), a[2]),
    SYS_fchmodat2 "dsox" => attributes::set_mode(c, at(c).with(a[3]), a[2]),
    SYS_fchown "ddd" => attributes::set_owner(c, fd(c), a[1], a[2]),
    SYS_fchownat "dsddx" => attributes::set_owner(c, at(c).with(a[4]), a[2], a[3]),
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
    // The answer of every file system that has no flags or project ids, FUSE among them.
    SYS_file_getattr "dsx" => names::refuse(c, at(c).with(a[4]), libc::EOPNOTSUPP),
    SYS_file_setattr "dsx" => names::refuse(c, at(c).with(a[4]), libc::EOPNOTSUPP),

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

    SYS_io_submit "xn" => aio::submit(c),
    SYS_io_uring_setup "dx" => uring::set_up(c),
    SYS_io_uring_enter "dddx" => uring::enter(c, make),
    SYS_io_uring_register "ddxd" => uring::register(c),

    SYS_execve "s" => exec::execute(c, path(), a[1], a[2]),
    SYS_execveat "ds" => exec::execute(c, at(c).with(a[4]), a[2], a[3]),
    SYS_clone "x" => spawning::clone(Ok(a[0] as u64)),
    SYS_clone3 "x" => spawning::clone(memory::load(a[0])),
    SYS_umask "o" => spawning::set_umask(c),
    SYS_exit_group "d" => spawning::exit(),
}
