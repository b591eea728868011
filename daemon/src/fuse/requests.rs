//! The thread that reads `/dev/fuse`. It copies each request and sends it to the daemon's thread.
//!
//! Requests start there in the order of their arrival, which locks and interrupts rely on. What
//! needs nothing of the daemon is answered here, to spare the trip.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, Forget, INodeNo, InitFlags,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use mayfly_base::{Result, task};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Ino, LockRange};
use mayfly_server::api::Name;
use mayfly_vfs::NewInode;
use tokio::sync::mpsc::UnboundedSender;

use super::files::Write;
use super::front::Front;
use super::kernel::BARRIER_XATTR;
use super::replies::{Data, Reply, set_time};
use super::sender::Sender;
use super::{abandoned, handles, locks};
use crate::activity::Operation::{self, Change, Commit, List, Lock, Open, Other, Read, Stat};

/// Read-ahead, write-back of mappings and releases that may be under way at a time.
const BACKGROUND_MAX: u16 = 64;

/// Without these, locks would hold on one node only.
const REQUIRED: InitFlags = InitFlags::FUSE_POSIX_LOCKS.union(InitFlags::FUSE_FLOCK_LOCKS);
const WANTED: InitFlags = InitFlags::FUSE_ASYNC_DIO
    .union(InitFlags::FUSE_ATOMIC_O_TRUNC)
    .union(InitFlags::FUSE_CACHE_SYMLINKS)
    .union(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP)
    .union(InitFlags::FUSE_EXPLICIT_INVAL_DATA)
    .union(InitFlags::FUSE_PARALLEL_DIROPS);

pub(super) type Job = Box<dyn FnOnce(Rc<Front>) + Send>;

pub(super) struct Requests {
    jobs: UnboundedSender<Job>,
    allow_other: bool,
    has_seen_locks: AtomicBool,
}

impl Requests {
    pub(super) fn new(jobs: UnboundedSender<Job>, allow_other: bool) -> Requests {
        Requests { jobs, allow_other, has_seen_locks: AtomicBool::new(false) }
    }

    fn send(&self, job: impl FnOnce(Rc<Front>) + Send + 'static) {
        // If the daemon is ending, the job is dropped, and a reply that is dropped says `EIO`.
        _ = self.jobs.send(Box::new(job));
    }

    fn serve<R: Reply>(
        &self,
        operation: Operation,
        request: &Request,
        reply: R,
        work: impl AsyncFnOnce(&Front, Sender) -> Result<R::Value> + Send + 'static,
    ) {
        let (uid, gid) = (request.uid().unwrap_or(u32::MAX), request.gid().unwrap_or(u32::MAX));
        let sender = Sender {
            uid,
            gid,
            pid: request.pid(),
            request: request.request_id(),
            is_checked: self.allow_other,
        };
        let arrived = Instant::now();
        self.send(move |front| {
            front.vfs.fronts.take_posted_writes();
            task::start(async move {
                let mut work = pin!(work(&front, sender));
                tokio::select! {
                    biased;
                    result = &mut work => match result {
                        Ok(value) => reply.send(value, &front.workers).await,
                        Err(error) => reply.fail(front.names.report(sender, error)),
                    },
                    () = abandoned::wait(operation, sender.pid) => {
                        reply.fail(Errno::EINTR);
                        _ = work.await;
                    }
                }
                front.recorder.count_fuse(operation, arrived.elapsed());
            })
        });
    }

    fn make(&self, request: &Request, at: Name, new: NewInode, reply: ReplyEntry) {
        self.serve(Change, request, reply, async move |front, sender| {
            front.names.make(sender, at, new).await
        });
    }

    fn remove(&self, request: &Request, at: Name, directory: bool, reply: ReplyEmpty) {
        self.serve(Change, request, reply, async move |front, sender| {
            front.names.remove(sender, at, directory).await
        });
    }
}

fn name_in(directory: INodeNo, name: &OsStr) -> Name {
    Name::new(Ino(directory.0), name.as_bytes())
}

