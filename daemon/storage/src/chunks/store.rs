//! Puts the parts of the chunk store together.

use std::rc::{Rc, Weak};

use mayfly_base::Result;

use super::allocator::Allocator;
use super::cached::CachedBlocks;
use super::client::{ChunkClient, ClientSlot};
use super::dataset::DatasetChunks;
use super::drives::Drives;
use super::files::BackingFiles;
use super::mapped::MappedFiles;
use super::space::{Limits, Space};
use super::stored::StoredChunks;
use super::writer::ChunkWriter;
use crate::device::Device;
use crate::metadata::MetadataStore;

pub struct ChunkStore {
    pub drives: Rc<Drives>,
    pub files: Rc<BackingFiles>,
    pub space: Rc<Space>,
    /// The chunks that this node owns, or keeps as a replica.
    pub stored: Rc<StoredChunks>,
    /// Changes the chunks that this node owns.
    pub writer: ChunkWriter,
    pub cached: Rc<CachedBlocks>,
    pub datasets: Rc<DatasetChunks>,
    pub mapped: MappedFiles,
    client: ClientSlot,
}

impl ChunkStore {
    /// Opens what is on `devices`, and mends a write that a kill has torn.
    pub fn open(
        devices: Vec<Rc<dyn Device>>,
        metadata: &Rc<MetadataStore>,
        limits: Limits,
    ) -> Result<ChunkStore> {
        let (client, drives) = (ClientSlot::default(), Rc::new(Drives::open(devices)?));
        let files = Rc::new(BackingFiles::new(&drives, limits.open_files, &client)?);
        let space = Rc::new(Space::new(&drives, &files, limits));
        let datasets = Rc::new(DatasetChunks::load(metadata, &files, &space, &client)?);
        let allocator = Allocator::new(&space, &datasets, &client);
        let stored = Rc::new(StoredChunks::load(metadata, &files, &allocator, &client)?);
        let cached = Rc::new(CachedBlocks::new(&files, &allocator, &stored, &datasets));
        let writer = ChunkWriter::new(metadata, &files, &stored, &cached, &client);
        let mapped = MappedFiles::load(&files, &allocator)?;
        Ok(ChunkStore { drives, files, space, stored, writer, cached, datasets, mapped, client })
    }

    pub fn attach(&self, client: Weak<dyn ChunkClient>) {
        self.client.set(client);
    }
}
