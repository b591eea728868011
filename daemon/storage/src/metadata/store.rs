//! The metadata store, as one of its users sees it: the node, or one copy of a partition.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mayfly_base::{Error, JournalProgress, Result, Wire};
use mayfly_cluster::CopyId;

use super::backlog::{Backlog, Item};
use super::dentries::Dentries;
use super::engine::Engine;
use super::journal;
use super::record::{Batch, Change, Key, Page, Position, Record, Section, Table};
use super::saved_replies::{Op, SavedReply};
use crate::device::Device;

const NODE: Section = Section::MAX;
const COPIED_DATASETS: Section = NODE - 1;

pub struct MetadataStore {
    pub backlog: Backlog,
    pub(super) engine: Rc<Engine>,
    section: Section,
    is_closed: Cell<bool>,
}

impl MetadataStore {
    /// Opens or creates the store in `dir`, keeping to about `memory_bytes`, and gives the node's records.
    pub fn open(dir: &Path, memory_bytes: u64) -> Result<MetadataStore> {
        MetadataStore::with_standby(dir, None, memory_bytes)
    }

    /// As [`MetadataStore::open`], and keeps ready to move to a directory on another drive.
    pub fn with_standby(dir: &Path, standby: Option<&Path>, memory_bytes: u64) -> Result<Self> {
        Ok(MetadataStore::over(Rc::new(Engine::open(dir, standby, memory_bytes)?), NODE))
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.engine.scribe.dir
    }

    /// Leaves the journal to the threads of its device. Until then, a commit waits for it.
    pub fn write_behind(&self, device: Rc<dyn Device>) {
        self.engine.scribe.device.replace(device);
    }

    pub fn journal(&self) -> &Rc<JournalProgress> {
        &self.engine.scribe.progress
    }

    /// Where the records could move now.
    pub fn standby(&self) -> Option<PathBuf> {
        self.engine.scribe.standby.borrow().as_ref().map(|standby| standby.dir().into())
    }

    /// Moves them, and waits for that. The store must not be used afterwards, but opened there.
    pub fn hand_over(&self) -> Result<()> {
        self.engine.scribe.hand_over()
    }

    fn over(engine: Rc<Engine>, section: Section) -> MetadataStore {
        MetadataStore { backlog: Backlog::default(), engine, section, is_closed: Cell::new(false) }
    }

    /// The records of a copy of a partition.
    pub fn of_copy(&self, id: CopyId) -> Result<MetadataStore> {
        let store = MetadataStore::over(self.engine.clone(), id.0);
        store.all()?.into_iter().for_each(|(key, item)| store.backlog.push(key.major, item, false));
        Ok(store)
    }

    /// Apart from the node's others, so that eviction finds them at once.
    pub(crate) fn of_copied_datasets(&self) -> MetadataStore {
        MetadataStore::over(self.engine.clone(), COPIED_DATASETS)
    }

    /// Every call fails from now on.
    pub fn close(&self) {
        self.is_closed.set(true);
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.get() { Err(Error::moved()) } else { Ok(()) }
    }

    /// Deletes up to `limit` records of any table. Returns whether there may be more.
    pub(crate) fn erase(&self, limit: usize) -> Result<bool> {
        let mut changes = Vec::new();
        self.engine.visit_keys(Key::all(self.section), |key, _| {
            changes.push((key, None));
            Ok(changes.len() < limit)
        })?;
        let has_more = changes.len() == limit;
        self.engine.commit(changes).map(|()| has_more)
    }

    pub fn dentries(&self) -> &Dentries {
        &self.engine.dentries
    }

