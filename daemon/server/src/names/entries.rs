//! The records of directory entries, the lock on each name, and listings.

use std::rc::Rc;

use mayfly_base::{Counter, KeyedLock, Result, ensure};
use mayfly_cluster::is_imported;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use super::settled;
use super::shards::Shards;
use crate::api::{Binding, Entry, ListBindings, ListShard, Listed, Name, PollShard, Polled};
use crate::change_log::ChangeLog;
use crate::intents::Intents;
use crate::routes::Routes;

const PAGE_ENTRIES_MAX: u32 = 1024;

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
    pub(crate) locks: KeyedLock<(Ino, u64)>,
    count: Counter,
}

impl Entries {
    pub(crate) fn load(
        routes: &Routes,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        changes: &Rc<ChangeLog>,
        intents: &Rc<Intents>,
        shards: Shards,
    ) -> Result<Rc<Entries>> {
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
        metadata.visit((0, 0), |_, bucket: Bucket| {
            // A follower does not keep count.
            this.count.add(bucket.0.len() as u64 * u64::from(routes.is_primary));
            routes.is_primary
        })?;
        routes.add(&this, async |this, call, _| this.poll_shard(call));
        routes.add_for_both(&this, async |this, ListShard { directory, cursor, limit }, _| {
            this.outwait_intents(directory).await?;
            let listed = |Entry { name, ino, mode, .. }, cursor| Listed { name, ino, mode, cursor };
            this.list(directory, cursor, limit, listed).map(|(names, next)| (names, next.is_none()))
        });
        routes.add_for_both(&this, async |this, ListBindings { directory, cursor, limit }, _| {
            this.outwait_intents(directory).await?;
            this.list(directory, cursor, limit, |entry, _| {
                (entry.name.clone(), Binding::of(&entry))
            })
        });
        Ok(this)
    }

    async fn outwait_intents(&self, directory: Ino) -> Result<()> {
        self.intents.outwait(|name| name.directory == directory).await
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.get()
    }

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

    fn poll_shard(&self, PollShard { directory, dismiss }: PollShard) -> Result<Polled> {
        ensure(
            !dismiss || self.metadata.scan::<Bucket>(directory.0, 0, 1)?.is_empty(),
            Errno::ENOTEMPTY,
        )?;
        let changed_ns = self.shards.poll(directory, dismiss);
        Ok(Polled { subdirectories: self.subdirectories(directory)?, changed_ns })
    }

    /// A page of a shard, and the cursor of the next if there may be one. `show` gets each entry
    /// with the cursor that follows it.
    fn list<T>(
        &self,
        directory: Ino,
        cursor: u64,
        limit: u32,
        show: impl Fn(Entry, u64) -> T + Copy,
    ) -> Result<(Vec<T>, Option<u64>)> {
        let limit = limit.clamp(1, PAGE_ENTRIES_MAX) as usize;
        let buckets = self.metadata.scan::<Bucket>(directory.0, cursor, limit)?;
        let next = buckets.get(limit - 1).map(|(hash, _)| hash + 1);
        let shown = buckets.into_iter().flat_map(|(hash, bucket)| {
            bucket.0.into_iter().map(move |entry| show(entry, hash + 1))
        });
        Ok((shown.collect(), next))
    }
}
