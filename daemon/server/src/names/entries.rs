//! The records of directory entries, the lock on each name, and listings.

use std::ops::Range;
use std::rc::Rc;

use mayfly_base::{Counter, KeyGuard, KeyedLock, Result, ensure, task};
use mayfly_cluster::is_imported;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, Key, MetadataStore, Record, Resident, Table};
use rkyv::{Archive, Deserialize, Serialize};

use super::settled;
use super::shards::Shards;
use crate::api::{Binding, Entry, ListBindings, ListShard, Listed, Name, PollShard, Polled};
use crate::change_log::ChangeLog;
use crate::intents::Intents;
use crate::routes::Routes;

const PAGE_ENTRIES_MAX: u32 = 1024;

/// A name that is locked, with its records resident.
pub(crate) type NameLock = (KeyGuard<(Ino, u64)>, Resident);

/// The entries of one directory that have the same hash: nearly always one.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct Bucket(pub(crate) Vec<Entry>);

impl Record for Bucket {
    const TABLE: Table = Table::Entry;
}

/// How many of a shard's entries are directories.
#[derive(Archive, Serialize, Deserialize, Default)]
struct Subdirectories(u32);

impl Record for Subdirectories {
    const TABLE: Table = Table::Shard;
}

pub(crate) struct Entries {
    rpc: Rc<Rpc>,
    metadata: Rc<MetadataStore>,
    changes: Rc<ChangeLog>,
    intents: Rc<Intents>,
    pub(super) shards: Shards,
    /// A name stays locked until its inode has followed and cached copies are recalled. Lookups
    /// wait too.
    pub(super) locks: KeyedLock<(Ino, u64)>,
    count: Counter,
}

impl Entries {
    pub(crate) fn serve(
        routes: &Routes,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        changes: &Rc<ChangeLog>,
        intents: &Rc<Intents>,
        shards: Shards,
    ) -> Rc<Entries> {
        let (rpc, changes, (locks, count)) = (rpc.clone(), changes.clone(), Default::default());
        let this = Rc::new(Entries {
            rpc,
            metadata: metadata.clone(),
            changes,
            intents: intents.clone(),
            shards,
            locks,
            count,
        });
        routes.add(&this, async |this, call, _| this.poll_shard(call).await);
        routes.add_read(&this, async |this, ListShard { directory, cursor, limit }, _| {
            let listed = |Entry { name, ino, mode, .. }, cursor| Listed { name, ino, mode, cursor };
            let (names, next) = this.list(directory, cursor, limit, listed).await?;
            Ok((names, next.is_none()))
        });
        routes.add_read(&this, async |this, ListBindings { directory, cursor, limit }, _| {
            let binding = |entry: Entry, _| (entry.name.clone(), Binding::of(&entry));
            this.list(directory, cursor, limit, binding).await
        });
        this
    }