    pub fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.check_open()?;
        self.engine.read(key.within(self.section), read)
    }

    fn visit_keys(
        &self,
        keys: RangeInclusive<Key>,
        mut visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        self.check_open()?;
        let keys = keys.start().within(self.section)..=keys.end().within(self.section);
        self.engine.visit_keys(keys, |key, bytes| visit(key.within(0), bytes))
    }

    /// Has `observer` told when the journal's disk fails or fills up, before any caller gets an error.
    pub fn on_failure(&self, observer: impl Fn(&std::io::Error) + 'static) {
        _ = self.engine.scribe.on_failure.set(Box::new(observer));
    }

    /// Tells that observer of what something else has met on the same disk.
    pub fn report(&self, error: &std::io::Error) {
        self.engine.scribe.report(error);
    }

    /// After an error of a disk: finds out whether the journal has failed too.
    pub fn probe(&self) {
        self.engine.scribe.probe();
    }

    /// Fails if the disk is so full that what is left must be kept for deletions.
    pub fn check_space(&self) -> Result<()> {
        self.engine.scribe.check_room(journal::RESERVE_BYTES)
    }

    /// Whether a daemon has kept its records in `dir`.
    pub fn exists(dir: &Path) -> bool {
        journal::generations(dir).is_ok_and(|found| !found.is_empty())
    }

    pub fn get<R: Record>(&self, major: u64, minor: u64) -> Result<Option<R>> {
        self.read(Key::new(R::TABLE, major, minor), R::decode)?.transpose()
    }

    /// Up to `limit` records under `major`, from `first_minor` on, each with its minor number.
    pub fn scan<R: Record>(
        &self,
        major: u64,
        first_minor: u64,
        limit: usize,
    ) -> Result<Vec<(u64, R)>> {
        let keys = Key::new(R::TABLE, major, first_minor)..=Key::new(R::TABLE, major, u64::MAX);
        let mut found = Vec::new();
        self.visit_keys(keys, |key, bytes| {
            found.push((key.minor, R::decode(bytes)?));
            Ok(found.len() < limit)
        })?;
        Ok(found)
    }

    /// Visits the records of a table from `(major, minor)` on, while `visit` returns true.
    pub fn visit<R: Record>(
        &self,
        (major, minor): Position,
        mut visit: impl FnMut(Key, R) -> bool,
    ) -> Result<()> {
        let keys = Key::new(R::TABLE, major, minor)..=Key::new(R::TABLE, u64::MAX, u64::MAX);
        self.visit_keys(keys, |key, bytes| Ok(visit(key, R::decode(bytes)?)))
    }

    /// Up to `limit` records from `from` on.
    pub fn page<R: Record>(&self, from: Position, limit: usize) -> Result<Page<(Key, R)>> {
        let mut records = Vec::new();
        self.visit(from, |key, record| {
            records.push((key, record));
            records.len() < limit
        })?;
        let next = records.get(limit - 1).map(|(key, _)| key.following());
        Ok((records, next))
    }

    /// Every record of a table that stays small.
    pub fn all<R: Record>(&self) -> Result<Vec<(Key, R)>> {
        Ok(self.page((0, 0), usize::MAX)?.0)
    }

    /// The result that a batch has saved for `op`. It fails if a later change has taken the slot:
    /// nobody waits for this one any more, and it may have been done.
    pub fn saved_reply(&self, op: Op) -> Result<Option<u64>> {
        match self.get::<SavedReply>(op.slot, 0)? {
            Some(SavedReply { serial, .. }) if serial > op.serial => {
                Err(Error::io("a change has been overtaken by its caller's next"))
            }
            reply => Ok(reply.filter(|it| it.serial == op.serial).map(|it| it.result)),
        }
    }

    /// A hash of each of the first `limit` records among `keys`.
    pub fn fingerprints(&self, keys: RangeInclusive<Key>, limit: usize) -> Result<Vec<(Key, u64)>> {
        let mut found = Vec::new();
        self.visit_keys(keys, |key, bytes| {
            found.push((key, xxhash_rust::xxh3::xxh3_64(bytes)));
            Ok(found.len() < limit)
        })?;
        Ok(found)
    }

    /// The keys of up to `limit` records from `from` on, each with its record's length.
    pub fn lengths(
        &self,
        table: Table,
        (major, minor): Position,
        limit: usize,
    ) -> Result<Vec<(Key, usize)>> {
        let mut found = Vec::new();
        self.visit_keys(
            Key::new(table, major, minor)..=Key::new(table, u64::MAX, u64::MAX),
            |key, bytes| {
                found.push((key, bytes.len()));
                Ok(found.len() < limit)
            },
        )?;
        Ok(found)
    }

    /// Adds to `batch` the deletion of the records under `major`.
    pub fn delete_under(&self, mut batch: Batch, table: Table, major: u64) -> Result<Batch> {
        let keys = Key::new(table, major, 0)..=Key::new(table, major, u64::MAX);
        self.visit_keys(keys, |key, _| {
            batch.changes.push((key, None));
            Ok(true)
        })?;
        Ok(batch)
    }

    /// Deletes a record with the next batch, which saves a write.
    pub fn delete_soon<R: Record>(&self, major: u64, minor: u64) {
        self.engine.delete_soon(Key::new(R::TABLE, major, minor).within(self.section));
    }

    /// Commits a batch, together with what the replica now lacks. The [journal](Self::journal) follows.
    pub fn commit(&self, batch: Batch) -> Result<()> {
        let (items, is_redone) = (self.backlog.items_of(&batch), batch.is_redone);
        self.commit_unreplicated(
            items.iter().fold(batch, |batch, (serial, item)| batch.put(*serial, 0, item)),
        )?;
        items.into_iter().for_each(|(serial, item)| self.backlog.push(serial, item, is_redone));
        Ok(())
    }

    /// Notes that the followers have these items of the backlog.
    pub fn note_replicated(&self, serials: &[u64]) -> Result<()> {
        self.check_open()?;
        serials.iter().for_each(|serial| self.delete_soon::<Item>(*serial, 0));
        self.backlog.remove(serials);
        Ok(())
    }

    pub fn commit_unreplicated(&self, Batch { mut changes, .. }: Batch) -> Result<()> {
        self.check_open()?;
        self.drop_overtaken_reply(&mut changes)?;
        changes.iter_mut().for_each(|(key, _)| key.section = self.section);
        self.engine.commit(changes)
    }

    /// A change that finishes late must not replace the saved reply of the next one in its slot.
    fn drop_overtaken_reply(&self, changes: &mut Vec<Change>) -> Result<()> {
        if let Some(place) = changes.iter().position(|(key, _)| key.is_in(Table::SavedReply))
            && let (key, Some(new)) = &changes[place]
            && let Some(old) = self.get::<SavedReply>(key.major, 0)?
            && old.serial > SavedReply::decode(new)?.serial
        {
            changes.remove(place);
        }
        Ok(())
    }
}
