//! Open files: opening, writing and closing.
//!
//! A description is *direct*, and goes round the kernel's pages, if it appends or only writes. The
//! kernel would cut an append at page boundaries, and cache it where it guesses that the file ends;
//! and `fdopen` and `make` turn a description that only writes into one that appends. It is also
//! direct if a program on the shim has mapped the file for writing, whose stores no page would show.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use fuser::FopenFlags;
use futures::future::join_all;
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Mutex, RwLock};

use super::replies::Opened;
use super::requests::{Name, Sender};
use super::{Front, pages};
use crate::counters::Counter;
use crate::error::{Result, ensure};
use crate::fs::{OpenFile, PageCache};
use crate::home::Tenant;

/// The flag of the kernel's own open of a program that it is about to run.
const FMODE_EXEC: i32 = 0x20;

/// Bits of a handle, so that the thread that reads requests can know them too.
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const DIRECT: u64 = 4;
const SERIAL_SHIFT: u32 = 3;

#[derive(Default)]
pub(super) struct Files {
    open: RefCell<FxHashMap<u64, Description>>,
    serials: Counter,
    /// The files that have been written since the last unlock, and not closed since.
    written: RefCell<FxHashSet<Ino>>,
    committing: Mutex<()>,
}

struct Description {
    _file: OpenFile,
    /// Shared by reads, for which the kernel holds its `release` back.
    reading: Rc<RwLock<()>>,
}

impl Files {
    fn reading(&self, handle: u64) -> Option<Rc<RwLock<()>>> {
        self.open.borrow().get(&handle).map(|description| description.reading.clone())
    }

    /// Waits for the reads of a description that are under way. Returns whether there were any.
    pub(super) async fn finish_reads(&self, handle: u64) -> bool {
        let Some(reading) = self.reading(handle).filter(|reading| reading.try_write().is_err())
        else {
            return false;
        };
        drop(reading.write().await);
        true
    }
}

pub(super) struct Write {
    pub(super) handle: u64,
    pub(super) offset: u64,
    pub(super) bytes: Bytes,
    /// The description's flags as they are now.
    pub(super) flags: i32,
    pub(super) from_mapping: bool,
}

pub(super) fn can_write(handle: u64) -> bool {
    handle & WRITABLE != 0
}

impl Front {
    pub(super) async fn open(&self, sender: Sender, ino: Ino, flags: i32) -> Result<Opened> {
        if self.is_repeating(sender) {
            // No description has this handle, which can neither read nor write.
            return Ok(Opened { handle: 0, flags: FopenFlags::FOPEN_KEEP_CACHE });
        }
        let caller = self.caller(sender);
        let file = if flags & FMODE_EXEC == 0 {
            self.node.open(&caller, ino, flags).await?
        } else {
            self.node.access(&caller, ino, libc::X_OK as u32).await?;
            self.node.open(&caller, ino, libc::O_PATH).await?
        };
        self.hand_out(sender, file, flags).await
    }

    /// The kernel found the name missing, but another node may have made it since. Where the kernel
    /// has to follow that inode or check its permissions, `ESTALE` sends it to look again.
    pub(super) async fn create(
        self: &Rc<Self>,
        sender: Sender,
        at: Name,
        flags: i32,
        mode: u32,
    ) -> Result<(Attr, Opened)> {
        let (caller, exclusive) = (self.caller(sender), flags & libc::O_EXCL != 0);
        let asked = flags | libc::O_CREAT | if self.allow_other { libc::O_EXCL } else { 0 };
        let file = match self.node.create(&caller, at.directory, &at.name, asked, mode).await {
            Err(error) if error.errno == Errno::EEXIST && !exclusive => Err(Errno::ESTALE.into()),
            file => file,
        }?;
        ensure(file.attr.kind() == Kind::File, Errno::ESTALE)?;
        self.introduce_open(sender, file, flags).await
    }

    pub(super) async fn create_unnamed(
        self: &Rc<Self>,
        sender: Sender,
        directory: Ino,
        flags: i32,
        mode: u32,
    ) -> Result<(Attr, Opened)> {
        let file = self.node.create_unnamed(&self.caller(sender), directory, mode).await?;
        self.introduce_open(sender, file, flags).await
    }

    async fn introduce_open(
        self: &Rc<Self>,
        sender: Sender,
        file: OpenFile,
        flags: i32,
    ) -> Result<(Attr, Opened)> {
        let attr = self.introduce(file.attr).await;
        let opened = self.hand_out(sender, file, flags).await;
        Ok((attr, opened.inspect_err(|_| self.inodes.forget(attr.ino, 1))?))
    }

    async fn hand_out(&self, sender: Sender, file: OpenFile, flags: i32) -> Result<Opened> {
        let bits = match flags & libc::O_ACCMODE {
            libc::O_RDONLY => READABLE,
            libc::O_WRONLY => WRITABLE | DIRECT,
            _ if flags & libc::O_APPEND != 0 => READABLE | WRITABLE | DIRECT,
            _ => READABLE | WRITABLE,
        };
        let bits =
            if self.node.is_mapped_for_writing(file.attr.ino) { bits | DIRECT } else { bits };
        let handle = self.files.serials.next() << SERIAL_SHIFT | bits;
        if handle & READABLE != 0 {
            self.add_reader(&file.attr, can_write(handle)).await?;
        }
        self.node.recorder.count_open(&file.attr, flags);
        if can_write(handle) && (file.created || flags & libc::O_TRUNC != 0) {
            self.descriptions.note_write(&self.node, handle, sender.pid);
        }
        self.files
            .open
            .borrow_mut()
            .insert(handle, Description { _file: file, reading: Rc::default() });
        let mut flags = FopenFlags::FOPEN_KEEP_CACHE;
        flags.set(FopenFlags::FOPEN_DIRECT_IO, handle & DIRECT != 0);
        Ok(Opened { handle, flags })
    }

