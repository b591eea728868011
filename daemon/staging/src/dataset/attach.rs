//! Attaches datasets, and answers the file system for what is in them.

use anyhow::{bail, ensure};
use bytes::Bytes;
use futures::future::LocalBoxFuture;
use mayfly_base::{Error, Result, assemble};
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_rpc::Router;
use mayfly_server::api::{Described, Inode, Name};
use mayfly_storage::chunks::{BlockRange, ChunkStore};
use mayfly_storage::metadata::MetadataStore;
use mayfly_vfs::{DatasetSource, NewInode, Page};
use std::rc::Rc;

use super::catalog::Catalog;
use super::chunks::ChunkLoader;
use super::listing::Listings;
use super::preload::Preloader;
use super::source::{Dataset, DatasetSpec};
use super::versions::SourceReader;
use crate::external::{Dir, Source};
use crate::job::Jobs;
use crate::location::{Location, Options};
use crate::mount::Mount;
use crate::paths::{components, split};
use crate::saved;
use crate::settings::Settings;

const SAVED_AS: &str = "datasets";

pub(crate) struct Datasets {
    mount: Rc<Mount>,
    settings: Rc<Settings>,
    catalog: Rc<Catalog>,
    listings: Rc<Listings>,
    reader: Rc<SourceReader>,
    loader: Rc<ChunkLoader>,
    preloader: Rc<Preloader>,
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
            loader,
            preloader
        }));
        router.add(&this, async |this, spec, _| this.attach_here(spec).await);
        mount.vfs.set_dataset_source(Rc::<Datasets>::downgrade(&this));
        for spec in saved::load(&settings.scratch, SAVED_AS)? {
            this.add(spec, None);
        }
        Ok(this)
    }

    /// What this node has read from sources.
    pub(crate) fn source_bytes(&self) -> u64 {
        self.reader.bytes.get()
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
        let spec = DatasetSpec { id, name, ancestors, path: path.into(), address, file, stat };
        self.mount.rpc.call_each(self.mount.rpc.map().ranks(), spec).await?;
        let dataset = self.catalog.dataset(id)?;
        tokio::task::spawn_local(self.preloader.clone().run(dataset, self.settings.secret));
        Ok(())
    }

    /// Makes what the dataset will cover, so that its name shows in its parent's listing.
    async fn make_cover(&self, path: &[u8], kind: Kind) -> anyhow::Result<(Ino, Name, Vec<Inode>)> {
        let (mount, (above, name)) = (&self.mount, split(path));
        let mut directory = Ino::ROOT;
        let mut ancestors = vec![mount.vfs.attributes.inode(directory).await?];
        for name in components(above) {
            directory = mount.make_directory(directory, name).await?;
            ancestors.push(mount.vfs.attributes.inode(directory).await?);
        }
        let mode = if kind == Kind::Directory { libc::S_IFDIR } else { libc::S_IFREG };
        match mount
            .vfs
            .names
            .make(&mount.caller(), directory, name, NewInode { mode, ..NewInode::default() })
            .await
        {
            Err(error) if error.errno == Errno::EEXIST => {
                bail!("that path is in use; give the dataset one of its own")
            }
            made => Ok((made?.ino, Name::new(directory, name), ancestors)),
        }
    }

    async fn attach_here(&self, mut spec: DatasetSpec) -> Result<()> {
        let top = spec.address.open(&self.settings.secret).await.map_err(|error| {
            Error::io(format!(
                "node {} cannot open it: {error}; use --stage-in for what only one node sees",
                self.mount.rpc.rank()
            ))
        })?;
        spec.address.set_sentinel(None);
        if self.catalog.dataset(spec.id).is_err() {
            self.add(spec, Some(top));
        }
        let specs = Vec::from_iter(self.catalog.attached.borrow().iter().map(|it| it.spec.clone()));
        saved::store(&self.settings.scratch, SAVED_AS, &specs)
    }

    fn add(&self, spec: DatasetSpec, top: Option<Dir>) {
        self.mount.cover(&spec.name, &spec.ancestors);
        let dataset = Dataset::new(spec, top, &self.mount, self.settings.secret);
        self.catalog.attached.borrow_mut().push(Rc::new(dataset));
    }
}

impl DatasetSource for Datasets {
    fn lookup(self: Rc<Self>, name: Name) -> LocalBoxFuture<'static, Result<Described>> {
        Box::pin(async move { self.catalog.lookup(name).await })
    }

    fn describe(&self, ino: Ino) -> Result<Described> {
        self.catalog.describe(ino)
    }

    fn list(self: Rc<Self>, directory: Ino, cursor: u64) -> LocalBoxFuture<'static, Result<Page>> {
        Box::pin(async move { self.listings.list(directory, cursor).await })
    }

    fn fetch(self: Rc<Self>, range: BlockRange) -> LocalBoxFuture<'static, Result<Bytes>> {
        Box::pin(async move { self.loader.fetch(&range).await })
    }
}
