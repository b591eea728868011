//! The calls that a client makes on its daemon, and their replies.
//!
//! A message has a fixed size. Paths, names and values lie beside it in the slot, named by spans.
//! The daemon resolves paths and checks permissions as its own user; the client applies the umask.

use core::mem::MaybeUninit;

use rkyv::api::low::{LowSerializer, LowValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::de::Unpool;
use rkyv::rancor::{Failure, Strategy};
use rkyv::ser::{allocator::SubAllocator, writer::Buffer};
use rkyv::{Archive, Deserialize, Serialize};

use crate::session::{MESSAGE_BYTES, SharedBytes};
use crate::{Attr, AttrChange, Errno, Ino, LockMode, LockRange, Space};

/// Some bytes of a slot's data, or of the arena where a request says so.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub length: u32,
}

/// A relative path and the inode that it starts from. An empty path names that inode itself.
///
/// The path is the program's own: it may hold `.`, `..`, and repeated or trailing slashes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct At {
    pub start: Ino,
    pub path: Span,
}

/// Who holds a lock, and so when it ends.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockHolder {
    /// An `fcntl` lock of the calling process. It survives exec and ends with the process; the
    /// client unlocks when the process closes a descriptor of the file.
    Process,
    /// An OFD lock. It ends when the kernel's lock on byte `token` of the placeholder does.
    Description { token: i64 },
    /// A `flock` lock, which ends likewise and never conflicts with the other two.
    Flock { token: i64 },
}

/// What may be done to a pinned range of a backing file.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinUse {
    Read,
    /// A mapping may change it. The daemon looks for changes at each commit, until no description
    /// locks `WRITER_BYTE`.
    Write,
    /// As `Write`, and the backing file's length may change too. `EBUSY` if another node was first.
    Expose,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Finds, creates or truncates as `open` with these flags would, `O_TMPFILE` and `O_PATH`
    /// included. Replies `Attr`. The client opens or creates the placeholder and locks it before
    /// it frees the slot.
    Open {
        at: At,
        flags: i32,
        mode: u32,
    },
    /// Replies `Attr`.
    Stat {
        at: At,
        follow: bool,
    },
    /// Checks `R_OK`, `W_OK` and `X_OK`. Replies `Attr`.
    Access {
        at: At,
        follow: bool,
        mask: u32,
    },
    /// Makes a directory, an empty file or a special inode, by the type in `mode`. Replies `Attr`.
    Make {
        at: At,
        mode: u32,
        device: u32,
    },
    Symlink {
        at: At,
        target: Span,
    },
    /// Replies `Bytes`.
    ReadLink {
        at: At,
    },
    Link {
        from: At,
        follow: bool,
        to: At,
    },
    Remove {
        at: At,
        directory: bool,
    },
    Rename {
        from: At,
        to: At,
        flags: u32,
    },
    SetAttr {
        at: At,
        follow: bool,
        change: AttrChange,
    },
    /// Replies `Bytes`.
    GetXattr {
        at: At,
        follow: bool,
        name: Span,
    },
    /// Replies `Bytes`: the names, each followed by a zero.
    ListXattrs {
        at: At,
        follow: bool,
    },
    /// Sets an attribute, with `setxattr`'s flags, or removes it if there is no value.
    SetXattr {
        at: At,
        follow: bool,
        name: Span,
        value: Option<Span>,
        flags: i32,
    },
    /// Replies `Bytes`: the path from the top of the mount, with no leading slash, or `ENOENT`.
    PathOf {
        ino: Ino,
    },
    /// Replies `Listed`. A cursor is 0, or the `d_off` of an entry; it fits a positive `off_t`.
    List {
        directory: Ino,
        cursor: u64,
        capacity: u32,
    },
    /// An inotify watch is about to be set on the inode, through FUSE. While this session lasts,
    /// changes on the shim raise its events too.
    Watch {
        ino: Ino,
    },
    /// Replies `Space`.
    StatFs,
    /// Makes bytes readable. Replies `Present` or `Streamed`, possibly for fewer than asked.
    Read {
        ino: Ino,
        offset: u64,
        length: u64,
        /// The client could not verify the backing file's bytes, and wants them streamed.
        distrusts: bool,
    },
    /// Shows this node's posted writes in the backing file where they are mapped, reports a failed
    /// write-back, and publishes the file's view. Replies `Attr`.
    Settle {
        ino: Ino,
    },
    /// Appends bytes of the *arena* atomically. Replies `Offset`: the end of those bytes.
    Append {
        ino: Ino,
        bytes: Span,
    },
    /// Returns once every node sees this node's writes to the file, mapped ones included.
    Commit {
        ino: Ino,
    },
    /// As `Commit`, for `fsync` and its kin: a drain copies an open file that has been synced.
    Sync {
        ino: Ino,
    },
    /// Commits every file that this session has written or mapped for writing.
    CommitAll,
    /// Returns once this posted write is free, or others of its file have become so.
    FreeArenaSpace {
        write: u16,
    },
    /// As `fallocate`.
    Allocate {
        ino: Ino,
        mode: i32,
        offset: u64,
        length: u64,
    },
    /// As `SEEK_HOLE` or `SEEK_DATA`. Replies `Offset`.
    Seek {
        ino: Ino,
        offset: u64,
        hole: bool,
    },
    /// Keeps a range of the backing file present and current, and the backing file at the file's
    /// size, for as long as the backing file is in use: for a mapping, or for whatever reads behind
    /// the shim's back. The range may reach past the end of the file. Replies `Attr`, or with
    /// `or_fuse` possibly `UseFuse`.
    Pin {
        ino: Ino,
        offset: u64,
        length: u64,
        usage: PinUse,
        or_fuse: bool,
    },
    /// Takes, changes or releases a lock; `EAGAIN` on a conflict. With `wait`, the daemon holds
    /// that answer back for a short while, and the client checks for signals and asks again.
    Lock {
        ino: Ino,
        holder: LockHolder,
        mode: LockMode,
        range: LockRange,
        wait: bool,
    },
    /// As `Lock`, for a `flock` on a directory.
    LockDirectory {
        ino: Ino,
        token: i64,
        mode: LockMode,
        wait: bool,
    },
    /// A descriptor that has made that call has been closed.
    DirectoryClosed,
    /// Replies `Conflict`, or `Done` if the lock could be taken.
    TestLock {
        ino: Ino,
        holder: LockHolder,
        mode: LockMode,
        range: LockRange,
    },
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Failed(Errno),
    /// A path left the mount, and nothing was done. `path` is what remains to be resolved: either
    /// absolute, or starting with `..` and relative to the mount's own path. `second` says that it
    /// stands for the request's second path.
    Escaped {
        path: Span,
        second: bool,
    },
    Attr(Attr),
    Bytes(Span),
    /// `linux_dirent64` records, and the cursor that follows them. None means the end.
    Listed {
        records: Span,
        cursor: u64,
    },
    Space(Space),
    /// The backing file holds `length` bytes from the offset. Zero means the end of the file.
    Present {
        length: u64,
    },
    /// The bytes are in the shared cache's stream buffers. The file's stamp guards them too.
    Streamed {
        start: u32,
        length: u32,
    },
    Offset(u64),
    /// Nothing was done: programs have the file open through FUSE, and only a mapping through FUSE
    /// would share their pages.
    UseFuse,
    /// `pid` is 0 for a lock that is held on another node, and -1 for one of a description here.
    Conflict {
        mode: LockMode,
        range: LockRange,
        pid: i32,
    },
}

