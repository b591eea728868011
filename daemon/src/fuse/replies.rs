//! How the VFS's results become the kernel's replies.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, TimeOrNow,
};
use mayfly_base::ThreadPool;
use mayfly_protocol::limits::{BLOCK_BYTES, NAME_BYTES_MAX};
use mayfly_protocol::{Attr, LockMode, SetTime, Space};
use mayfly_server::api::Listed;
use mayfly_vfs::{Conflict, Page};
use tokio::sync::OwnedRwLockReadGuard;

/// Inode numbers are never reused, so they need no generation.
const GENERATION: Generation = Generation(0);
/// Programs size their buffers by this.
const PREFERRED_IO_BYTES: u32 = 64 << 10;
/// What the kernel reads ahead at a time. It goes on meanwhile, so nobody waits for a handover.
const READ_AHEAD_BYTES: usize = 128 << 10;
const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

pub(super) struct Opened {
    pub(super) handle: u64,
    pub(super) flags: FopenFlags,
}

pub(super) struct Data {
    pub(super) bytes: Bytes,
    /// A read is under way until the kernel has its bytes.
    pub(super) _reading: Option<OwnedRwLockReadGuard<()>>,
}

/// The names of a page, less those that the kernel has had.
pub(super) struct Entries {
    pub(super) page: Rc<Page>,
    pub(super) skipped: usize,
}

impl Entries {
    fn send(self, mut reply: ReplyDirectory) {
        for Listed { name, ino, mode, cursor } in &self.page.entries[self.skipped..] {
            let is_full =
                reply.add(INodeNo(ino.0), *cursor, file_type(*mode), OsStr::from_bytes(name));
            if is_full {
                break;
            }
        }
        reply.ok();
    }
}

/// A reply, and the value that it carries if the call succeeds.
pub(super) trait Reply: Sized + Send + 'static {
    type Value;

    fn succeed(self, value: Self::Value);
    fn fail(self, errno: Errno);

    async fn send(self, value: Self::Value, _workers: &ThreadPool) {
        self.succeed(value);
    }
}

impl Reply for ReplyData {
    type Value = Data;

    fn succeed(self, data: Data) {
        self.data(&data.bytes);
    }

    fn fail(self, errno: Errno) {
        self.error(errno);
    }

    /// The kernel copies the bytes during the call.
    async fn send(self, data: Data, workers: &ThreadPool) {
        match data.bytes.len() {
            ..READ_AHEAD_BYTES => self.succeed(data),
            _ => workers.run(move || self.succeed(data)).await,
        }
    }
}

macro_rules! replies {
    ($($reply:ty, $value:ty => $succeed:expr;)*) => {$(
        impl Reply for $reply {
            type Value = $value;

            fn succeed(self, value: $value) {
                let succeed: fn($reply, $value) = $succeed;
                succeed(self, value)
            }

            fn fail(self, errno: Errno) {
                self.error(errno)
            }
        }
    )*};
}

replies! {
    ReplyEmpty, () => |reply, ()| reply.ok();
    ReplyWrite, u32 => ReplyWrite::written;
    ReplyLseek, u64 => |reply, offset| reply.offset(offset as i64);
    ReplyAttr, Attr => |reply, attr| reply.attr(lifetime(&attr), &file_attr(&attr));
    ReplyEntry, Attr => |reply, attr| reply.entry(lifetime(&attr), &file_attr(&attr), GENERATION);
    ReplyOpen, Opened => |reply, opened| reply.opened(FileHandle(opened.handle), opened.flags);
    ReplyCreate, (Attr, Opened) => created;
    ReplyDirectory, Entries => |reply, entries| entries.send(reply);
    ReplyLock, Option<Conflict> => conflict;
    ReplyStatfs, Space => space;
    ReplyXattr, (Vec<u8>, u32) => sized;
}

fn created(reply: ReplyCreate, (attr, opened): (Attr, Opened)) {
    let handle = FileHandle(opened.handle);
    reply.created(lifetime(&attr), &file_attr(&attr), GENERATION, handle, opened.flags);
}

fn conflict(reply: ReplyLock, conflict: Option<Conflict>) {
    let Some(Conflict { mode, range, pid }) = conflict else {
        return reply.locked(0, 0, libc::F_UNLCK, 0);
    };
    let kind = if mode == LockMode::Shared { libc::F_RDLCK } else { libc::F_WRLCK };
    reply.locked(range.first, range.last, kind, pid as u32);
}

fn space(reply: ReplyStatfs, space: Space) {
    let (total, free) = (space.total_bytes / BLOCK_BYTES, space.free_bytes / BLOCK_BYTES);
    let (block, name) = (BLOCK_BYTES as u32, NAME_BYTES_MAX as u32);
    // Only space limits the number of files.
    reply.statfs(total, free, free, space.entries + free, free, block, name, block);
}

/// A program that offers no buffer asks for the length.
fn sized(reply: ReplyXattr, (bytes, capacity): (Vec<u8>, u32)) {
    match capacity as usize {
        0 => reply.size(bytes.len() as u32),
        capacity if capacity < bytes.len() => reply.error(Errno::ERANGE),
        _ => reply.data(&bytes),
    }
}

/// How long the kernel may keep a name and its attributes.
fn lifetime(attr: &Attr) -> &'static Duration {
    if attr.immutable { &FOREVER } else { &Duration::ZERO }
}

fn file_attr(attr: &Attr) -> FileAttr {
    FileAttr {
        ino: INodeNo(attr.ino.0),
        size: attr.size,
        blocks: attr.allocated.div_ceil(512),
        atime: system_time(attr.atime_ns),
        mtime: system_time(attr.mtime_ns),
        ctime: system_time(attr.ctime_ns),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(attr.mode),
        perm: (attr.mode & 0o7777) as u16,
        nlink: attr.links,
        uid: attr.uid,
        gid: attr.gid,
        rdev: attr.device,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

fn file_type(mode: u32) -> FileType {
    match mode & libc::S_IFMT {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFBLK => FileType::BlockDevice,
        _ => FileType::RegularFile,
    }
}

fn system_time(nanoseconds: i64) -> SystemTime {
    let distance = Duration::from_nanos(nanoseconds.unsigned_abs());
    let epoch = SystemTime::UNIX_EPOCH;
    if nanoseconds < 0 { epoch - distance } else { epoch + distance }
}

/// A time that is out of range becomes the nearest one, as on other file systems.
pub(super) fn set_time(time: TimeOrNow) -> SetTime {
    let TimeOrNow::SpecificTime(time) = time else { return SetTime::Now };
    let nanoseconds = |distance: Duration| i64::try_from(distance.as_nanos()).unwrap_or(i64::MAX);
    SetTime::Nanoseconds(match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => nanoseconds(after),
        Err(before) => -nanoseconds(before.duration()),
    })
}
