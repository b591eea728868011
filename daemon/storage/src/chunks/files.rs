//! The directories of backing files, and the placeholders that clients make beside them.
//!
//! A file has a lock. Whoever changes its bytes holds that until the device is done, and readers of
//! checksummed bytes share it. So bytes and checksums change together, a kill tears at most one write
//! to a file, and calls take effect in the order of their arrival however slow the device is.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{KeyGuard, KeyedLock, Result};
use mayfly_cluster::CopyId;
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::linkat;
use rustc_hash::{FxHashMap, FxHashSet};

use super::client::ClientSlot;
use super::drives::{Drive, Drives, FILE_DIRS, Length, Place};
use super::links::Links;
use super::twin::{Twin, Twins};
use crate::blocks;
use crate::device::{BackingFile, Operation};

pub type FileLock = KeyGuard<(Place, Ino)>;

pub struct BackingFiles {
    drives: Rc<Drives>,
    path: PathBuf,
    links: Links,
    open: RefCell<OpenFiles>,
    open_max: usize,
    pub(super) twins: Twins,
    client: ClientSlot,
    locks: KeyedLock<(Place, Ino)>,
    /// The chunk that a file's lock holder is writing, and that no record shows yet.
    arriving: RefCell<FxHashMap<Ino, u64>>,
    /// The files that a failing device has left longer than their last truncation.
    pub(super) uncut: RefCell<FxHashSet<(Place, Ino)>>,
}

#[derive(Default)]
struct OpenFiles {
    /// Each with its drive.
    files: FxHashMap<(Place, Ino), (BackingFile, usize)>,
    order: VecDeque<(Place, Ino)>,
}

impl BackingFiles {
    pub(super) fn new(
        drives: &Rc<Drives>,
        open_max: usize,
        client: &ClientSlot,
    ) -> Result<BackingFiles> {
        let (path, links) = (drives.home().path().join(FILE_DIRS[0]), Links::open(drives)?);
        let twins = Twins::load(drives)?;
        let (drives, client, (open, locks, arriving, uncut)) =
            (drives.clone(), client.clone(), Default::default());
        Ok(BackingFiles {
            drives,
            path,
            links,
            open,
            open_max,
            twins,
            client,
            locks,
            arriving,
            uncut,
        })
    }

    /// The directory in which clients find them.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The backing file that programs use, which is created if need be.
    pub fn open(&self, ino: Ino) -> Result<BackingFile> {
        self.open_on(Place::Backing, ino)
    }

    pub(super) fn open_on(&self, place: Place, ino: Ino) -> Result<BackingFile> {
        Ok(self.open_or_create(place, ino, Length::Short)?.0)
    }

    /// Gives a file its device, before a client creates it in the home.
    pub fn place(&self, ino: Ino, length: Length) -> Result<()> {
        self.place_on(Place::Backing, ino, length)
    }

    /// As [`BackingFiles::place`], before a write to `chunk`.
    pub(super) fn place_chunk(&self, lock: &FileLock, chunk: u64) -> Result<()> {
        let (place, ino) = lock.key();
        self.place_on(place, ino, if chunk == 0 { Length::Short } else { Length::Long })
    }

    fn place_on(&self, place: Place, ino: Ino, length: Length) -> Result<()> {
        if self.drives.all.len() > 1 {
            self.open_or_create(place, ino, length)?;
        }
        Ok(())
    }

    /// The drive that has the file, or that would get it.
    pub(super) fn drive_for(&self, place: Place, ino: Ino) -> usize {
        let open = || Some(self.open.borrow().files.get(&(place, ino))?.1);
        match self.drives.all.len() {
            1 => 0,
            _ => open()
                .or_else(|| self.links.locate(place, &place.name(ino)))
                .unwrap_or_else(|| self.drives.next(Length::Short)),
        }
    }

    pub(super) fn find(&self, place: Place, ino: Ino) -> Result<Option<BackingFile>> {
        if let Some((file, _)) = self.open.borrow().files.get(&(place, ino)) {
            return Ok(Some(file.clone()));
        }
        let Some(index) = self.links.locate(place, &place.name(ino)) else {
            return Ok(None);
        };
        match self.open_at(index, place, ino, OFlag::empty()) {
            Err(nix::Error::ENOENT) => Ok(None),
            file => file.map(Some).map_err(|error| self.drives.all[index].blame(error.into())),
        }
    }

