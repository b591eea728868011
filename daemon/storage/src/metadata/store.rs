//! The metadata store, as one of its users sees it: the node, or one copy of a partition.

use std::cell::Cell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mayfly_base::{Error, JournalProgress, Result, Wire};
use mayfly_cluster::CopyId;

use super::backlog::{Backlog, Item};
use super::dentries::Dentries;
use super::engine::Engine;
use super::journal;
use super::pager::Resident;
use super::record::{Batch, Change, Key, Page, Position, Record, Section, Table};
use super::saved_replies::{Op, SavedReply};
use crate::device::{Chore, Device};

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

    /// Leaves the journal and the database to the threads of their device. Until then, a commit or
    /// a read waits for it.
    pub fn begin_serving(&self, device: Rc<dyn Device>) {
        self.engine.begin_serving(device);
    }

    /// Has the records' device do other work in their directory that is short, unless the disk is slow.
    pub async fn on_device<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.engine.scribe.device().call(Chore::Lookup, work).await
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
    pub(crate) async fn erase(&self, limit: usize) -> Result<bool> {
        let mut changes = Vec::new();
        let delete = |key, _: &[u8]| {
            changes.push((key, None));
            Ok(())
        };
        self.engine.visit_first(Key::all(self.section), limit, delete).await?;
        let has_more = changes.len() == limit;
        self.engine.commit(changes).map(|()| has_more)
    }

    pub fn dentries(&self) -> &Dentries {
        &self.engine.dentries
    }

    fn within(&self, keys: Range<Key>) -> Range<Key> {
        keys.start.within(self.section)..keys.end.within(self.section)
    }

    /// Lets records be read with no wait, for as long as the result lives.
    pub async fn page_in(&self, ranges: impl IntoIterator<Item = Range<Key>>) -> Result<Resident> {
        let resident = self.engine.keep(ranges.into_iter().map(|keys| self.within(keys)));
        let gaps = self.engine.gaps(&resident);
        if !gaps.is_empty() {
            drop(Box::pin(self.engine.load(gaps, usize::MAX)).await?);
        }
        Ok(resident)
    }

    /// As [`MetadataStore::page_in`], if that needs no wait.
    pub fn try_page_in(&self, ranges: impl IntoIterator<Item = Range<Key>>) -> Option<Resident> {
        let resident = self.engine.keep(ranges.into_iter().map(|keys| self.within(keys)));
        self.engine.gaps(&resident).is_empty().then_some(resident)
    }

    /// A record that is resident.
    pub fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.check_open()?;
        self.engine.read(key.within(self.section), read)
    }

    /// Up to `limit` of the records among `keys`, as `show` has them. They are current until the
    /// caller next waits.
    pub async fn first<T>(
        &self,
        keys: Range<Key>,
        limit: usize,
        show: impl Fn(Key, &[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        let visit = |key: Key, bytes: &[u8]| show(key.within(0), bytes).map(|it| found.push(it));
        self.engine.visit_first(self.within(keys), limit, visit).await?;
        self.check_open().map(|()| found)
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

    /// A record that is resident.
    pub fn get<R: Record>(&self, major: u64, minor: u64) -> Result<Option<R>> {
        self.read(Key::new(R::TABLE, major, minor), R::decode)?.transpose()
    }

    /// Pages in a record, and reads it.
    pub async fn fetch<R: Record>(&self, major: u64, minor: u64) -> Result<Option<R>> {
        let _resident = self.page_in([R::TABLE.at(major, minor)]).await?;
        self.get(major, minor)
    }

    /// The records of a range that is resident.
    pub fn range<R: Record>(&self, keys: Range<Key>) -> Result<Vec<(Key, R)>> {
        self.check_open()?;
        let mut found = Vec::new();
        self.engine.visit(self.within(keys), |key, bytes| {
            found.push((key.within(0), R::decode(bytes)?));
            Ok(true)
        })?;
        Ok(found)
    }

    /// Every record of a table that is not paged.
    pub fn all<R: Record>(&self) -> Result<Vec<(Key, R)>> {
        self.range(R::TABLE.starting_at((0, 0)))
    }

    /// Up to `limit` records under `major`, from `first_minor` on, each with its minor number.
    pub async fn scan<R: Record>(
        &self,
        major: u64,
        first_minor: u64,
        limit: usize,
    ) -> Result<Vec<(u64, R)>> {
        let keys = R::TABLE.under(major, first_minor);
        self.first(keys, limit, |key, bytes| Ok((key.minor, R::decode(bytes)?))).await
    }

    pub async fn has_any(&self, keys: Range<Key>) -> Result<bool> {
        Ok(!self.first(keys, 1, |_, _| Ok(())).await?.is_empty())
    }

    /// Up to `limit` records from `from` on.
    pub async fn page<R: Record>(&self, from: Position, limit: usize) -> Result<Page<(Key, R)>> {
        let decode = |key, bytes: &[u8]| Ok((key, R::decode(bytes)?));
        let records = self.first(R::TABLE.starting_at(from), limit, decode).await?;
        let next = records.get(limit - 1).map(|(key, _)| key.following());
        Ok((records, next))
    }

    /// Visits a table while `visit` returns true. It is for the daemon's start, and for a new copy.
    pub fn visit_at_start<R: Record>(&self, mut visit: impl FnMut(R) -> bool) -> Result<()> {
        let keys = self.within(R::TABLE.starting_at((0, 0)));
        self.engine.visit_unchecked(keys, |_, bytes| Ok(visit(R::decode(bytes)?)))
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

    /// Adds to `batch` the deletion of the records in a range that is resident.
    pub fn delete_range(&self, mut batch: Batch, keys: Range<Key>) -> Result<Batch> {
        if keys == keys.start.alone() {
            batch.changes.extend(self.read(keys.start, |_| (keys.start, None))?);
            return Ok(batch);
        }
        self.engine.visit(self.within(keys), |key, _| {
            batch.changes.push((key.within(0), None));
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