// The signatures are fuser's. One argument a line, they would bury the few lines of each body.
#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        _ = config.set_max_write(CHUNK_BYTES as u32);
        _ = config.set_max_background(BACKGROUND_MAX);
        config
            .add_capabilities(REQUIRED | (WANTED & config.capabilities()))
            .map_err(|missing| io::Error::other(format!("this kernel's FUSE lacks {missing:?}")))
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        // Programs expect `EINTR` only of the wait for a lock. For the killed, see `abandoned`.
        self.send(move |front| front.locks.interrupt(request));
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let at = name_in(parent, name);
        self.serve(Stat, request, reply, async move |front, sender| front.names.lookup(sender, at).await);
    }

    fn forget(&self, _: &Request, ino: INodeNo, count: u64) {
        self.send(move |front| front.inodes.forget(Ino(ino.0), count));
    }

    fn batch_forget(&self, _: &Request, batch: &[Forget]) {
        let batch = batch.to_vec();
        self.send(move |front| {
            batch.iter().for_each(|one| front.inodes.forget(Ino(one.ino().0), one.nlookup()));
        });
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(Stat, request, reply, async move |front, _| front.names.get_attr(Ino(ino.0)).await);
    }

    fn setattr(
        &self, request: &Request, ino: INodeNo, mode: Option<u32>, uid: Option<u32>,
        gid: Option<u32>, size: Option<u64>, atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>,
        _: Option<SystemTime>, handle: Option<FileHandle>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        let (atime, mtime) = (atime.map(set_time), mtime.map(set_time));
        let (mode, through_descriptor) = (mode.map(|mode| mode & 0o7777), handle.is_some());
        let change = AttrChange { mode, uid, gid, size, atime, mtime, through_descriptor };
        self.serve(Change, request, reply, async move |front, sender| {
            front.names.set_attr(sender, Ino(ino.0), change).await
        });
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        self.serve(Stat, request, reply, async move |front, sender| {
            front.vfs.attributes.access(&sender.caller(), Ino(ino.0), mask.bits() as u32).await
        });
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        self.serve(Stat, request, reply, async move |front, _| {
            Ok(Data { bytes: front.vfs.names.read_link(Ino(ino.0)).await?.into(), _reading: None })
        });
    }

    // The kernel has applied the umask to the modes that follow.
    fn mknod(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, device: u32,
        _: Owner, reply: ReplyEntry,
    ) {
        let new = NewInode { mode, device, target: Vec::new() };
        self.make(request, name_in(parent, name), new, reply);
    }

    fn mkdir(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner,
        reply: ReplyEntry,
    ) {
        let new = NewInode { mode: libc::S_IFDIR | mode, device: 0, target: Vec::new() };
        self.make(request, name_in(parent, name), new, reply);
    }

    fn symlink(
        &self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.as_os_str().as_bytes().to_vec();
        let new = NewInode { mode: libc::S_IFLNK | 0o777, device: 0, target };
        self.make(request, name_in(parent, name), new, reply);
    }

    fn link(
        &self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry,
    ) {
        let at = name_in(parent, name);
        self.serve(Change, request, reply, async move |front, sender| {
            front.names.link(sender, Ino(ino.0), at).await
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, name_in(parent, name), false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, name_in(parent, name), true, reply);
    }

    fn rename(
        &self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo,
        new_name: &OsStr, flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let (from, to) = (name_in(parent, name), name_in(new_parent, new_name));
        self.serve(Change, request, reply, async move |front, sender| {
            front.names.rename(sender, from, to, flags.bits()).await
        });
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.serve(Other, request, reply, async move |front, _| front.vfs.files.space().await);
    }

    fn getxattr(
        &self, request: &Request, ino: INodeNo, name: &OsStr, capacity: u32, reply: ReplyXattr,
    ) {
        if name.as_bytes() == BARRIER_XATTR.to_bytes() {
            return self.send(move |_| reply.error(Errno::EOPNOTSUPP));
        }
        // The kernel asks for `security.capability` before every write.
        if !name.as_bytes().starts_with(b"user.") {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let name = name.as_bytes().to_vec();
        self.serve(Other, request, reply, async move |front, sender| {
            Ok((front.vfs.attributes.get_xattr(&sender.caller(), Ino(ino.0), &name).await?, capacity))
        });
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, capacity: u32, reply: ReplyXattr) {
        self.serve(Other, request, reply, async move |front, _| {
            Ok((front.vfs.attributes.list_xattrs(Ino(ino.0)).await?, capacity))
        });
    }

    fn setxattr(
        &self, request: &Request, ino: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value) = (name.as_bytes().to_vec(), value.to_vec());
        self.serve(Change, request, reply, async move |front, sender| {
            let caller = sender.caller();
            front.vfs.attributes.set_xattr(&caller, Ino(ino.0), &name, Some(&value), flags).await
        });
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.as_bytes().to_vec();
        self.serve(Change, request, reply, async move |front, sender| {
            front.vfs.attributes.set_xattr(&sender.caller(), Ino(ino.0), &name, None, 0).await
        });
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.serve(Open, request, reply, async move |front, sender| {
            front.directory_locks.release_closed();
            front.listings.open(sender, Ino(ino.0)).await
        });
    }

    fn readdir(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, cursor: u64,
        reply: ReplyDirectory,
    ) {
        self.serve(List, request, reply, async move |front, _| {
            front.listings.list(Ino(ino.0), handle.0, cursor).await
        });
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        // A change of a name is complete when it returns.
        reply.ok();
    }

    fn releasedir(
        &self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty,
    ) {
        self.send(move |front| front.listings.close(handle.0));
        reply.ok();
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve(Open, request, reply, async move |front, sender| {
            front.files.open(sender, Ino(ino.0), flags.0).await
        });
    }

    fn create(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32,
        _: bool, _: Owner, reply: ReplyCreate,
    ) {
        let at = name_in(parent, name);
        self.serve(Open, request, reply, async move |front, sender| {
            front.files.create(sender, at, flags, mode & 0o7777).await
        });
    }

    fn tmpfile(
        &self, request: &Request, parent: INodeNo, mode: u32, _: u32, flags: i32, _: bool, _: Owner,
        reply: ReplyCreate,
    ) {
        self.serve(Open, request, reply, async move |front, sender| {
            front.files.create_unnamed(sender, Ino(parent.0), flags, mode & 0o7777).await
        });
    }

    fn read(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, length: u32,
        _: OpenFlags, owner: Option<LockOwner>, reply: ReplyData,
    ) {
        self.serve(Read, request, reply, async move |front, _| {
            // Only a read that goes round the pages names its process.
            let bytes = offset..offset + u64::from(length);
            front.files.read(Ino(ino.0), handle.0, bytes, owner.is_none()).await
        });
    }

    fn write(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, bytes: &[u8],
        how: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let from_mapping = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let bytes = Bytes::copy_from_slice(bytes);
        let write = Write { handle: handle.0, offset, bytes, flags: flags.0, from_mapping };
        self.serve(Operation::Write, request, reply, async move |front, sender| {
            let written = front.files.write(Ino(ino.0), write).await;
            front.kills.note_write(handle.0, sender.pid);
            written
        });
    }

    fn fallocate(
        &self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        self.serve(Change, request, reply, async move |front, _| {
            front.files.allocate(Ino(ino.0), mode, offset, length).await
        });
    }

    fn lseek(
        &self, request: &Request, ino: INodeNo, _: FileHandle, offset: i64, whence: i32,
        reply: ReplyLseek,
    ) {
        let Ok(offset) = u64::try_from(offset) else { return reply.error(Errno::ENXIO) };
        self.serve(Other, request, reply, async move |front, _| {
            front.vfs.files.seek(Ino(ino.0), offset, whence == libc::SEEK_HOLE).await
        });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve(Commit, request, reply, async move |front, _| {
            front.vfs.writer.sync(Ino(ino.0)).await?;
            front.vfs.writer.check_no_collision(Ino(ino.0))
        });
    }

    fn flush(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        if !handles::can_write(handle.0) && !self.has_seen_locks.load(Relaxed) {
            return reply.ok();
        }
        self.serve(Commit, request, reply, async move |front, sender| {
            front.kills.note_flush(handle.0, sender.pid);
            front.files.flush(Ino(ino.0), handle.0, owner).await
        });
    }

    fn release(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, _: OpenFlags,
        _: Option<LockOwner>, _: bool, reply: ReplyEmpty,
    ) {
        self.serve(Other, request, reply, async move |front, _| {
            front.files.release(Ino(ino.0), handle.0).await
        });
    }

    fn getlk(
        &self, request: &Request, ino: INodeNo, _: FileHandle, owner: LockOwner, first: u64,
        last: u64, kind: i32, pid: u32, reply: ReplyLock,
    ) {
        let wanted = locks::request(owner, false, kind, LockRange { first, last }, pid);
        self.serve(Lock, request, reply, async move |front, _| {
            front.locks.test_lock(Ino(ino.0), wanted).await
        });
    }

    fn setlk(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, owner: LockOwner, first: u64,
        last: u64, kind: i32, pid: u32, wait: bool, reply: ReplyEmpty,
    ) {
        self.has_seen_locks.store(true, Relaxed);
        let wanted = locks::request(owner, false, kind, LockRange { first, last }, pid);
        self.serve(Lock, request, reply, async move |front, sender| {
            front.locks.lock(sender, Ino(ino.0), handle.0, wanted, wait).await
        });
    }

    fn flock(
        &self, request: &Request, ino: INodeNo, handle: FileHandle, owner: LockOwner, kind: i32,
        pid: u32, wait: bool, reply: ReplyEmpty,
    ) {
        let wanted = locks::request(owner, true, kind, LockRange::WHOLE, pid);
        self.serve(Lock, request, reply, async move |front, sender| {
            front.locks.lock(sender, Ino(ino.0), handle.0, wanted, wait).await
        });
    }

    fn ioctl(
        &self, _: &Request, _: INodeNo, _: FileHandle, _: IoctlFlags, _: u32, _: &[u8], _: u32,
        reply: ReplyIoctl,
    ) {
        // Python asks of every file that it opens whether it is a terminal.
        reply.error(Errno::ENOTTY);
    }
}
