//! The directories of backing files, and the placeholders that clients make beside them.
//!
//! A file has a lock. Whoever changes its bytes holds that until the device is done, and readers of
//! checksummed bytes share it. So bytes and checksums change together, a kill tears at most one write
//! to a file, and calls take effect in the order of their arrival however slow the device is.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use mayfly_base::{KeyGuard, KeyedLock, Result, task};
use mayfly_protocol::layout::{IN_USE_BYTE, Placeholder};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino};
use rustc_hash::{FxHashMap, FxHashSet};

use super::client::ClientSlot;
use super::drives::{Drives, FILE_DIRS, Length, Place};
use super::open_files::{FileKey, OpenFiles, Opened, Turn};
use super::twin::{Twin, Twins};
use crate::device::{BackingFile, Chore, Operation};

pub type FileLock = KeyGuard<(Place, Ino)>;

/// What leaves a backing file.
pub(super) enum Freed {
    File,
    /// They turn into holes.
    Chunks(Vec<u64>),
}

/// Descriptors on a placeholder, through which clients' locks on it show.
pub struct OpenPlaceholder(nix::Result<Vec<File>>);

impl OpenPlaceholder {
    /// If it could not be opened, it counts as locked.
    pub fn is_locked(&self, byte: i64) -> bool {
        let is_locked = |file| mayfly_base::io::is_locked(file, byte);
        self.0.as_ref().map_or(true, |files| files.iter().any(is_locked))
    }
}

pub struct BackingFiles {
    drives: Rc<Drives>,
    path: PathBuf,
    open: Rc<OpenFiles>,
    pub(super) twins: Twins,
    client: ClientSlot,
    locks: KeyedLock<(Place, Ino)>,
    /// The chunk that a file's lock holder is writing, and that no record shows yet.
    arriving: RefCell<FxHashMap<Ino, u64>>,
    /// The files that a failing device has left longer than their last truncation.
    pub(super) uncut: RefCell<FxHashSet<(Place, Ino)>>,
}

impl BackingFiles {
    pub(super) fn new(
        drives: &Rc<Drives>,
        open_max: usize,
        client: &ClientSlot,
    ) -> Result<BackingFiles> {
        let (path, twins) = (drives.home().path().join(FILE_DIRS[0]), Twins::load(drives)?);
        let (open, (locks, arriving, uncut)) =
            (OpenFiles::new(drives, open_max), Default::default());
        let (drives, client) = (drives.clone(), client.clone());
        Ok(BackingFiles { drives, path, open, twins, client, locks, arriving, uncut })
    }

    /// The directory in which clients find them.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For the start, when this thread may wait for the disk.
    pub fn find_now(&self, place: Place, ino: Ino) -> Result<Option<BackingFile>> {
        Ok(self.open.find_now((place, ino))?.map(|opened| opened.file))
    }

    async fn make(&self, key: FileKey, length: Length) -> Result<(Opened, Turn)> {
        let (opened, turn) = self.open.open(self.open.turn(key).await, Some(length)).await?;
        Ok((opened.ok_or(Errno::EIO)?, turn))
    }

    pub(super) async fn find(&self, key: FileKey) -> Result<(Option<Opened>, Turn)> {
        self.open.open(self.open.turn(key).await, None).await
    }

    /// That of the locked file, or 0 if it does not exist.
    pub async fn length(&self, lock: &FileLock) -> Result<u64> {
        Ok(self.find(lock.key()).await?.0.map_or(Ok(0), |opened| opened.file.length())?)
    }

    /// Gives a backing file its device. Once that is done, a client may open or create it in the home.
    pub async fn place(&self, ino: Ino, length: Length) -> Result<()> {
        match self.drives.all.len() {
            1 => drop(self.open.turn((Place::Backing, ino)).await),
            _ => drop(self.make((Place::Backing, ino), length).await?),
        }
        Ok(())
    }

    /// Makes the locked file, before a write to `chunk`.
    pub(super) async fn prepare_write(&self, lock: &FileLock, chunk: u64) -> Result<()> {
        let length = if chunk == 0 { Length::Short } else { Length::Long };
        self.make(lock.key(), length).await.map(drop)
    }

    /// The drive that has the file, or that would get it.
    pub(super) async fn drive_for(&self, place: Place, ino: Ino) -> usize {
        let found = match self.open.get((place, ino)) {
            Some(opened) => Some(opened.drive),
            None => self.open.locate(place, &place.name(ino)).await,
        };
        found.unwrap_or_else(|| self.drives.next(Length::Short))
    }

    /// Lets a backing file reach `size`, and returns the length that it had.
    pub async fn extend(&self, ino: Ino, size: u64) -> Result<u64> {
        let (Opened { file, drive }, turn) =
            self.make((Place::Backing, ino), Length::Short).await?;
        let length = file.length()?;
        if length >= size {
            return Ok(length);
        }
        self.call(drive, turn, move || Ok(file.extend(size)?)).await
    }

