//! Drives: the node's devices, each with its own space, queue and health.
//!
//! A descriptor is on one backing file, so a device is chosen for each file. One device, the *home*,
//! also has the journal, and a symbolic link for each file that lies on another.

use std::cell::{Cell, OnceCell};
use std::fs::{DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use mayfly_base::{Counter, Error, Result};
use mayfly_cluster::CopyId;
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;

use crate::device::{BackingFile, Chore, Device, DiskUsage, Operation, is_limit};
use crate::metadata::MetadataStore;

/// In the home's directory: its entry `1` leads to the second device, and so on.
pub const DEVICES_DIR: &str = "devices";
/// On each device, by [`Place::dir`].
pub(super) const FILE_DIRS: [&str; 2] = ["backing", "replica"];

/// Data never takes the last of a disk: the journal and the database need it, even to delete.
const RESERVE_BYTES_MAX: u64 = 128 << 20;
/// The disk's free space is looked up again after this much has been written.
const CHECK_BYTES: u64 = 16 << 20;
/// A device gets no new files while another has this many times its free space.
const IMBALANCE_MAX: u64 = 4;

/// Which of its files on a node a part of an inode's bytes lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The one that programs use.
    Backing,
    /// One that only a copy of a partition uses.
    Copy(CopyId),
}

impl Place {
    pub(super) fn dir(self) -> usize {
        usize::from(self != Place::Backing)
    }

    pub(super) fn name(self, ino: Ino) -> Vec<u8> {
        let mut name = Placeholder::BackingFile.name(ino).to_vec();
        name.extend(self.suffix().bytes());
        name
    }

    pub(super) fn suffix(self) -> String {
        if let Place::Copy(CopyId(id)) = self { format!(".{id}") } else { String::new() }
    }
}

/// Whoever can remove what earlier jobs have left on a disk.
pub trait Reclaimer {
    /// About how much that is.
    fn bytes(&self) -> u64;

    /// Asks that the disk have `free_bytes`, and returns whether the space `suffices` afterwards.
    fn reclaim<'a>(
        &'a self,
        free_bytes: u64,
        suffices: &'a dyn Fn() -> bool,
    ) -> LocalBoxFuture<'a, bool>;
}

/// A device as `mayfly status` shows it.
pub struct DriveReport {
    pub path: PathBuf,
    pub usage: Option<DiskUsage>,
    /// Reads and changes that it has yet to finish.
    pub queued: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub errors: u64,
}

pub struct Drive {
    pub(super) device: Rc<dyn Device>,
    /// It may lie on the same disk.
    pub(super) metadata: Rc<MetadataStore>,
    /// By [`Place::dir`]. `None` for a device that was gone at the start.
    pub(super) dirs: Option<Arc<[File; 2]>>,
    /// Devices on one file system share their space.
    file_system: u64,
    reclaimer: OnceCell<Box<dyn Reclaimer>>,
    /// What may be written before the disk is looked at again, and what was free at the last look.
    unchecked_bytes: Cell<u64>,
    seen_free_bytes: Cell<u64>,
    /// What has been evicted, and is yet to be freed.
    pub(super) freeing_bytes: Counter,
    /// Each call that is under way has a reference.
    queue: Rc<()>,
    read_bytes: Counter,
    written_bytes: Counter,
    errors: Counter,
}

impl Drive {
    fn open(
        device: Rc<dyn Device>,
        metadata: &Rc<MetadataStore>,
        is_needed: bool,
    ) -> io::Result<Drive> {
        let open_dir = |name| {
            let path = device.dir().join(name);
            _ = DirBuilder::new().mode(0o700).create(&path);
            File::open(path)
        };
        let dirs = open_dir(FILE_DIRS[0]).and_then(|own| Ok([own, open_dir(FILE_DIRS[1])?]));
        let (dirs, failure) = match dirs {
            Err(error) if !is_needed => (None, Some(error)),
            dirs => (Some(Arc::new(dirs?)), None),
        };
        let drive = Drive {
            dirs,
            file_system: device.dir().metadata().map_or(0, |it| it.dev()),
            device,
            metadata: metadata.clone(),
            reclaimer: OnceCell::new(),
            unchecked_bytes: Cell::new(0),
            seen_free_bytes: Cell::new(0),
            freeing_bytes: Counter::default(),
            queue: Rc::default(),
            read_bytes: Counter::default(),
            written_bytes: Counter::default(),
            errors: Counter::default(),
        };
        if let Some(error) = failure {
            drive.blame(error);
        }
        drive.free_bytes();
        Ok(drive)
    }

    pub fn path(&self) -> &Path {
        self.device.dir()
    }

    pub fn set_reclaimer(&self, reclaimer: impl Reclaimer + 'static) {
        _ = self.reclaimer.set(Box::new(reclaimer));
    }

    pub fn report(&self) -> DriveReport {
        DriveReport {
            path: self.path().into(),
            usage: self.device.usage().ok().flatten(),
            queued: Rc::strong_count(&self.queue) as u64 - 1,
            read_bytes: self.read_bytes.get(),
            written_bytes: self.written_bytes.get(),
            errors: self.errors.get(),
        }
    }

    pub(super) async fn read(&self, file: BackingFile, range: Range<u64>) -> Result<Bytes> {
        let _queued = self.queue.clone();
        let bytes = self.device.read(file, range).await.map_err(|error| self.blame(error))?;
        self.read_bytes.add(bytes.len() as u64);
        Ok(bytes)
    }

