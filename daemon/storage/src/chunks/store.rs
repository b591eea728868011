//! Puts the parts of the chunk store together, and opens and removes the copies of partitions.

use std::rc::{Rc, Weak};

use mayfly_base::{Counter, Result};
use mayfly_cluster::CopyId;
use mayfly_protocol::{Ino, Partition};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::task::yield_now;

use super::allocator::Allocator;
use super::cached::CachedBlocks;
use super::client::{ChunkClient, ClientSlot};
use super::dataset::DatasetChunks;
use super::drives::{Drives, Place};
use super::files::{BackingFiles, FileLock};
use super::mapped::MappedFiles;
use super::native::NativeChunks;
use super::space::{Account, Limits, Role, Space};
use super::stored::StoredChunks;
use super::sums::Sums;
use super::writer::ChunkWriter;
use crate::device::Device;
use crate::metadata::{Batch, MetadataStore, Record, Table};

/// A removal gives the daemon's other work a turn after so many records or files.
const REMOVED_PER_TURN: usize = 256;

/// Under a copy's id, from before it has any other record until after its last.
#[derive(Archive, Serialize, Deserialize)]
struct CopyRecord {
    is_native: bool,
}

impl Record for CopyRecord {
    const TABLE: Table = Table::Copy;
}

pub struct ChunkStore {
    pub drives: Rc<Drives>,
    pub files: Rc<BackingFiles>,
    pub space: Rc<Space>,
    pub native: Rc<NativeChunks>,
    pub cached: Rc<CachedBlocks>,
    pub datasets: Rc<DatasetChunks>,
    pub mapped: MappedFiles,
    metadata: Rc<MetadataStore>,
    allocator: Allocator,
    client: ClientSlot,
}

impl ChunkStore {
    /// Opens what is on `devices`. `metadata` has the node's own records.
    pub fn open(
        devices: Vec<Rc<dyn Device>>,
        metadata: &Rc<MetadataStore>,
        limits: Limits,
    ) -> Result<ChunkStore> {
        let (client, drives) = (ClientSlot::default(), Rc::new(Drives::open(devices, metadata)?));
        let files = Rc::new(BackingFiles::new(&drives, limits.open_files, &client)?);
        let space = Rc::new(Space::new(&drives, &files, limits));
        let datasets = Rc::new(DatasetChunks::load(metadata, &files, &space, &client)?);
        let allocator = Allocator::new(&space, &datasets, &client);
        let native = Rc::new(NativeChunks::new(limits));
        let cached = Rc::new(CachedBlocks::new(&files, &allocator, &native, &datasets));
        let (mapped, metadata) = (MappedFiles::load(&files, &allocator)?, metadata.clone());
        Ok(ChunkStore {
            drives,
            files,
            space,
            native,
            cached,
            datasets,
            mapped,
            metadata,
            allocator,
            client,
        })
    }

    pub fn attach(&self, client: Weak<dyn ChunkClient>) {
        self.client.set(client);
    }

    /// Opens or begins a copy of a partition. A native one has its chunks in the backing files.
    pub fn open_copy(
        &self,
        partition: Partition,
        id: CopyId,
        role: Role,
        is_native: bool,
    ) -> Result<Rc<StoredChunks>> {
        self.metadata.commit(Batch::default().put(id.0.into(), 0, &CopyRecord { is_native }))?;
        let place = if is_native { Place::Backing } else { Place::Copy(id) };
        let stored =
            self.stored(Rc::new(self.metadata.of_copy(id)?), place, partition, role).load()?;
        self.space.accounts.borrow_mut().insert(id, stored.account.clone());
        if is_native {
            self.native.by_partition.borrow_mut().insert(partition, stored.clone());
        }
        Ok(stored)
    }

    fn stored(
        &self,
        metadata: Rc<MetadataStore>,
        place: Place,
        partition: Partition,
        role: Role,
    ) -> StoredChunks {
        let account = Rc::new(Account { partition, role: role.into(), bytes: Counter::default() });
        let client =
            if place == Place::Backing { self.client.clone() } else { ClientSlot::default() };
        let (files, allocator) = (self.files.clone(), self.allocator.clone());
        StoredChunks { metadata, place, account, files, allocator, client }
    }

    pub fn writer(&self, stored: &Rc<StoredChunks>) -> ChunkWriter {
        ChunkWriter::new(stored, &self.cached)
    }

    /// Truncates a backing file for which this node has no native partition.
    pub async fn truncate_cached(&self, lock: &FileLock, size: u64) -> Result<()> {
        let none = self.stored(
            self.metadata.clone(),
            Place::Backing,
            lock.key().1.partition(),
            Role::Extra,
        );
        let writer = self.writer(&Rc::new(none));
        writer.begin_truncate(lock, size).await?;
        writer.finish_truncate(lock, size).await
    }

    /// Nothing reads or changes the copy from now on. It keeps its space until it is removed.
    pub fn close_copy(&self, stored: &StoredChunks) {
        stored.metadata.close();
        stored.account.role.set(Role::Extra);
        if stored.place == Place::Backing {
            self.native.by_partition.borrow_mut().remove(&stored.account.partition);
        }
    }

    /// All that have been opened here, and not removed.
    pub fn copies(&self) -> Result<Vec<CopyId>> {
        Ok(self
            .metadata
            .all::<CopyRecord>()?
            .into_iter()
            .map(|(key, _)| CopyId(key.major as u32))
            .collect())
    }

    /// Frees all of a copy that is not open.
    pub async fn remove_copy(&self, id: CopyId) -> Result<()> {
        let Some(CopyRecord { is_native }) = self.metadata.get(id.0.into(), 0)? else {
            return Ok(());
        };
        let records = self.metadata.of_copy(id)?;
        if is_native {
            let mut next = Some((0, 0));
            while let Some(from) = next {
                let page;
                (page, next) = records.page::<Sums>(from, REMOVED_PER_TURN).await?;
                for (key, _) in page {
                    self.remove_native(Ino(key.major), key.minor).await;
                }
                yield_now().await;
            }
            // A write that has failed leaves a file and no record.
            for ino in self.files.list_files(Place::Backing).await? {
                let _lock = self.files.lock(Place::Backing, ino).await;
                if !self.cached.stores_any(ino).await && !self.client.get().holds(ino) {
                    self.files.remove(Place::Backing, ino).await;
                }
                yield_now().await;
            }
        } else {
            for (count, ino) in (1..).zip(self.files.list_files(Place::Copy(id)).await?) {
                self.files.remove_large(Place::Copy(id), ino).await;
                if count % REMOVED_PER_TURN == 0 {
                    yield_now().await;
                }
            }
        }
        while records.erase(REMOVED_PER_TURN).await? {
            yield_now().await;
        }
        self.space.accounts.borrow_mut().remove(&id);
        self.metadata.commit(Batch::default().delete::<CopyRecord>(id.0.into(), 0))
    }

    /// A chunk that a program has mapped stays, and is refilled as a cached one.
    async fn remove_native(&self, ino: Ino, chunk: u64) {
        let (_lock, client) = (self.files.lock(Place::Backing, ino).await, self.client.get());
        if !client.holds(ino) {
            self.files.remove_large(Place::Backing, ino).await;
        } else if client.release_chunk(ino, chunk, false) {
            self.cached.evict(ino, vec![chunk]);
        }
    }
}
