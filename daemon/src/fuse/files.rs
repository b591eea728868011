//! Open files: opening, writing and closing.
//!
//! A description is *direct*, and goes round the kernel's pages, if it appends or only writes. The
//! kernel would split an append at page boundaries, and cache it where it guesses that the file ends;
//! and `fdopen` and `make` turn a description that only writes into one that appends. It is also
//! direct if a program on the shim has mapped the file for writing, whose stores no page would show.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use fuser::FopenFlags;
use mayfly_base::{Result, ensure};
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use mayfly_server::api::Name;
use mayfly_vfs::{OpenFile, Vfs};

use super::events::Events;
use super::handles::{DIRECT, Handles, READABLE, WRITABLE, can_write};
use super::inodes::Inodes;
use super::kills::Kills;
use super::locks::Locks;
use super::mapped::Mapped;
use super::pages::{Pages, WHOLE};
use super::replies::{Data, Opened};
use super::sender::Sender;
use crate::activity::Recorder;

/// The flag of the kernel's own open of a program that it is about to run.
const FMODE_EXEC: i32 = 0x20;

pub(super) struct Files {
    pub(super) vfs: Rc<Vfs>,
    pub(super) recorder: Rc<Recorder>,
    pub(super) inodes: Rc<Inodes>,
    pub(super) handles: Rc<Handles>,
    pub(super) pages: Rc<Pages>,
    pub(super) mapped: Rc<Mapped>,
    pub(super) events: Rc<Events>,
    pub(super) locks: Rc<Locks>,
    pub(super) kills: Rc<Kills>,
}

pub(super) struct Write {
    pub(super) handle: u64,
    pub(super) offset: u64,
    pub(super) bytes: Bytes,
    /// The description's flags as they are now.
    pub(super) flags: i32,
    pub(super) from_mapping: bool,
}

impl Files {
    pub(super) async fn open(&self, sender: Sender, ino: Ino, flags: i32) -> Result<Opened> {
        if self.events.is_repeating(sender) {
            // No description has this handle, which can neither read nor write.
            return Ok(Opened { handle: 0, flags: FopenFlags::FOPEN_KEEP_CACHE });
        }
        let caller = sender.caller();
        let file = if flags & FMODE_EXEC == 0 {
            self.vfs.files.open(&caller, ino, flags).await?
        } else {
            self.vfs.attributes.access(&caller, ino, libc::X_OK as u32).await?;
            self.vfs.files.open(&caller, ino, libc::O_PATH).await?
        };
        self.hand_out(sender, file, flags).await
    }

    /// The kernel found the name missing, but another node may have made it since. Where the kernel
    /// has to follow that inode or check its permissions, `ESTALE` sends it to look again.
    pub(super) async fn create(
        &self,
        sender: Sender,
        at: Name,
        flags: i32,
        mode: u32,
    ) -> Result<(Attr, Opened)> {
        let (caller, exclusive) = (sender.caller(), flags & libc::O_EXCL != 0);
        let asked = flags | libc::O_CREAT | if sender.is_checked { libc::O_EXCL } else { 0 };
        let file = match self.vfs.files.create(&caller, at.directory, &at.bytes, asked, mode).await
        {
            Err(error) if error.errno == Errno::EEXIST && !exclusive => Err(Errno::ESTALE.into()),
            file => file,
        }?;
        ensure(file.attr.kind() == Kind::File, Errno::ESTALE)?;
        self.introduce_open(sender, file, flags).await
    }

    pub(super) async fn create_unnamed(
        &self,
        sender: Sender,
        directory: Ino,
        flags: i32,
        mode: u32,
    ) -> Result<(Attr, Opened)> {
        let file = self.vfs.files.create_unnamed(&sender.caller(), directory, mode).await?;
        self.introduce_open(sender, file, flags).await
    }

    async fn introduce_open(
        &self,
        sender: Sender,
        file: OpenFile,
        flags: i32,
    ) -> Result<(Attr, Opened)> {
        let attr = self.pages.introduce(file.attr).await;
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
        let bits = if self.vfs.mappings.is_writable(file.attr.ino) { bits | DIRECT } else { bits };
        let handle = self.handles.next(bits);
        if handle & READABLE != 0 {
            self.pages.add_reader(&file.attr, can_write(handle)).await?;
        }
        self.recorder.count_open(&file.attr, flags);
        if can_write(handle) && (file.created || flags & libc::O_TRUNC != 0) {
            self.kills.note_write(handle, sender.pid);
        }
        self.handles.insert(handle, file);
        let mut flags = FopenFlags::FOPEN_KEEP_CACHE;
        flags.set(FopenFlags::FOPEN_DIRECT_IO, handle & DIRECT != 0);
        Ok(Opened { handle, flags })
    }

