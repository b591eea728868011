//! Attaches datasets, and answers the file system for what is in them.

use anyhow::{bail, ensure};
use bytes::Bytes;
use futures::future::LocalBoxFuture;
use mayfly_base::{Error, Result, assemble};
use mayfly_protocol::layout::in_place;
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_rpc::Router;
use mayfly_server::api::{Blocks, Described, Inode, Name, ReadStub};
use mayfly_storage::chunks::{BlockRange, Checksummed, ChunkStore};
use mayfly_storage::metadata::MetadataStore;
use mayfly_vfs::{BufferSource, DatasetSource, NewInode, Page};
use std::cell::OnceCell;
use std::rc::{Rc, Weak};

use super::catalog::Catalog;
use super::chunks::ChunkLoader;
use super::item::Item;
use super::listing::Listings;
use super::meter::SourceMeter;
use super::preload::Preloader;
use super::source::{Dataset, DatasetSpec};
use super::versions::SourceReader;
use crate::external::{Dir, Source};
use crate::job::Jobs;
use crate::location::{Location, Options};
use crate::mount::Mount;
use crate::paths::split;
use crate::saved;
use crate::settings::Settings;

pub(crate) struct Datasets {
    mount: Rc<Mount>,
    settings: Rc<Settings>,
    catalog: Rc<Catalog>,
    listings: Rc<Listings>,
    reader: Rc<SourceReader>,
    loader: Rc<ChunkLoader>,
    preloader: Rc<Preloader>,
    buffers: OnceCell<Weak<dyn BufferSource>>,
}

impl Datasets {
    /// Adds the handlers, and attaches again what was attached before a restart.
    pub(crate) fn load(
        router: &Router,
        mount: &Rc<Mount>,
        jobs: &Rc<Jobs>,
        settings: &Rc<Settings>,
        metadata: &Rc<MetadataStore>,
        chunks: &Rc<ChunkStore>,
    ) -> Result<Rc<Datasets>> {
        let catalog = Catalog::serve(router, &mount.rpc, metadata);
        let listings = Listings::serve(router, &catalog);
        let reader = SourceReader::serve(router, &catalog);
        let loader = ChunkLoader::serve(router, &catalog, &reader, &mount.vfs, chunks);
        let preloader = Preloader::serve(router, jobs, &listings, &loader);
        let this = Rc::new(assemble!(Datasets {
            mount,
            settings,
            catalog,
            listings,
            reader,
            loader, preloader; buffers }));
        router.add(&this, async |this, call, _| this.read_stub(call).await);
        router.add(&this, async |this, spec, _| this.attach_here(spec).await);
        mount.vfs.set_dataset_source(Rc::<Datasets>::downgrade(&this));
        for spec in saved::load(metadata, saved::List::Datasets)? {
            this.add(spec, None);
        }
        Ok(this)
    }

    /// What this node has read from sources.
    pub(crate) fn meter(&self) -> &SourceMeter {
        &self.reader.meter
    }

    pub(crate) fn get(&self, id: Ino) -> Result<Rc<Dataset>> {
        self.catalog.dataset(id)
    }

    pub(crate) fn find_buffer(&self, is_it: impl Fn(&DatasetSpec) -> bool) -> Option<Rc<Dataset>> {
        self.catalog.find_buffer(is_it)
    }

    /// Has `buffers` serve the buffers that are attached, now or later.
    pub(crate) fn set_buffer_source(&self, buffers: Weak<dyn BufferSource>) {
        for dataset in self.catalog.attached.borrow().iter().filter(|it| it.spec.is_buffer) {
            self.mount.vfs.attach_buffer(buffers.clone(), dataset.spec.ancestors.clone());
        }
        _ = self.buffers.set(buffers);
    }

    async fn read_stub(&self, ReadStub { stub, range }: ReadStub) -> Result<Blocks> {
        let (ino, _) = self.catalog.adopt_item(Item::of_stub(stub)).await?;
        let bytes = self.loader.fetch(&BlockRange { ino, ..range }).await?;
        Ok(Checksummed { sums: Vec::new(), bytes }.into())
    }

    pub(crate) async fn attach(
        &self,
        source: &Location,
        path: &[u8],
        options: &Options,
    ) -> anyhow::Result<()> {
        ensure!(!path.is_empty(), "a dataset needs a name in the mount");
        let Source { address, file, stat, .. } =
            Source::find(source, options, &self.settings.secret).await?;
        ensure!(
            matches!(stat.kind(), Kind::Directory | Kind::File),
            "it is neither a file nor a folder"
        );
        let (id, name, ancestors) = self.make_cover(path, stat.kind()).await?;
        let spec = DatasetSpec {
            id,
            name,
            ancestors,
            path: path.into(),
            address,
            file,
            stat,
            is_buffer: false,
        };
        self.mount.rpc.tell_members(spec).await?;
        let dataset = self.catalog.dataset(id)?;
        tokio::task::spawn_local(self.preloader.clone().run(dataset, self.settings.secret));
        Ok(())
    }