    fn open_or_create(
        &self,
        place: Place,
        ino: Ino,
        length: Length,
    ) -> Result<(BackingFile, &Drive)> {
        let (name, drives) = (place.name(ino), &self.drives);
        if let Some((file, index)) = self.open.borrow().files.get(&(place, ino)) {
            return Ok((file.clone(), &drives.all[*index]));
        }
        let create = |index: usize| match self.open_at(index, place, ino, OFlag::O_CREAT) {
            Ok(file) => Ok((file, &drives.all[index])),
            Err(error) => Err(drives.all[index].blame(error.into())),
        };
        if let Some(index) = self.links.locate(place, &name) {
            return create(index);
        }
        let index = drives.next(length);
        drives.note_chosen(length, index);
        // The link comes first and goes last, so that no file is ever without one.
        if index != drives.home && self.links.link(index, place, &name).is_ok() {
            match create(index) {
                Ok(created) => return Ok(created),
                Err(_) => self.links.unlink(place, &name),
            }
        }
        create(drives.home)
    }

    fn open_at(
        &self,
        index: usize,
        place: Place,
        ino: Ino,
        flags: OFlag,
    ) -> nix::Result<BackingFile> {
        let (dir, name) = (self.drives.all[index].dir(place)?, place.name(ino));
        let open = |flags| openat(dir, &name[..], flags | OFlag::O_CLOEXEC, Mode::S_IRWXU);
        let file = BackingFile::new(match open(flags | OFlag::O_RDWR) {
            // Linux makes a file system read-only when its disk fails, and much can still be read.
            Err(nix::Error::EROFS) => open(OFlag::O_RDONLY).or(Err(nix::Error::EROFS))?.into(),
            file => file?.into(),
        });
        let mut open = self.open.borrow_mut();
        open.files.insert((place, ino), (file.clone(), index));
        open.order.push_back((place, ino));
        for _ in self.open_max..open.order.len() {
            let Some(oldest) = open.order.pop_front() else { break };
            // All who use a file at once need the same `BackingFile`, for its `begin_change`.
            match open.files.get(&oldest).is_some_and(|(file, _)| file.is_in_use()) {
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

    pub(super) fn remove(&self, place: Place, ino: Ino) {
        self.links.unlink(place, &place.name(ino));
        self.open.borrow_mut().files.remove(&(place, ino));
        self.uncut.borrow_mut().remove(&(place, ino));
    }

    /// Whether a mapping would show, past the end of the file, bytes that have been truncated.
    pub fn is_uncut(&self, ino: Ino) -> bool {
        self.uncut.borrow().contains(&(Place::Backing, ino))
    }

    /// Gives a backing file that will never change its second name, as a [`Placeholder::WholeFile`].
    pub(super) fn link_whole(&self, ino: Ino) -> Result<()> {
        let (file, whole) = (Placeholder::BackingFile.name(ino), Placeholder::WholeFile.name(ino));
        let index = self.drive_for(Place::Backing, ino);
        self.links.link(index, Place::Backing, &whole)?;
        let dir = self.drives.all[index].dir(Place::Backing)?;
        Ok(linkat(dir, &file[..], dir, &whole[..], AtFlags::empty())?)
    }

    /// Removes a placeholder other than the backing file, if it exists.
    pub fn remove_placeholder(&self, placeholder: Placeholder, ino: Ino) {
        let name = placeholder.name(ino);
        match placeholder {
            Placeholder::Directory => self.links.remove_directory(&name),
            _ => self.links.unlink(Place::Backing, &name),
        }
    }

    /// Whether a client has locked `byte` of a placeholder. In doubt, one has.
    pub fn is_locked(&self, placeholder: Placeholder, ino: Ino, byte: i64) -> bool {
        if placeholder == Placeholder::BackingFile
            && let Some((open, _)) = self.open.borrow().files.get(&(Place::Backing, ino))
        {
            return mayfly_base::io::is_locked(open.as_file(), byte);
        }
        self.links.is_locked(&placeholder.name(ino), byte)
    }

    /// Before the home moves: lets programs find the backing files that they are using in the next.
    pub fn link_from(&self, next_home: &Path, in_use: Vec<Ino>) -> Result<()> {
        let mut names = in_use.into_iter().map(|ino| Place::Backing.name(ino));
        names.try_for_each(|name| self.links.link_from(next_home, &name))
    }

    /// Every placeholder.
    pub fn list(&self) -> io::Result<impl Iterator<Item = (Placeholder, Ino)>> {
        Ok(self.links.list(Place::Backing)?.filter_map(|name| Placeholder::parse(&name)))
    }

    /// The inodes that have a file of this copy.
    pub(super) fn list_copy(&self, id: CopyId) -> io::Result<impl Iterator<Item = Ino>> {
        let suffix = Place::Copy(id).suffix();
        let parse = move |name: Vec<u8>| Placeholder::parse(name.strip_suffix(suffix.as_bytes())?);
        Ok(self.links.list(Place::Copy(id))?.filter_map(parse).map(|(_, ino)| ino))
    }

    /// A twin lies on its backing file's drive, so that neither outlasts the other.
    pub(super) fn make_twin(&self, ino: Ino) -> Result<Rc<Twin>> {
        let (_, drive) = self.open_or_create(Place::Backing, ino, Length::Long)?;
        self.twins.get_or_create(drive, ino)
    }

    pub fn twin(&self, ino: Ino) -> Option<Rc<Twin>> {
        self.twins.get(ino)
    }

    pub async fn lock(&self, place: Place, ino: Ino) -> FileLock {
        self.locks.lock((place, ino)).await
    }

    pub async fn share(&self, place: Place, ino: Ino) -> FileLock {
        self.locks.share((place, ino)).await
    }

    /// If so, the backing file's length may change at any moment.
    pub fn is_changing(&self, ino: Ino) -> bool {
        self.locks.is_locked((Place::Backing, ino))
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

    fn is_mapped(&self, place: Place, ino: Ino) -> bool {
        place == Place::Backing && self.is_mapped_for_writing(ino)
    }

    /// What programs see in the backing file, padded with zeros.
    pub async fn read_shown(&self, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        match self.is_mapped_for_writing(ino) {
            true => Ok(self.open(ino)?.read_padded(&range)?.into()),
            false => self.read(Place::Backing, ino, range).await,
        }
    }

    /// The file's bytes, padded with zeros, and without what a twin shows to be unsent.
    pub(super) async fn read(&self, place: Place, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        match self.is_mapped(place, ino) {
            true => self.read_now(place, ino, range).map(Bytes::from),
            false => {
                let (file, drive) = self.open_or_create(place, ino, Length::Short)?;
                drive.read(file, range).await
            }
        }
    }

    /// As [`BackingFiles::read`], on this thread.
    pub(super) fn read_now(&self, place: Place, ino: Ino, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.open_on(place, ino)?.read_padded(&range)?;
        if let Some(twin) = self.twin(ino).filter(|_| place == Place::Backing) {
            for part in twin.ranges().within(range.clone()) {
                bytes[blocks::place(&part, range.start)]
                    .copy_from_slice(&twin.bytes.read_padded(&part)?);
            }
        }
        Ok(bytes)
    }

    /// Changes the locked file, around the changes that a twin shows. A hole lies within one chunk.
    pub(super) async fn change(&self, lock: &FileLock, operations: Vec<Operation>) -> Result<()> {
        let (place, ino) = lock.key();
        let (file, drive) = self.open_or_create(place, ino, Length::Short)?;
        if !self.is_mapped(place, ino) && !operations.is_empty() {
            return drive.change(file, operations).await;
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
    pub(super) async fn remove_large(&self, place: Place, ino: Ino) {
        let (file, index) = (self.find(place, ino), self.drive_for(place, ino));
        self.remove(place, ino);
        if let Ok(Some(file)) = file {
            _ = self.drives.all[index].change(file, vec![Operation::Close]).await;
        }
    }
}