    /// `for_pages`: the kernel keeps the bytes.
    pub(super) async fn read(
        &self,
        ino: Ino,
        handle: u64,
        bytes: Range<u64>,
        for_pages: bool,
    ) -> Result<Data> {
        let reading = self.handles.reading(handle).unwrap_or_default().read_owned().await;
        let (offset, length) = (bytes.start, bytes.end - bytes.start);
        let bytes = self.vfs.reader.read(ino, offset, length).await?;
        self.recorder.count_read(ino, bytes.len() as u64);
        if for_pages {
            self.mapped.keep_bases(ino, |bases| bases.note_read(offset, length, &bytes)).await;
        }
        Ok(Data { bytes, _reading: Some(reading) })
    }

    pub(super) async fn write(&self, ino: Ino, write: Write) -> Result<u32> {
        let Write { handle, offset, bytes, flags, from_mapping } = write;
        let (length, end) = (bytes.len() as u32, offset + bytes.len() as u64);
        self.recorder.count_written(ino, length.into());
        self.locks.guarded.borrow_mut().insert(ino);
        if from_mapping {
            return self.mapped.write_back(ino, offset, bytes).await.map(|()| length);
        }
        if handle & DIRECT == 0 {
            self.mapped.keep_bases(ino, |bases| bases.note_written(offset, &bytes)).await;
        }
        match (handle & DIRECT != 0, flags & libc::O_APPEND != 0) {
            (false, false) => self.vfs.writer.write(ino, offset, bytes).await?,
            (false, true) => self.append_through_pages(ino, offset, bytes).await?,
            (true, false) => {
                self.pages.collect_mapped(ino, offset..end).await?;
                self.vfs.writer.write(ino, offset, bytes).await?;
                self.pages.outdate(ino, offset..end).await?;
            }
            (true, true) => {
                self.pages.collect_mapped(ino, WHOLE).await?;
                let end = self.vfs.writer.append(ino, bytes).await?;
                // From where the kernel believes the bytes to be: it is about to move its end.
                self.pages.outdate(ino, offset.min(end - u64::from(length))..end).await?;
            }
        }
        self.inodes.grow(ino, end);
        // After a write through its pages, the kernel sends an `fsync` for this.
        if handle & DIRECT != 0 && flags & libc::O_DSYNC != 0 {
            self.vfs.writer.sync(ino).await?;
        }
        Ok(length)
    }

    /// An append to a readable description that got its `O_APPEND` from `fcntl`.
    async fn append_through_pages(&self, ino: Ino, guess: u64, bytes: Bytes) -> Result<()> {
        let guessed_end = guess + bytes.len() as u64;
        if self.pages.with_page_locked(ino, self.vfs.writer.append(ino, bytes)).await?
            != guessed_end
        {
            drop(self.pages.invalidate(ino));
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
        self.vfs.files.allocate(ino, mode, offset, length).await?;
        if mode & !libc::FALLOC_FL_KEEP_SIZE != 0 {
            // The kernel would zero parts of pages, whose bases would then be wrong.
            self.pages.collect_mapped(ino, offset..offset + length).await?;
        }
        Ok(())
    }

    async fn commit(&self, ino: Ino) -> Result<()> {
        self.vfs.writer.commit(ino).await?;
        self.vfs.writer.check_no_collision(ino)
    }

    /// One of a description's descriptors is being closed.
    pub(super) async fn flush(&self, ino: Ino, handle: u64, owner: fuser::LockOwner) -> Result<()> {
        let committed = if can_write(handle) { self.commit(ino).await } else { Ok(()) };
        let unlocked = self.locks.unlock_process(ino, owner).await;
        committed.and(unlocked)
    }

    /// A description has lost its last descriptor and mapping. No program waits for the answer.
    pub(super) async fn release(&self, ino: Ino, handle: u64) -> Result<()> {
        let _description = self.handles.remove(handle).ok_or(Errno::EBADF)?;
        self.kills.note_release(ino, handle);
        if !self.vfs.writer.is_dirty(ino) {
            self.locks.guarded.borrow_mut().remove(&ino);
        }
        if handle & READABLE != 0 {
            self.pages.remove_reader(ino, can_write(handle));
        }
        self.locks.unlock_description(ino, handle).await
    }
}
