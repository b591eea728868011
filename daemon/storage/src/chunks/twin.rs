//! Twins: copies of the ranges of a backing file that programs may be changing through a mapping.
//!
//! Within those ranges the twin holds the file's bytes, which checksums cover and other nodes get,
//! and the backing file holds those and the programs' changes. So a byte that differs between the two has
//! yet to be sent, and a write from elsewhere is merged into the backing file around such bytes.
//!
//! A twin, its ranges and its patch in flight are files in scratch, which a restarted daemon finds.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use mayfly_base::{Result, ensure};
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Errno, Ino};
use rustc_hash::FxHashMap;

use super::drives::Drives;
use super::extent::Patch;
use crate::blocks::{Ranges, changed_runs, place};
use crate::device::{BackingFile, Operation};

const DIR: &str = "twins";
const RANGES_EXTENSION: &str = "ranges";
const FLIGHT_EXTENSION: &str = "flight";

#[derive(Default)]
pub(super) struct Twins {
    by_inode: RefCell<FxHashMap<Ino, Arc<Twin>>>,
}

/// Its methods that take a backing file wait for the disk, and need the lock of that file.
pub struct Twin {
    path: PathBuf,
    pub(super) bytes: BackingFile,
    range_log: File,
    flight_log: File,
    ranges: Mutex<Ranges>,
    /// This node's writes that are on their way to their owners.
    in_flight: Mutex<Vec<InFlight>>,
    /// Patches that were so when the daemon was killed. They may or may not have arrived.
    interrupted: Mutex<Vec<InFlight>>,
    was_interrupted: AtomicBool,
    collided: AtomicBool,
    /// The space that it took when it was last counted.
    counted_bytes: AtomicU64,
}

struct InFlight {
    offset: u64,
    bytes: Bytes,
    /// Which of them are written, and have not come back from their owner yet.
    awaited: Vec<bool>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl InFlight {
    fn record(&self) -> Vec<u8> {
        let head = [self.offset, self.bytes.len() as u64].map(u64::to_le_bytes);
        let awaited: Vec<u8> = self.awaited.iter().map(|awaited| u8::from(*awaited)).collect();
        [head.as_flattened(), &self.bytes, &awaited].concat()
    }

    /// Takes the next whole record off a log.
    fn parse(log: &mut &[u8]) -> Option<InFlight> {
        let mut word = || Some(u64::from_le_bytes(log.split_off(..8)?.try_into().ok()?));
        let (offset, length) = (word()?, word()? as usize);
        let bytes = Bytes::copy_from_slice(log.split_off(..length)?);
        let awaited = log.split_off(..length)?.iter().map(|awaited| *awaited != 0).collect();
        Some(InFlight { offset, bytes, awaited })
    }
}

impl Twins {
    /// One on a drive that has failed is left out.
    pub(super) fn load(drives: &Drives) -> Result<Twins> {
        let twins = Twins::default();
        for drive in &drives.all {
            for entry in fs::read_dir(drive.path().join(DIR)).into_iter().flatten().flatten() {
                let Some((_, ino)) = Placeholder::parse(entry.file_name().as_bytes()) else {
                    continue;
                };
                match Twin::open(drive.path(), ino) {
                    Ok(twin) => _ = twins.insert(ino, twin),
                    Err(error) => ensure(error.errno == Errno::EIO, error.errno)?,
                }
            }
        }
        Ok(twins)
    }

    pub(super) fn get(&self, ino: Ino) -> Option<Arc<Twin>> {
        self.by_inode.borrow().get(&ino).cloned()
    }

    pub(super) fn inodes(&self) -> Vec<Ino> {
        self.by_inode.borrow().keys().copied().collect()
    }

    pub(super) fn insert(&self, ino: Ino, twin: Twin) -> Arc<Twin> {
        self.by_inode.borrow_mut().entry(ino).or_insert(Arc::new(twin)).clone()
    }

