//! The directories of backing files, and the placeholders that clients make beside them.
//!
//! A file has a lock. Whoever changes its bytes holds that until the device is done, and readers of
//! checksummed bytes share it. So bytes and checksums change together, a kill tears at most one write
//! to a file, and calls take effect in the order of their arrival however slow the device is.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{KeyGuard, KeyedLock, Result};
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};
use rustc_hash::FxHashMap;

use super::client::ClientSlot;
use super::twin::{Twin, Twins};
use crate::blocks::place;
use crate::device::{BackingFile, Device, Operation};
use crate::metadata::Side;

pub type FileLock = KeyGuard<(Side, Ino)>;

pub struct BackingFiles {
    device: Rc<dyn Device>,
    path: PathBuf,
    /// By [`Side`].
    dirs: [File; 2],
    open: RefCell<OpenFiles>,
    open_max: usize,
    pub(super) twins: Twins,
    client: ClientSlot,
    locks: KeyedLock<(Side, Ino)>,
    /// The chunk that a file's lock holder is writing, and that no record shows yet.
    arriving: RefCell<FxHashMap<Ino, u64>>,
}

#[derive(Default)]
struct OpenFiles {
    files: FxHashMap<(Side, Ino), BackingFile>,
    order: VecDeque<(Side, Ino)>,
}

