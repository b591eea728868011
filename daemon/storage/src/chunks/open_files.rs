//! Opening, making and removing files on their devices' threads, and the descriptors that are kept.
//!
//! Whoever uses a file has a *turn*, which several can share. Taking bytes or a name away needs the
//! turn alone. So that can be decided at once and left to the device, and all later uses come after it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use mayfly_base::{KeyGuard, KeyedLock, Result, task};
use mayfly_protocol::Ino;
use nix::fcntl::OFlag;
use rustc_hash::FxHashMap;

use super::drives::{Drives, Length, Place};
use super::links::Links;
use crate::device::{BackingFile, Chore};

pub(super) type FileKey = (Place, Ino);
pub(super) type Turn = KeyGuard<FileKey>;

#[derive(Clone)]
pub(super) struct Opened {
    pub(super) file: BackingFile,
    pub(super) drive: usize,
}

pub(super) struct OpenFiles {
    drives: Rc<Drives>,
    pub(super) links: Arc<Links>,
    kept: RefCell<FxHashMap<FileKey, Opened>>,
    order: RefCell<VecDeque<FileKey>>,
    kept_max: usize,
    turns: KeyedLock<FileKey>,
    opening: KeyedLock<FileKey>,
}

impl OpenFiles {
    pub(super) fn new(drives: &Rc<Drives>, kept_max: usize) -> Rc<OpenFiles> {
        let (links, (kept, order, turns, opening)) = (Links::of(drives).into(), Default::default());
        Rc::new(OpenFiles { drives: drives.clone(), links, kept, order, kept_max, turns, opening })
    }

    pub(super) fn get(&self, key: FileKey) -> Option<Opened> {
        self.kept.borrow().get(&key).cloned()
    }

    pub(super) async fn turn(&self, key: FileKey) -> Turn {
        self.turns.share(key).await
    }

    /// Also waits for the journal, which must not count on what is taken away.
    pub(super) async fn turn_alone(&self, key: FileKey) -> Result<Turn> {
        let turn = self.turns.lock(key).await;
        self.drives.home().metadata.journal().catch_up().await.map(|()| turn)
    }

    /// Opens a file, and with a `length` makes it if need be.
    pub(super) async fn open(
        self: &Rc<Self>,
        turn: Turn,
        length: Option<Length>,
    ) -> Result<(Option<Opened>, Turn)> {
        let key = turn.key();
        if let Some(opened) = self.get(key).or_else(|| self.open_if_cached(key)) {
            return Ok((Some(opened), turn));
        }
        let this = self.clone();
        task::finish(Box::pin(async move {
            let _opening = this.opening.lock(key).await;
            Ok((this.open_on_drive(key, length).await?, turn))
        }))
        .await
    }

    /// Opens a file on this thread, and out of turn.
    pub(super) fn find_now(&self, key @ (place, ino): FileKey) -> Result<Option<Opened>> {
        let Some(drive) = self.links.locate(place, &place.name(ino)) else { return Ok(None) };
        self.take_in(key, drive, self.links.open(drive, place, &place.name(ino), false))
    }

    fn take_in(
        &self,
        key: FileKey,
        drive: usize,
        file: nix::Result<BackingFile>,
    ) -> Result<Option<Opened>> {
        match file {
            Ok(file) => Ok(Some(self.keep(key, Opened { file, drive }))),
            Err(nix::Error::ENOENT) => Ok(None),
            Err(error) => Err(self.drives.all[drive].blame(error.into())),
        }
    }

    fn open_if_cached(&self, key @ (place, ino): FileKey) -> Option<Opened> {
        let (file, drive) = self.find_cached(place, &place.name(ino), OFlag::O_RDWR)?;
        Some(self.keep(key, Opened { file: BackingFile::new(file), drive }))
    }

    fn try_open(
        &self,
        drive: usize,
        (place, name): (Place, &[u8]),
        mode: OFlag,
    ) -> Option<nix::Result<File>> {
        self.drives.all[drive].device.open_if_cached(self.links.dir(drive, place).ok()?, name, mode)
    }

    fn find_cached(&self, place: Place, name: &[u8], mode: OFlag) -> Option<(File, usize)> {
        let open = |drive| Some((self.try_open(drive, (place, name), mode)?.ok()?, drive));
        (0..self.drives.all.len()).find_map(open)
    }

    /// As [`Links::open_placeholder`], if that surely needs no wait.
    pub(super) fn try_open_placeholder(&self, name: &[u8]) -> Option<nix::Result<Vec<File>>> {
        let (place, mode) = (Place::Backing, OFlag::O_RDONLY);
        if !self.drives.has_disk() {
            return Some(self.links.open_placeholder(name));
        } else if self.drives.home != 0 {
            return None;
        }
        match self.try_open(0, (place, name), mode)? {
            Ok(file) => Some(Ok(vec![file])),
            Err(nix::Error::ENOENT) => Some(Ok(Vec::new())),
            Err(_) => self.find_cached(place, name, mode).map(|(file, _)| Ok(vec![file])),
        }
    }