    /// Makes what the dataset will cover, so that its name shows in its parent's listing.
    async fn make_cover(&self, path: &[u8], kind: Kind) -> anyhow::Result<(Ino, Name, Vec<Inode>)> {
        let (mount, (above, name)) = (&self.mount, split(path));
        let (directory, ancestors) = mount.make_ancestors(above).await?;
        let mode = if kind == Kind::Directory { libc::S_IFDIR } else { libc::S_IFREG };
        match mount
            .vfs
            .names
            .make(&mount.caller(), directory, name, NewInode { mode, ..NewInode::default() })
            .await
        {
            // A buffer has it from the same source, or lies in it.
            Err(error) if error.errno == Errno::EEXIST && in_place(path).is_some() => Ok((
                mount.lookup(directory, name).await?.ino,
                Name::new(directory, name),
                ancestors,
            )),
            Err(error) if error.errno == Errno::EEXIST => {
                bail!("that path is in use; give the dataset one of its own")
            }
            made => Ok((made?.ino, Name::new(directory, name), ancestors)),
        }
    }

    async fn attach_here(&self, mut spec: DatasetSpec) -> Result<()> {
        let top = match spec.address.open(&self.settings.secret).await {
            // Write-back makes a buffer's source when the job does.
            Err(_) if spec.is_missing_buffer() => None,
            top => Some(top.map_err(|error| {
                Error::io(format!(
                    "node {} cannot open it: {error}; use --stage-in for what only one node sees",
                    self.mount.rpc.rank()
                ))
            })?),
        };
        spec.address.set_sentinel(None);
        // A rescue attaches a buffer again, with its own keys.
        self.catalog.attached.borrow_mut().retain(|it| !(spec.is_buffer && it.spec.id == spec.id));
        if self.catalog.dataset(spec.id).is_err() {
            self.add(spec, top);
        }
        saved::store(&self.catalog.metadata, saved::List::Datasets, &self.specs())
    }

    pub(crate) fn specs(&self) -> Vec<DatasetSpec> {
        self.catalog.attached.borrow().iter().map(|it| it.spec.clone()).collect()
    }

    /// Attaches what other nodes have, and this one has missed.
    pub(crate) fn catch_up(&self, specs: Vec<DatasetSpec>) -> Result<()> {
        for spec in specs.into_iter().filter(|spec| self.catalog.dataset(spec.id).is_err()) {
            self.add(spec, None);
        }
        saved::store(&self.catalog.metadata, saved::List::Datasets, &self.specs())
    }

    fn add(&self, spec: DatasetSpec, top: Option<Dir>) {
        if !spec.is_buffer {
            self.mount.cover(&spec.name, &spec.ancestors);
        } else if let Some(buffers) = self.buffers.get() {
            self.mount.vfs.attach_buffer(buffers.clone(), spec.ancestors.clone());
        }
        if spec.is_missing_buffer() {
            self.mount.vfs.await_buffer(spec.name.clone());
        }
        if let Some(real) = in_place(split(&spec.path).0) {
            self.mount.vfs.add_exit(spec.name.directory, real.into());
        }
        let dataset = Dataset::new(spec, top, &self.mount, self.settings.secret);
        self.catalog.attached.borrow_mut().push(Rc::new(dataset));
    }
}

impl DatasetSource for Datasets {
    fn lookup(self: Rc<Self>, name: Name) -> LocalBoxFuture<'static, Result<Described>> {
        Box::pin(async move { self.catalog.lookup(name).await })
    }

    fn graft<'a>(&'a self, name: &'a Name) -> LocalBoxFuture<'a, Option<Name>> {
        Box::pin(self.catalog.graft(name))
    }

    fn describe(&self, ino: Ino) -> LocalBoxFuture<'_, Result<Described>> {
        Box::pin(self.catalog.describe(ino))
    }

    fn list(self: Rc<Self>, directory: Ino, cursor: u64) -> LocalBoxFuture<'static, Result<Page>> {
        Box::pin(async move { self.listings.list(directory, cursor).await })
    }

    fn fetch(self: Rc<Self>, range: BlockRange) -> LocalBoxFuture<'static, Result<Bytes>> {
        Box::pin(async move { self.loader.fetch(&range).await })
    }
}