    /// Has the device do any work on a file, which is made if need be.
    pub(super) async fn work_on<T: Send + 'static>(
        &self,
        key: FileKey,
        work: impl FnOnce(&BackingFile) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (Opened { file, drive }, turn) = self.make(key, Length::Long).await?;
        self.call(drive, turn, move || work(&file)).await
    }

    /// No truncation overtakes the work, even if the caller is dropped and gives up its lock.
    async fn call<T: Send + 'static>(
        &self,
        drive: usize,
        turn: Turn,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let drives = self.drives.clone();
        task::finish(Box::pin(async move {
            let _turn = turn;
            drives.all[drive].call(Chore::File, work).await
        }))
        .await
    }

    /// It must be awaited to its end.
    pub(super) async fn remove(&self, place: Place, ino: Ino) {
        if let Ok(turn) = self.open.turn_alone((place, ino)).await {
            self.remove_in(turn).await;
        }
    }

    async fn remove_in(&self, turn: Turn) {
        self.open.remove(&turn).await;
        self.uncut.borrow_mut().remove(&turn.key());
    }

    /// Takes something from a backing file, after its present uses and before any later one. The
    /// bytes that this frees on a drive count as free at once.
    fn take_soon(
        self: &Rc<Self>,
        ino: Ino,
        (drive, bytes): (usize, u64),
        work: impl AsyncFnOnce(&Self, Turn) + 'static,
    ) {
        let this = self.clone();
        task::start(async move {
            let freeing = &this.drives.all[drive].freeing_bytes;
            freeing.add(bytes);
            if let Ok(turn) = this.open.turn_alone((Place::Backing, ino)).await {
                work(&this, turn).await;
            }
            freeing.subtract(bytes);
        });
    }

    /// As [`BackingFiles::take_soon`]. `choose` runs when the file's turn has come.
    pub(super) fn free_soon(
        self: &Rc<Self>,
        ino: Ino,
        freed: (usize, u64),
        choose: impl Future<Output = Freed> + 'static,
    ) {
        self.take_soon(ino, freed, async move |this, turn| match choose.await {
            Freed::File => {
                this.uncut.borrow_mut().remove(&turn.key());
                this.open.remove(&turn).await
            }
            Freed::Chunks(chunks) if chunks.is_empty() => {}
            Freed::Chunks(chunks) => {
                if let Err(error) = this.punch(turn, chunks).await {
                    tracing::warn!("cannot free cached blocks of inode {ino}: {error}");
                }
            }
        });
    }

    async fn punch(&self, turn: Turn, chunks: Vec<u64>) -> Result<()> {
        let (Some(Opened { file, drive }), _turn) = self.open.open(turn, None).await? else {
            return Ok(());
        };
        let mut holes = chunks.into_iter().map(|it| it * CHUNK_BYTES..(it + 1) * CHUNK_BYTES);
        let punch = move || holes.try_for_each(|hole| file.punch(hole));
        Ok(self.drives.all[drive].call(Chore::File, punch).await?)
    }

    /// Whether a mapping would show, past the end of the file, bytes that have been truncated.
    pub fn is_uncut(&self, ino: Ino) -> bool {
        self.uncut.borrow().contains(&(Place::Backing, ino))
    }

    /// Gives a backing file that will never change its second name, as a [`Placeholder::WholeFile`].
    pub(super) async fn link_whole(&self, ino: Ino) -> Result<()> {
        let (Some(opened), turn) = self.find((Place::Backing, ino)).await? else { return Ok(()) };
        // Without its record, nothing would remove it.
        self.drives.home().metadata.journal().catch_up().await?;
        self.open.add_name(&turn, opened.drive, &Placeholder::WholeFile.name(ino)).await
    }

    /// Has a placeholder other than the backing file removed, if it exists.
    pub fn remove_placeholder(self: &Rc<Self>, placeholder: Placeholder, ino: Ino) {
        let name = placeholder.name(ino).to_vec();
        self.take_soon(ino, (0, 0), async move |this, _turn| match placeholder {
            Placeholder::Directory => this.open.remove_directory(name).await,
            _ => this.open.remove_name(Place::Backing, name, None).await,
        });
    }

    /// Whether a client has locked `byte` of a placeholder, if that can be told with no wait.
    pub fn is_locked_now(&self, placeholder: Placeholder, ino: Ino, byte: i64) -> Option<bool> {
        if placeholder == Placeholder::BackingFile
            && let Some(opened) = self.open.get((Place::Backing, ino))
        {
            return Some(mayfly_base::io::is_locked(opened.file.as_file(), byte));
        }
        let opened = self.open.try_open_placeholder(&placeholder.name(ino))?;
        Some(OpenPlaceholder(opened).is_locked(byte))
    }

    /// Whether a client had locked it at some moment during this call.
    pub async fn is_locked(&self, placeholder: Placeholder, ino: Ino, byte: i64) -> bool {
        match self.is_locked_now(placeholder, ino, byte) {
            Some(is_locked) => is_locked,
            None => Box::pin(self.open_placeholder(placeholder, ino)).await.is_locked(byte),
        }
    }

    pub async fn open_placeholder(&self, placeholder: Placeholder, ino: Ino) -> OpenPlaceholder {
        OpenPlaceholder(self.open.open_placeholder(placeholder.name(ino).to_vec()).await)
    }

    /// For the start: whether a program has a backing file open.
    pub fn is_open_at_start(&self, ino: Ino) -> bool {
        let opened = self.open.links.open_placeholder(&Place::Backing.name(ino));
        OpenPlaceholder(opened).is_locked(IN_USE_BYTE)
    }

    /// Before the home moves: lets programs find the backing files that they are using in the next.
    pub fn link_from(&self, next_home: &Path, in_use: Vec<Ino>) -> Result<()> {
        let mut names = in_use.into_iter().map(|ino| Place::Backing.name(ino));
        names.try_for_each(|name| self.open.links.link_from(next_home, &name))
    }

    /// Every placeholder. It is for the start.
    pub fn list(&self) -> io::Result<impl Iterator<Item = (Placeholder, Ino)>> {
        Ok(self.open.links.list(Place::Backing)?.filter_map(|name| Placeholder::parse(&name)))
    }

    /// The inodes that have a file in a place.
    pub(super) async fn list_files(&self, place: Place) -> Result<Vec<Ino>> {
        let suffix = place.suffix();
        let parse = move |name: Vec<u8>| {
            let (placeholder, ino) = Placeholder::parse(name.strip_suffix(suffix.as_bytes())?)?;
            (placeholder == Placeholder::BackingFile).then_some(ino)
        };
        self.open.list(place, parse).await
    }

    /// A twin lies on its backing file's drive, so that neither outlasts the other.
    pub(super) async fn make_twin(&self, lock: &FileLock) -> Result<Arc<Twin>> {
        let (_, ino) = lock.key();
        if let Some(twin) = self.twin(ino) {
            return Ok(twin);
        }
        let (Opened { drive, .. }, turn) = self.make(lock.key(), Length::Long).await?;
        let path = self.drives.all[drive].path().to_owned();
        let twin = self.call(drive, turn, move || Twin::open(&path, ino)).await?;
        Ok(self.twins.insert(ino, twin))
    }

    pub fn twin(&self, ino: Ino) -> Option<Arc<Twin>> {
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

    /// Whether a mapping on this node may change the backing file at any moment. One begins under
    /// the lock.
    pub fn is_mapped_for_writing(&self, ino: Ino) -> bool {
        self.client.get().is_mapper(ino) || self.twin(ino).is_some()
    }

    pub(super) fn twin_of(&self, (place, ino): FileKey) -> Option<Arc<Twin>> {
        self.twin(ino).filter(|_| place == Place::Backing)
    }

    /// What programs see in the backing file, padded with zeros.
    pub async fn read_shown(&self, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        self.read_plain((Place::Backing, ino), range).await
    }

    async fn read_plain(&self, key: FileKey, range: Range<u64>) -> Result<Bytes> {
        match self.find(key).await? {
            (Some(Opened { file, drive }), _turn) => self.drives.all[drive].read(file, range).await,
            (None, _) => Ok(vec![0; (range.end - range.start) as usize].into()),
        }
    }

    /// The locked file's bytes, padded with zeros, and without what a twin shows to be unsent.
    pub(super) async fn read(&self, place: Place, ino: Ino, range: Range<u64>) -> Result<Bytes> {
        match self.twin_of((place, ino)) {
            Some(twin) => {
                self.work_on((place, ino), move |file| twin.read(file, range).map(Bytes::from))
                    .await
            }
            None => self.read_plain((place, ino), range).await,
        }
    }

    /// Changes the locked file, around the changes that a twin shows. A hole lies within one chunk.
    pub(super) async fn change(&self, lock: &FileLock, operations: Vec<Operation>) -> Result<()> {
        if let [Operation::Truncate(_)] = operations[..] {
            drop(self.open.turn_alone(lock.key()).await?);
        }
        let (Opened { file, drive }, turn) = self.make(lock.key(), Length::Short).await?;
        match self.twin_of(lock.key()) {
            _ if operations.is_empty() => Ok(()),
            Some(twin) => {
                let merge = move || operations.iter().try_for_each(|it| twin.apply(&file, it));
                self.call(drive, turn, merge).await
            }
            None => self.drives.all[drive].change(file, operations).await,
        }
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
        let Ok(turn) = self.open.turn_alone((place, ino)).await else { return };
        let found = self.open.open_on_drive(turn.key(), None).await;
        self.remove_in(turn).await;
        if let Ok(Some(Opened { file, drive })) = found {
            _ = self.drives.all[drive].change(file, vec![Operation::Close]).await;
        }
    }
}