    pub(super) async fn open_placeholder(&self, name: Vec<u8>) -> nix::Result<Vec<File>> {
        let (links, mut drives) = (self.links.clone(), self.drives.all.iter());
        // A link in a home that is memory may lead to a disk.
        let home = Some(self.drives.home()).filter(|home| !home.device.is_memory());
        let drive = home.or_else(|| drives.find(|it| !it.device.is_memory()));
        let open = move || links.open_placeholder(&name);
        drive.unwrap_or(self.drives.home()).device.call(Chore::File, open).await
    }

    /// The inodes that `parse` finds among the names of a place.
    pub(super) async fn list(
        &self,
        place: Place,
        parse: impl Fn(Vec<u8>) -> Option<Ino> + Send + 'static,
    ) -> Result<Vec<Ino>> {
        let list = move |links: &Links| Ok(links.list(place)?.filter_map(parse).collect());
        self.on(self.drives.home, list).await
    }

    async fn on<T: Send + 'static>(
        &self,
        drive: usize,
        work: impl FnOnce(&Links) -> T + Send + 'static,
    ) -> T {
        let links = self.links.clone();
        self.drives.all[drive].call(Chore::File, move || work(&links)).await
    }

    pub(super) async fn locate(&self, place: Place, name: &[u8]) -> Option<usize> {
        if self.drives.all.len() == 1 {
            return Some(0);
        }
        let name = name.to_vec();
        self.on(self.drives.home, move |links| links.locate(place, &name)).await
    }

    /// The caller has the turn alone, or keeps others from opening the file.
    pub(super) async fn open_on_drive(
        &self,
        key @ (place, ino): FileKey,
        length: Option<Length>,
    ) -> Result<Option<Opened>> {
        if let Some(opened) = self.get(key) {
            return Ok(Some(opened));
        }
        let (drives, creates) = (&self.drives, length.is_some());
        let open = async |drive: usize| {
            let open = move |links: &Links| links.open(drive, place, &place.name(ino), creates);
            self.take_in(key, drive, self.on(drive, open).await)
        };
        let length = match (self.locate(place, &place.name(ino)).await, length) {
            (Some(drive), _) => return open(drive).await,
            (None, None) => return Ok(None),
            (None, Some(length)) => length,
        };
        let drive = drives.next(length);
        drives.note_chosen(length, drive);
        // The link comes first and goes last, so that no file is ever without one.
        if drive != drives.home && self.link(drive, place, place.name(ino)).await.is_ok() {
            match open(drive).await {
                Err(_) | Ok(None) => self.unlink_on(drives.home, place, place.name(ino)).await,
                opened => return opened,
            }
        }
        open(drives.home).await
    }

    async fn link(&self, drive: usize, place: Place, name: Vec<u8>) -> Result<()> {
        let link = move |links: &Links| links.link(drive, place, &name);
        let linked = self.on(self.drives.home, link).await;
        Ok(linked.inspect_err(|error| self.drives.home().metadata.report(&(*error).into()))?)
    }

    fn keep(&self, key: FileKey, opened: Opened) -> Opened {
        let (mut kept, mut order) = (self.kept.borrow_mut(), self.order.borrow_mut());
        // All who use a file at once need the same `BackingFile`, for its `begin_change`.
        let opened = kept.entry(key).or_insert(opened).clone();
        order.push_back(key);
        for _ in self.kept_max..order.len() {
            let Some(oldest) = order.pop_front() else { break };
            match kept.get(&oldest).is_some_and(|it| it.file.is_in_use()) {
                true => order.push_back(oldest),
                false => _ = kept.remove(&oldest),
            }
        }
        opened
    }

    /// Gives a backing file a second name.
    pub(super) async fn add_name(&self, turn: &Turn, drive: usize, name: &[u8]) -> Result<()> {
        let ((place, ino), name) = (turn.key(), name.to_vec());
        if drive != self.drives.home {
            self.link(drive, place, name.clone()).await?;
        }
        let add = move |links: &Links| links.add_name(drive, place, &place.name(ino), &name);
        Ok(self.on(drive, add).await?)
    }

    /// Removes the file whose turn the caller has alone.
    pub(super) async fn remove(&self, turn: &Turn) {
        let key @ (place, ino) = turn.key();
        let kept = self.kept.borrow_mut().remove(&key);
        self.remove_name(place, place.name(ino), kept).await;
        self.kept.borrow_mut().remove(&key);
    }

    /// Removes a file or a placeholder, and then its link. The device also closes what is `kept` of it.
    pub(super) async fn remove_name(&self, place: Place, name: Vec<u8>, kept: Option<Opened>) {
        let drive = match &kept {
            Some(opened) => Some(opened.drive),
            None => self.locate(place, &name).await,
        };
        let Some(drive) = drive else { return };
        let link = (drive != self.drives.home).then(|| name.clone());
        let unlink = move |links: &Links| {
            drop(kept);
            links.unlink(drive, place, &name);
        };
        self.on(drive, unlink).await;
        if let Some(name) = link {
            self.unlink_on(self.drives.home, place, name).await;
        }
    }

    async fn unlink_on(&self, drive: usize, place: Place, name: Vec<u8>) {
        self.on(drive, move |links| links.unlink(drive, place, &name)).await;
    }

    pub(super) async fn remove_directory(&self, name: Vec<u8>) {
        self.on(self.drives.home, move |it| it.remove_directory(&name)).await;
    }
}