    pub(super) async fn change(&self, file: BackingFile, operations: Vec<Operation>) -> Result<()> {
        let (_queued, bytes) = (self.queue.clone(), operations.iter().map(Operation::bytes).sum());
        self.device.change(file, operations).await.map_err(|error| self.blame(error))?;
        self.written_bytes.add(bytes);
        Ok(())
    }

    pub(super) async fn call<T: Send + 'static>(
        &self,
        chore: Chore,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let _queued = self.queue.clone();
        self.device.call(chore, work).await
    }

    /// The error for a program. Unless a limit is the cause, the device gets no more files.
    pub(super) fn blame(&self, error: io::Error) -> Error {
        if is_limit(&error) {
            return error.into();
        }
        self.metadata.probe();
        let error =
            Error::io(format!("the device at {} is failing: {error}", self.path().display()));
        if self.errors.next() == 1 {
            tracing::error!("{error}");
        }
        error
    }

    fn is_sound(&self) -> bool {
        self.errors.get() == 0
    }

    /// What data may still take of the disk.
    fn free_bytes(&self) -> u64 {
        self.seen_free_bytes.set(match self.device.usage() {
            Ok(Some(disk)) => {
                (disk.free_bytes + self.freeing_bytes.get()).saturating_sub(reserve_bytes(disk))
            }
            Ok(None) => u64::MAX / 1024,
            Err(_) => 0,
        });
        self.seen_free_bytes.get()
    }

    /// That, and what earlier jobs' results would give up.
    pub(super) fn available_bytes(&self) -> u64 {
        self.free_bytes() + self.reclaimer.get().map_or(0, |reclaimer| reclaimer.bytes())
    }

    /// Counts `bytes` as written, if they fit.
    pub(super) fn take(&self, bytes: u64) -> bool {
        let unchecked = &self.unchecked_bytes;
        if unchecked.get() < bytes {
            // Other daemons and other programs may be filling the same disk.
            let free = self.free_bytes();
            unchecked.set(free.min(bytes.max(CHECK_BYTES.min(free / 16))));
        }
        unchecked.get().checked_sub(bytes).map(|left| unchecked.set(left)).is_some()
    }

    /// Has earlier jobs' results removed until `bytes` more fit, and says whether they do.
    pub(super) async fn reclaim(&self, bytes: u64) -> bool {
        let (Some(reclaimer), Ok(Some(disk))) = (self.reclaimer.get(), self.device.usage()) else {
            return false;
        };
        reclaimer.reclaim(bytes + reserve_bytes(disk), &|| self.free_bytes() >= bytes).await
    }
}

fn reserve_bytes(disk: DiskUsage) -> u64 {
    RESERVE_BYTES_MAX.min(disk.total_bytes / 16)
}

/// What a new backing file is likely to become. Each kind takes the devices in turn, so that no
/// number of short files in between can put all the long ones on one.
#[derive(Clone, Copy)]
pub enum Length {
    Short,
    Long,
}

pub struct Drives {
    pub all: Vec<Drive>,
    /// Those before it have been the home, and get no new files.
    pub(super) home: usize,
    /// By [`Length`].
    turns: [Cell<usize>; 2],
}

impl Drives {
    pub(super) fn open(
        devices: Vec<Rc<dyn Device>>,
        metadata: &Rc<MetadataStore>,
    ) -> io::Result<Drives> {
        let home = devices.iter().position(|it| it.dir() == metadata.dir()).unwrap_or(0);
        let open = |(index, device)| Drive::open(device, metadata, index == home);
        let all = devices.into_iter().enumerate().map(open).collect::<io::Result<_>>()?;
        Ok(Drives { all, home, turns: Default::default() })
    }

    pub(super) fn home(&self) -> &Drive {
        &self.all[self.home]
    }

    /// Whether a read may reach a disk, and so has to be verified.
    pub fn has_disk(&self) -> bool {
        self.all.iter().any(|drive| !drive.device.is_memory())
    }

    /// The drive for the next new file.
    pub(super) fn next(&self, length: Length) -> usize {
        let sound = || self.all[self.home..].iter().filter(|drive| drive.is_sound());
        let most = sound().map(|drive| drive.seen_free_bytes.get()).max().unwrap_or(0);
        let suits = |index: &usize| {
            let drive = &self.all[*index];
            *index >= self.home
                && drive.is_sound()
                && drive.available_bytes() >= most / IMBALANCE_MAX
        };
        let (first, count) = (self.turns[length as usize].get(), self.all.len());
        (first..first + count).map(|turn| turn % count).find(suits).unwrap_or(self.home)
    }

    pub(super) fn note_chosen(&self, length: Length, index: usize) {
        self.turns[length as usize].set(index + 1);
    }

    /// On all those that new files may go to.
    pub(super) fn available_bytes(&self) -> u64 {
        let used = &self.all[self.home..];
        let counts = |(index, drive): &(usize, &Drive)| {
            let is_same = |other: &Drive| other.file_system == drive.file_system;
            *index == 0 || drive.is_sound() && !used[..*index].iter().any(is_same)
        };
        used.iter().enumerate().filter(counts).map(|(_, drive)| drive.available_bytes()).sum()
    }
}