    /// `for_pages`: the kernel keeps the bytes.
    pub(super) async fn read(
        self: &Rc<Self>,
        ino: Ino,
        handle: u64,
        bytes: Range<u64>,
        for_pages: bool,
    ) -> Result<Bytes> {
        let reading = self.files.reading(handle).unwrap_or_default();
        let _reading = reading.read().await;
        let (offset, length) = (bytes.start, bytes.end - bytes.start);
        let bytes = self.node.read(ino, offset, length).await?;
        self.node.count_read(ino, bytes.len() as u64);
        if for_pages {
            self.keep_bases(ino, |bases| bases.note_read(offset, length, &bytes)).await;
        }
        Ok(bytes)
    }

    pub(super) async fn write(self: &Rc<Self>, ino: Ino, write: Write) -> Result<u32> {
        let Write { handle, offset, bytes, flags, from_mapping } = write;
        let (length, end) = (bytes.len() as u32, offset + bytes.len() as u64);
        self.node.count_written(ino, length.into());
        self.files.written.borrow_mut().insert(ino);
        if from_mapping {
            return self.write_back(ino, offset, bytes).await.map(|()| length);
        }
        if handle & DIRECT == 0 {
            self.keep_bases(ino, |bases| bases.note_written(offset, &bytes)).await;
        }
        match (handle & DIRECT != 0, flags & libc::O_APPEND != 0) {
            (false, false) => self.node.write(ino, offset, bytes).await?,
            (false, true) => self.append_through_pages(ino, offset, bytes).await?,
            (true, false) => {
                self.collect_mapped(ino, offset..end).await?;
                self.node.write(ino, offset, bytes).await?;
                self.outdate(ino, offset..end).await?;
            }
            (true, true) => {
                self.collect_mapped(ino, pages::WHOLE).await?;
                let end = self.node.append(ino, bytes).await?;
                // From where the kernel believes the bytes to be: it is about to move its end.
                self.outdate(ino, offset.min(end - u64::from(length))..end).await?;
            }
        }
        self.inodes.grow(ino, end);
        // After a write through its pages, the kernel sends an `fsync` for this.
        if handle & DIRECT != 0 && flags & libc::O_DSYNC != 0 {
            self.node.sync(ino).await?;
        }
        Ok(length)
    }

    /// An append to a readable description that got its `O_APPEND` from `fcntl`.
    async fn append_through_pages(
        self: &Rc<Self>,
        ino: Ino,
        guess: u64,
        bytes: Bytes,
    ) -> Result<()> {
        let guessed_end = guess + bytes.len() as u64;
        if self.with_page_locked(ino, self.node.append(ino, bytes)).await? != guessed_end {
            drop(self.invalidate(ino));
        }
        Ok(())
    }

    pub(super) async fn allocate(
        &self,
        ino: Ino,
        mode: i32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        self.node.allocate(ino, mode, offset, length).await?;
        if mode & !libc::FALLOC_FL_KEEP_SIZE != 0 {
            // The kernel would zero parts of pages, whose bases would then be wrong.
            self.collect_mapped(ino, offset..offset + length).await?;
        }
        Ok(())
    }

    pub(super) async fn commit(&self, ino: Ino) -> Result<()> {
        self.node.commit(ino).await?;
        self.node.check_no_collision(ino)
    }

    /// What a lock guards may be in any file, so all of them are committed before it is released.
    /// An error sticks to its file and is reported there.
    pub(super) async fn commit_guarded(&self) {
        // An unlock must not overtake the commits that an earlier one has taken on.
        let _turn = self.files.committing.lock().await;
        join_all(self.files.written.take().into_iter().map(|ino| self.node.commit(ino))).await;
    }

    /// One of a description's descriptors is being closed.
    pub(super) async fn flush(&self, ino: Ino, handle: u64, owner: fuser::LockOwner) -> Result<()> {
        let committed = if can_write(handle) { self.commit(ino).await } else { Ok(()) };
        let unlocked = self.unlock_process(ino, owner).await;
        committed.and(unlocked)
    }

    /// A description has lost its last descriptor and mapping. No program waits for the answer.
    pub(super) async fn release(&self, ino: Ino, handle: u64) -> Result<()> {
        let _description = self.files.open.borrow_mut().remove(&handle).ok_or(Errno::EBADF)?;
        self.descriptions.note_release(&self.node, ino, handle);
        if !self.node.has_writes(ino) {
            self.files.written.borrow_mut().remove(&ino);
        }
        if handle & READABLE != 0 {
            self.remove_reader(ino, can_write(handle));
        }
        self.unlock_description(ino, handle).await
    }
}
