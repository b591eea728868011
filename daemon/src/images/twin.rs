//! Twins: copies of the ranges of an image that programs may be changing through a mapping.
//!
//! Within those ranges the twin holds the file's bytes, which checksums cover and other nodes get,
//! and the image holds those and the programs' changes. So a byte that differs between the two has
//! yet to be sent, and a write from elsewhere is merged into the image around such bytes.
//!
//! A twin, its ranges and its patch in flight are files in scratch, which a restarted daemon finds.

use std::cell::{Cell, Ref, RefCell};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use rustc_hash::FxHashMap;

use super::patch::{Patch, changed_runs, store_changes};
use super::{Images, punch};
use crate::blocks::Ranges;
use crate::error::Result;
use crate::raw;
use crate::store::Side;

const RANGES_EXTENSION: &str = "ranges";
const FLIGHT_EXTENSION: &str = "flight";

pub(super) struct Twins {
    folder: PathBuf,
    by_inode: RefCell<FxHashMap<Ino, Rc<Twin>>>,
}

pub(crate) struct Twin {
    bytes: File,
    range_log: File,
    flight_log: File,
    ranges: RefCell<Ranges>,
    /// This node's writes that are on their way to their owners.
    in_flight: RefCell<Vec<InFlight>>,
    /// Patches that were so when the daemon was killed. They may or may not have arrived.
    interrupted: RefCell<Vec<InFlight>>,
    collided: Cell<bool>,
    counted_bytes: Cell<u64>,
}

struct InFlight {
    offset: u64,
    bytes: Bytes,
    /// Which of them are written, and have not come back from their owner yet.
    awaited: Vec<bool>,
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
    pub(super) fn load(folder: PathBuf) -> io::Result<Twins> {
        fs::create_dir_all(&folder)?;
        let mut by_inode = FxHashMap::default();
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            if let Some((_, ino)) = Placeholder::parse(entry.file_name().as_bytes()) {
                by_inode.insert(ino, Rc::new(Twin::open(&entry.path())?));
            }
        }
        Ok(Twins { folder, by_inode: RefCell::new(by_inode) })
    }

    fn path(&self, ino: Ino) -> PathBuf {
        self.folder.join(std::ffi::OsStr::from_bytes(&Placeholder::BackingFile.name(ino)))
    }
}

impl Images {
    pub(crate) fn twin(&self, ino: Ino) -> Option<Rc<Twin>> {
        self.twins.by_inode.borrow().get(&ino).cloned()
    }

    pub(crate) fn twinned(&self) -> Vec<Ino> {
        self.twins.by_inode.borrow().keys().copied().collect()
    }

    pub(crate) fn twin_or_new(&self, ino: Ino) -> Result<Rc<Twin>> {
        if let Some(twin) = self.twin(ino) {
            return Ok(twin);
        }
        let twin = Rc::new(Twin::open(&self.twins.path(ino))?);
        self.twins.by_inode.borrow_mut().insert(ino, twin.clone());
        Ok(twin)
    }

    /// The image must agree with it. Returns the room that it was last counted with.
    pub(crate) fn remove_twin(&self, ino: Ino) -> Result<u64> {
        let path = self.twins.path(ino);
        // Without its ranges, a twin that a kill leaves behind stands for nothing.
        fs::remove_file(path.with_extension(RANGES_EXTENSION))?;
        let twin = self.twins.by_inode.borrow_mut().remove(&ino);
        fs::remove_file(path.with_extension(FLIGHT_EXTENSION))?;
        fs::remove_file(path)?;
        Ok(twin.map_or(0, |twin| twin.counted_bytes.get()))
    }

    /// The file's bytes in an image, padded with zeros, and without what a twin shows to be unsent.
    pub(crate) fn read_stored(&self, side: Side, ino: Ino, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = read(&*self.open(side, ino)?, &range)?;
        if let Some(twin) = self.twin(ino).filter(|_| side == Side::Own) {
            for part in twin.ranges().within(range.clone()) {
                bytes[place(&part, range.start)].copy_from_slice(&twin.read(&part)?);
            }
        }
        Ok(bytes)
    }

    /// Puts bytes of the file into its image, around the changes that a twin shows.
    pub(crate) fn write_stored(&self, ino: Ino, offset: u64, bytes: &[u8]) -> Result<()> {
        let image = self.open(Side::Own, ino)?;
        let Some(twin) = self.twin(ino) else { return Ok(image.write_all_at(bytes, offset)?) };
        let range = offset..offset + bytes.len() as u64;
        for part in twin.ranges().outside(range.clone()) {
            image.write_all_at(&bytes[place(&part, offset)], part.start)?;
        }
        let covered = twin.ranges().within(range);
        covered.iter().try_for_each(|part| twin.merge(&image, part, &bytes[place(part, offset)]))
    }

    /// As [`Images::write_stored`], for a hole within one chunk. The image does not grow.
    pub(crate) fn punch_stored(&self, ino: Ino, range: Range<u64>) -> Result<()> {
        let image = self.open(Side::Own, ino)?;
        let Some(twin) = self.twin(ino) else { return punch(&image, &range) };
        twin.ranges().outside(range.clone()).iter().try_for_each(|part| punch(&image, part))?;
        let (length, collided) = (image.metadata()?.len(), twin.collided.get());
        for part in twin.ranges().within(range.start..range.end.min(length)) {
            twin.merge(&image, &part, &vec![0; (part.end - part.start) as usize])?;
        }
        twin.collided.set(collided);
        punch(&twin.bytes, &range)
    }
}