/// A value that travels in a slot.
pub trait Message: Sized {
    fn write_to(&self, place: &SharedBytes<MESSAGE_BYTES>) -> Option<()>;
    /// Returns `None` for bytes that are no message.
    fn read_from(place: &SharedBytes<MESSAGE_BYTES>) -> Option<Self>;
}

impl<T> Message for T
where
    T: Archive + for<'a> Serialize<LowSerializer<Buffer<'a>, SubAllocator<'a>, Failure>>,
    T::Archived:
        for<'a> CheckBytes<LowValidator<'a, Failure>> + Deserialize<T, Strategy<Unpool, Failure>>,
{
    fn write_to(&self, place: &SharedBytes<MESSAGE_BYTES>) -> Option<()> {
        const { assert!(size_of::<T::Archived>() <= MESSAGE_BYTES) };
        let mut bytes = [MaybeUninit::uninit(); MESSAGE_BYTES];
        let buffer = Buffer::from(&mut bytes);
        let encoded = rkyv::api::low::to_bytes_in_with_alloc(self, buffer, SubAllocator::empty());
        place.write(0, &encoded.ok()?)
    }

    fn read_from(place: &SharedBytes<MESSAGE_BYTES>) -> Option<T> {
        let mut bytes = [0; MESSAGE_BYTES];
        let bytes = bytes.get_mut(..size_of::<T::Archived>())?;
        place.read(0, bytes)?;
        rkyv::api::low::from_bytes::<T, Failure>(bytes).ok()
    }
}