impl BackingFiles {
    pub(super) fn new(
        device: Rc<dyn Device>,
        open_max: usize,
        client: &ClientSlot,
    ) -> Result<BackingFiles> {
        let open_dir = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::open(path)
        };
        let path = device.dir().join("backing");
        let dirs = [open_dir(&path)?, open_dir(&device.dir().join("replica"))?];
        let twins = Twins::load(device.dir())?;
        let (client, (open, locks, arriving)) = (client.clone(), Default::default());
        Ok(BackingFiles { device, path, dirs, open, open_max, twins, client, locks, arriving })
    }

    /// The directory in which clients find them.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The backing file that programs use, which is created if need be.
    pub fn open(&self, ino: Ino) -> Result<BackingFile> {
        self.open_on(Side::Own, ino)
    }

    pub(super) fn open_on(&self, side: Side, ino: Ino) -> Result<BackingFile> {
        Ok(self.open_with(side, ino, OFlag::O_CREAT)?)
    }

    pub(super) fn find(&self, side: Side, ino: Ino) -> Result<Option<BackingFile>> {
        match self.open_with(side, ino, OFlag::empty()) {
            Err(nix::Error::ENOENT) => Ok(None),
            file => Ok(Some(file?)),
        }
    }

    fn open_with(&self, side: Side, ino: Ino, flags: OFlag) -> nix::Result<BackingFile> {
        let mut open = self.open.borrow_mut();
        if let Some(file) = open.files.get(&(side, ino)) {
            return Ok(file.clone());
        }
        let (name, flags) =
            (Placeholder::BackingFile.name(ino), flags | OFlag::O_RDWR | OFlag::O_CLOEXEC);
        let file = openat(&self.dirs[side as usize], &name[..], flags, Mode::S_IRWXU)?;
        let file = BackingFile::new(file.into());
        open.files.insert((side, ino), file.clone());
        open.order.push_back((side, ino));
        for _ in self.open_max..open.order.len() {
            let Some(oldest) = open.order.pop_front() else { break };
            // All who use a file at once need the same `BackingFile`, for its `begin_change`.
            match open.files.get(&oldest).is_some_and(BackingFile::is_in_use) {
                true => open.order.push_back(oldest),
                false => _ = open.files.remove(&oldest),
            }
        }
        Ok(file)
    }

    /// Lets a backing file reach `size`, and returns the length that it had.
    pub fn extend(&self, ino: Ino, size: u64) -> Result<u64> {
        Ok(self.open(ino)?.extend(size)?)
    }

    pub(super) fn remove(&self, side: Side, ino: Ino) {
        _ = unlinkat(
            &self.dirs[side as usize],
            &Placeholder::BackingFile.name(ino)[..],
            UnlinkatFlags::NoRemoveDir,
        );
        self.open.borrow_mut().files.remove(&(side, ino));
    }

    fn own_dir(&self) -> &File {
        &self.dirs[Side::Own as usize]
    }

    /// Gives a backing file that will never change its second name, as a [`Placeholder::WholeFile`].
    pub(super) fn link_whole(&self, ino: Ino) -> Result<()> {
        let (file, whole) = (Placeholder::BackingFile.name(ino), Placeholder::WholeFile.name(ino));
        Ok(linkat(self.own_dir(), &file[..], self.own_dir(), &whole[..], AtFlags::empty())?)
    }

    /// Removes a placeholder other than the backing file, if it exists.
    pub fn remove_placeholder(&self, placeholder: Placeholder, ino: Ino) {
        let flags = match placeholder {
            Placeholder::Directory => UnlinkatFlags::RemoveDir,
            _ => UnlinkatFlags::NoRemoveDir,
        };
        _ = unlinkat(self.own_dir(), &placeholder.name(ino)[..], flags);
    }

    /// Whether a client has locked `byte` of a placeholder. In doubt, one has.
    pub fn is_locked(&self, placeholder: Placeholder, ino: Ino, byte: i64) -> bool {
        if placeholder == Placeholder::BackingFile
            && let Some(open) = self.open.borrow().files.get(&(Side::Own, ino))
        {
            return mayfly_base::io::is_locked(open.as_file(), byte);
        }
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        match openat(self.own_dir(), &placeholder.name(ino)[..], flags, Mode::empty()) {
            Ok(file) => mayfly_base::io::is_locked(&file.into(), byte),
            Err(error) => error != nix::Error::ENOENT,
        }
    }

    /// Every placeholder in the directory.
    pub fn list(&self) -> io::Result<impl Iterator<Item = (Placeholder, Ino)>> {
        Ok(fs::read_dir(&self.path)?
            .filter_map(|entry| Placeholder::parse(entry.ok()?.file_name().as_bytes())))
    }

    pub fn twin(&self, ino: Ino) -> Option<Rc<Twin>> {
        self.twins.get(ino)
    }

    pub async fn lock(&self, side: Side, ino: Ino) -> FileLock {
        self.locks.lock((side, ino)).await
    }

    pub async fn share(&self, side: Side, ino: Ino) -> FileLock {
        self.locks.share((side, ino)).await
    }

    /// If so, the backing file's length may change at any moment.
    pub fn is_changing(&self, ino: Ino) -> bool {
        self.locks.is_locked((Side::Own, ino))
    }

    /// The chunk that [`BackingFiles::bring_in`] is at.
    pub(super) fn arriving(&self, ino: Ino) -> Option<u64> {
        self.arriving.borrow().get(&ino).copied()
    }

    /// Whether a mapping on this node may change the backing file at any moment. The daemon merges
    /// its own changes with those in one step, on its own thread. A mapping begins under the lock.
    pub fn is_mapped_for_writing(&self, ino: Ino) -> bool {
        self.client.get().is_mapper(ino) || self.twin(ino).is_some()
    }

    fn is_mapped(&self, side: Side, ino: Ino) -> bool {
        side == Side::Own && self.is_mapped_for_writing(ino)
    }

    /// What programs see in the backing file, padded with zeros.
    pub async fn read_shown(&self, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        match self.is_mapped_for_writing(ino) {
            true => Ok(self.open(ino)?.read_padded(&range)?.into()),
            false => Ok(self.device.read(self.open(ino)?, range).await?),
        }
    }

    /// The file's bytes, padded with zeros, and without what a twin shows to be unsent.
    pub(super) async fn read(&self, side: Side, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        match self.is_mapped(side, ino) {
            true => self.read_now(side, ino, range).map(Bytes::from),
            false => Ok(self.device.read(self.open_on(side, ino)?, range).await?),
        }
    }

    /// As [`BackingFiles::read`], on this thread.
    pub(super) fn read_now(&self, side: Side, ino: Ino, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.open_on(side, ino)?.read_padded(&range)?;
        if let Some(twin) = self.twin(ino).filter(|_| side == Side::Own) {
            for part in twin.ranges().within(range.clone()) {
                bytes[place(&part, range.start)].copy_from_slice(&twin.bytes.read_padded(&part)?);
            }
        }
        Ok(bytes)
    }

    /// Changes the locked file, around the changes that a twin shows. A hole lies within one chunk.
    pub(super) async fn change(&self, lock: &FileLock, operations: Vec<Operation>) -> Result<()> {
        let (side, ino) = lock.key();
        let file = self.open_on(side, ino)?;
        if !self.is_mapped(side, ino) && !operations.is_empty() {
            return Ok(self.device.change(file, operations).await?);
        }
        operations.iter().try_for_each(|operation| match self.twin(ino) {
            Some(twin) => twin.apply(&file, operation),
            None => Ok(file.apply(operation)?),
        })
    }

    /// As [`BackingFiles::change`], for a chunk that the caller notes afterwards, and that must not be
    /// taken for unused meanwhile.
    pub(super) async fn bring_in(
        &self,
        lock: &FileLock,
        chunk: u64,
        operations: Vec<Operation>,
    ) -> Result<()> {
        let (_, ino) = lock.key();
        self.arriving.borrow_mut().insert(ino, chunk);
        let changed = self.change(lock, operations).await;
        self.arriving.borrow_mut().remove(&ino);
        changed
    }

    /// As [`BackingFiles::remove`], for a large file, whose blocks the device frees.
    pub(super) async fn remove_large(&self, ino: Ino) {
        let file = self.find(Side::Own, ino);
        self.remove(Side::Own, ino);
        if let Ok(Some(file)) = file {
            _ = self.device.change(file, vec![Operation::Close]).await;
        }
    }
}