fn read(file: &File, range: &Range<u64>) -> io::Result<Vec<u8>> {
    raw::read_padded(file, range.start, (range.end - range.start) as usize)
}

/// Where `part` lies in bytes that begin at `start`.
fn place(part: &Range<u64>, start: u64) -> Range<usize> {
    (part.start - start) as usize..(part.end - start) as usize
}

impl Twin {
    fn open(path: &Path) -> io::Result<Twin> {
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let bytes = options.open(path)?;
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
            flight_log,
            interrupted: RefCell::new(interrupted),
            bytes,
            range_log,
            ranges: RefCell::new(ranges),
            in_flight: RefCell::default(),
            collided: Cell::new(false),
            counted_bytes: Cell::new(0),
        })
    }

    pub(crate) fn ranges(&self) -> Ref<'_, Ranges> {
        self.ranges.borrow()
    }

    fn read(&self, range: &Range<u64>) -> io::Result<Vec<u8>> {
        read(&self.bytes, range)
    }

    /// Writes only what differs, so that zeros stay holes.
    fn replace(&self, offset: u64, old: &[u8], new: &[u8]) -> io::Result<()> {
        let write = |run: Range<usize>| {
            self.bytes.write_all_at(&new[run.clone()], offset + run.start as u64)
        };
        changed_runs(old, new).into_iter().try_for_each(write)
    }

    /// Begins to cover a range that no program can store to yet. All but `data` of it is a hole.
    pub(crate) fn cover(&self, image: &File, range: Range<u64>, data: &Range<u64>) -> Result<()> {
        for part in self.ranges().outside(data.clone()) {
            self.replace(part.start, &self.read(&part)?, &read(image, &part)?)?;
        }
        (&self.range_log)
            .write_all([range.start, range.end].map(u64::to_le_bytes).as_flattened())?;
        self.ranges.borrow_mut().add(range);
        Ok(())
    }

    /// What programs have changed in a range that is covered.
    pub(crate) fn changes(&self, image: &File, range: &Range<u64>) -> Result<Patch> {
        let new = raw::read_up_to(image, range.start, (range.end - range.start) as usize)?;
        let old = self.read(&(range.start..range.start + new.len() as u64))?;
        Ok(Patch { old: old.into(), new: new.into(), in_image: true })
    }

    /// The image comes first: after a kill in between, the bytes are sent again but not undone.
    fn merge(&self, image: &File, range: &Range<u64>, incoming: &[u8]) -> Result<()> {
        let (old, shown) = (self.read(range)?, read(image, range)?);
        let mut merged = shown.clone();
        let (mut in_flight, mut interrupted) =
            (self.in_flight.borrow_mut(), self.interrupted.borrow_mut());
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
                    self.collided.set(true);
                }
            }
        }
        store_changes(image, range.start, &shown, &merged)?;
        Ok(self.replace(range.start, &old, incoming)?)
    }

    /// Notes a write that is about to be shipped, and is in the image already. With `old`, only the
    /// bytes that differ from those are written.
    pub(crate) fn begin_write(&self, offset: u64, bytes: Bytes, old: Option<&[u8]>) -> Result<()> {
        let awaited = match old {
            Some(old) => old.iter().zip(&bytes).map(|(old, new)| old != new).collect(),
            None => vec![true; bytes.len()],
        };
        let write = InFlight { offset, bytes, awaited };
        // After a kill, other writes are made again by their programs' sessions.
        if old.is_some() {
            (&self.flight_log).write_all(&write.record())?;
        }
        self.in_flight.borrow_mut().push(write);
        Ok(())
    }

    pub(crate) fn was_interrupted(&self) -> bool {
        !self.interrupted.borrow().is_empty()
    }

    /// Call once the twin has been refreshed since the kill.
    pub(crate) fn forget_interrupted(&self) {
        self.interrupted.take();
    }

    /// Takes in the writes that were in flight, where `keeps` says so for their offset.
    pub(crate) fn end_writes(&self, keeps: impl Fn(u64) -> bool) -> Result<()> {
        for InFlight { offset, bytes, awaited } in self.in_flight.take() {
            if keeps(offset) {
                let old = self.read(&(offset..offset + bytes.len() as u64))?;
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

    pub(crate) fn punch(&self, range: &Range<u64>) -> Result<()> {
        punch(&self.bytes, range)
    }

    pub(crate) fn cut(&self, size: u64) -> Result<()> {
        if self.bytes.metadata()?.len() > size {
            self.bytes.set_len(size)?;
        }
        Ok(())
    }

    /// Whether a write from elsewhere has met an unsent change of the same byte since the last call.
    pub(crate) fn take_collision(&self) -> bool {
        self.collided.take()
    }

    /// The room that it took at the last call, and takes now.
    pub(crate) fn recount(&self) -> Result<(u64, u64)> {
        let bytes = self.bytes.metadata()?.blocks() * 512;
        Ok((self.counted_bytes.replace(bytes), bytes))
    }
}