    pub(super) fn forget(&self, ino: Ino) {
        self.by_inode.borrow_mut().remove(&ino);
    }
}

impl Twin {
    /// Opens or makes it, on the drive at this path.
    pub(super) fn open(drive: &Path, ino: Ino) -> Result<Twin> {
        fs::create_dir_all(drive.join(DIR))?;
        let path = &drive.join(DIR).join(OsStr::from_bytes(&Placeholder::BackingFile.name(ino)));
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let bytes = BackingFile::new(options.open(path)?);
        let log_path = path.with_extension(RANGES_EXTENSION);
        let range_log = options.append(true).open(&log_path)?;
        let mut ranges = Ranges::default();
        for [start, end] in fs::read(log_path)?.as_chunks().0.as_chunks().0 {
            ranges.add(u64::from_le_bytes(*start)..u64::from_le_bytes(*end));
        }
        let flight_log = options.open(path.with_extension(FLIGHT_EXTENSION))?;
        let flights = fs::read(path.with_extension(FLIGHT_EXTENSION))?;
        let mut unread = &flights[..];
        let interrupted: Vec<_> = std::iter::from_fn(|| InFlight::parse(&mut unread)).collect();
        // A kill may have cut the last record short.
        flight_log.set_len(interrupted.iter().map(|write| write.record().len() as u64).sum())?;
        Ok(Twin {
            path: path.into(),
            flight_log,
            was_interrupted: (!interrupted.is_empty()).into(),
            interrupted: interrupted.into(),
            bytes,
            range_log,
            ranges: ranges.into(),
            in_flight: Mutex::default(),
            collided: false.into(),
            counted_bytes: 0.into(),
        })
    }

    /// Puts back what programs have changed in the backing file, and removes the twin's files.
    pub(super) fn undo_and_remove(&self, file: &BackingFile) -> Result<()> {
        for Range { mut start, end } in self.ranges().0 {
            while let Some(part) = file.next_data(start..end) {
                for (place, patch) in self.changes(file, &part)?.runs() {
                    file.write(part.start + place, &patch.old)?;
                }
                start = part.end;
            }
        }
        // Without its ranges, a twin that is left behind stands for nothing.
        fs::remove_file(self.path.with_extension(RANGES_EXTENSION))?;
        _ = [self.path.with_extension(FLIGHT_EXTENSION), self.path.clone()].map(fs::remove_file);
        Ok(())
    }

    pub fn ranges(&self) -> Ranges {
        locked(&self.ranges).clone()
    }

    pub(super) fn replace_counted_bytes(&self, bytes: u64) -> u64 {
        self.counted_bytes.swap(bytes, Relaxed)
    }

    /// The backing file's bytes, padded with zeros, and without what has yet to be sent.
    pub(super) fn read(&self, file: &BackingFile, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = file.read_padded(&range)?;
        for part in self.ranges().within(range.clone()) {
            bytes[place(&part, range.start)].copy_from_slice(&self.bytes.read_padded(&part)?);
        }
        Ok(bytes)
    }

    /// Writes only what differs, so that zeros stay holes.
    fn replace(&self, offset: u64, old: &[u8], new: &[u8]) -> Result<()> {
        let write = |run: Range<usize>| self.bytes.write(offset + run.start as u64, &new[run]);
        Ok(changed_runs(old, new).into_iter().try_for_each(write)?)
    }

    /// Begins to cover a range that no program can store to yet. All but `data` of it is a hole.
    pub(super) fn cover(
        &self,
        file: &BackingFile,
        range: Range<u64>,
        data: &Range<u64>,
    ) -> Result<()> {
        for part in self.ranges().outside(data.clone()) {
            self.replace(part.start, &self.bytes.read_padded(&part)?, &file.read_padded(&part)?)?;
        }
        (&self.range_log)
            .write_all([range.start, range.end].map(u64::to_le_bytes).as_flattened())?;
        locked(&self.ranges).add(range);
        Ok(())
    }

    /// What programs have changed in a range that is covered.
    pub(super) fn changes(&self, file: &BackingFile, range: &Range<u64>) -> Result<Patch> {
        let new = file.read(range)?;
        let old = self.bytes.read_padded(&(range.start..range.start + new.len() as u64))?;
        Ok(Patch { old: old.into(), new: new.into(), is_applied_here: true })
    }

    /// Makes a change to the backing file, around the programs' changes.
    pub(super) fn apply(&self, file: &BackingFile, operation: &Operation) -> Result<()> {
        match operation {
            Operation::Write(offset, bytes) => {
                let range = *offset..offset + bytes.len() as u64;
                for part in self.ranges().outside(range.clone()) {
                    file.write(part.start, &bytes[place(&part, *offset)])?;
                }
                for part in self.ranges().within(range) {
                    let collided = self.merge(file, &part, &bytes[place(&part, *offset)])?;
                    self.collided.fetch_or(collided, Relaxed);
                }
                Ok(())
            }
            Operation::Punch(range) => {
                self.ranges()
                    .outside(range.clone())
                    .into_iter()
                    .try_for_each(|part| file.punch(part))?;
                self.merge_hole(file, range.clone())
            }
            _ => Ok(file.apply(operation)?),
        }
    }