    /// For a primary, before it serves. A follower does not keep count.
    pub(crate) async fn recount(&self) {
        let mut from = (0, 0);
        while let Ok((page, next)) = self.metadata.page(from, PAGE_ENTRIES_MAX as usize).await {
            self.count.add(page.iter().map(|(_, Bucket(all))| all.len() as u64).sum());
            let Some(next) = next else { break };
            from = next;
            task::requeue().await;
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.get()
    }

    /// The records that a change of the name reads.
    pub(super) fn keys_of(name: &Name) -> [Range<Key>; 3] {
        let (Ino(directory), hash) = name.key();
        let [entry, settled] = [Table::Entry, Table::Settled].map(|it| it.at(directory, hash));
        [entry, settled, Table::Shard.at(directory, 0)]
    }

    pub(super) async fn page_in(
        &self,
        name: &Name,
        lock: KeyGuard<(Ino, u64)>,
    ) -> Result<NameLock> {
        Ok((lock, self.metadata.page_in(Entries::keys_of(name)).await?))
    }

    pub(crate) async fn lock(&self, name: &Name) -> Result<NameLock> {
        self.page_in(name, self.locks.lock(name.key()).await).await
    }

    /// One that is resident.
    pub(crate) fn get(&self, name: &Name) -> Result<Option<Entry>> {
        let (directory, hash) = name.key();
        let bucket: Bucket = self.metadata.get(directory.0, hash)?.unwrap_or_default();
        Ok(bucket.0.into_iter().find(|entry| entry.name == name.bytes))
    }

    /// Saves `batch` together with a new entry for `name`, or with none.
    pub(super) fn save(&self, batch: Batch, name: &Name, entry: Option<Entry>) -> Result<()> {
        let (batch, saved) = self.stage(batch, name, entry)?;
        self.metadata.commit(batch).map(|()| saved())
    }

    /// Adds that change to `batch`. The caller saves it before it waits, and then calls the closure.
    pub(super) fn stage(
        &self,
        batch: Batch,
        name: &Name,
        entry: Option<Entry>,
    ) -> Result<(Batch, impl FnOnce())> {
        let batch = match entry {
            None if is_imported(name.directory) => settled::add(&self.metadata, batch, name, None)?,
            _ => batch,
        };
        let entry = entry.map(|entry| Entry { stamp: self.rpc.clock().tick(), ..entry });
        let (batch, saved) = self.stage_unstamped(batch, name, entry)?;
        Ok((batch, move || {
            self.shards.note_change(name.directory);
            saved();
        }))
    }

    /// As [`Entries::stage`], for an entry that counts as there from the start.
    pub(super) fn stage_unstamped(
        &self,
        mut batch: Batch,
        name: &Name,
        entry: Option<Entry>,
    ) -> Result<(Batch, impl FnOnce())> {
        let (directory, hash) = name.key();
        let mut bucket: Bucket = self.metadata.get(directory.0, hash)?.unwrap_or_default();
        let old = bucket.0.extract_if(.., |old| old.name == name.bytes).next();
        let [before, after] =
            [&old, &entry].map(|it| u32::from(it.as_ref().is_some_and(Entry::is_directory)));
        if before != after {
            let count =
                Subdirectories((self.subdirectories(directory)? + after).saturating_sub(before));
            batch = batch.set(directory.0, 0, Some(&count).filter(|count| count.0 > 0));
        }
        let added = entry.as_ref().map(Binding::of);
        bucket.0.extend(entry);
        let saved = move || {
            if let Some(added) = added.filter(|added| added.ino.partition() == self.rpc.partition())
            {
                self.metadata.dentries().note((directory, hash), added.ino);
            }
            self.count.add(added.is_some().into());
            self.count.subtract(old.is_some().into());

            self.changes.log_name(name, added);
        };
        Ok((
            batch.set(directory.0, hash, Some(&bucket).filter(|bucket| !bucket.0.is_empty())),
            saved,
        ))
    }

    fn subdirectories(&self, directory: Ino) -> Result<u32> {
        Ok(self.metadata.get::<Subdirectories>(directory.0, 0)?.unwrap_or_default().0)
    }

    async fn poll_shard(&self, PollShard { directory, dismiss }: PollShard) -> Result<Polled> {
        let _resident = self.metadata.page_in([Table::Shard.at(directory.0, 0)]).await?;
        let entries = Table::Entry.under(directory.0, 0);
        ensure(!dismiss || !self.metadata.has_any(entries).await?, Errno::ENOTEMPTY)?;
        let changed_ns = self.shards.poll(directory, dismiss);
        Ok(Polled { subdirectories: self.subdirectories(directory)?, changed_ns })
    }

    /// A page of a shard, and the cursor of the next if there may be one. `show` gets each entry
    /// with the cursor that follows it.
    async fn list<T>(
        &self,
        directory: Ino,
        cursor: u64,
        limit: u32,
        show: impl Fn(Entry, u64) -> T + Copy,
    ) -> Result<(Vec<T>, Option<u64>)> {
        let limit = limit.clamp(1, PAGE_ENTRIES_MAX) as usize;
        let is_in_it = |name: &Name| name.directory == directory;
        let buckets = loop {
            self.intents.outwait(is_in_it).await?;
            let buckets = self.metadata.scan::<Bucket>(directory.0, cursor, limit).await?;
            if !self.intents.has_untried(is_in_it) {
                break buckets;
            }
        };
        let next = buckets.get(limit - 1).map(|(hash, _)| hash + 1);
        let shown = buckets.into_iter().flat_map(|(hash, bucket)| {
            bucket.0.into_iter().map(move |entry| show(entry, hash + 1))
        });
        Ok((shown.collect(), next))
    }
}