    /// The backing file comes first: after a kill in between, the bytes are sent again but not undone.
    /// Returns whether it has met an unsent change of the same byte.
    fn merge(&self, file: &BackingFile, range: &Range<u64>, incoming: &[u8]) -> Result<bool> {
        let (old, shown) = (self.bytes.read_padded(range)?, file.read_padded(range)?);
        let (mut merged, mut collided) = (shown.clone(), false);
        let (mut in_flight, mut interrupted) = (locked(&self.in_flight), locked(&self.interrupted));
        let mut in_flight: Vec<_> = in_flight.iter_mut().chain(interrupted.iter_mut()).collect();
        for run in changed_runs(&old, incoming) {
            if in_flight.is_empty() && shown[run.clone()] == old[run.clone()] {
                merged[run.clone()].copy_from_slice(&incoming[run]);
                continue;
            }
            let mut own = vec![false; run.len()];
            let bytes = range.start + run.start as u64..range.start + run.end as u64;
            for write in in_flight.iter_mut() {
                let end = bytes.end.min(write.offset + write.bytes.len() as u64);
                for at in bytes.start.max(write.offset)..end {
                    let (sent, here) = ((at - write.offset) as usize, (at - range.start) as usize);
                    if write.awaited[sent] {
                        own[here - run.start] = true;
                        write.awaited[sent] = incoming[here] != write.bytes[sent];
                    }
                }
            }
            for (at, _) in run.zip(own).filter(|(at, own)| !own && incoming[*at] != old[*at]) {
                if shown[at] == old[at] {
                    merged[at] = incoming[at];
                } else if shown[at] != incoming[at] {
                    collided = true;
                }
            }
        }
        file.write_changes(range.start, &shown, &merged)?;
        self.replace(range.start, &old, incoming).map(|()| collided)
    }

    /// As [`Twin::merge`], for a hole. That takes stores away by right, so it is no collision.
    fn merge_hole(&self, file: &BackingFile, range: Range<u64>) -> Result<()> {
        for part in self.ranges().within(range.start..range.end.min(file.length()?)) {
            self.merge(file, &part, &vec![0; (part.end - part.start) as usize])?;
        }
        Ok(self.bytes.punch(range)?)
    }

    /// Notes a write that is about to be flushed, and is in the backing file already. With `old`, only the
    /// bytes that differ from those are written.
    pub(super) fn begin_write(&self, offset: u64, bytes: Bytes, old: Option<&[u8]>) -> Result<()> {
        let awaited = match old {
            Some(old) => old.iter().zip(&bytes).map(|(old, new)| old != new).collect(),
            None => vec![true; bytes.len()],
        };
        let write = InFlight { offset, bytes, awaited };
        // After a kill, other writes are made again by their programs' sessions.
        if old.is_some() {
            (&self.flight_log).write_all(&write.record())?;
        }
        locked(&self.in_flight).push(write);
        Ok(())
    }

    pub fn was_interrupted(&self) -> bool {
        self.was_interrupted.load(Relaxed)
    }

    pub(super) fn forget_interrupted(&self) {
        locked(&self.interrupted).clear();
        self.was_interrupted.store(false, Relaxed);
    }

    /// Takes in the writes that were in flight, where `keeps` says so for their offset.
    pub(super) fn end_writes(&self, keeps: impl Fn(u64) -> bool) -> Result<()> {
        for InFlight { offset, bytes, awaited } in locked(&self.in_flight).drain(..) {
            if keeps(offset) {
                let old = self.bytes.read_padded(&(offset..offset + bytes.len() as u64))?;
                let pick =
                    |((old, new), awaited): ((&u8, &u8), bool)| if awaited { *new } else { *old };
                let new: Vec<u8> = old.iter().zip(&bytes).zip(awaited).map(pick).collect();
                self.replace(offset, &old, &new)?;
            }
        }
        if !self.was_interrupted() {
            self.flight_log.set_len(0)?;
        }
        Ok(())
    }

    /// Whether a write from elsewhere has met an unsent change of the same byte since the last call.
    pub fn take_collision(&self) -> bool {
        self.collided.swap(false, Relaxed)
    }
}
