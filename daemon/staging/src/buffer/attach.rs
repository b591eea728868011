//! Attaches buffers, and answers the file system for their sources.

use std::io::ErrorKind;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use futures::future::LocalBoxFuture;
use mayfly_base::{Result, assemble};
use mayfly_protocol::layout::in_place;
use mayfly_protocol::{Ino, Kind};
use mayfly_rpc::Router;
use mayfly_server::api::{Name, Stub};
use mayfly_vfs::BufferSource;
use xxhash_rust::xxh3::xxh3_64;

use super::import::Importer;
use crate::dataset::{DatasetSpec, Datasets};
use crate::external::{Dir, DirAddress, PosixDir, Stat, blocking};
use crate::location::{Location, Options};
use crate::mount::Mount;
use crate::paths::{as_path, split};
use crate::report::{Outcome, Progress};
use crate::settings::Settings;
use crate::writeback::{BufferTop, Drains};

pub(crate) struct Buffers {
    mount: Rc<Mount>,
    settings: Rc<Settings>,
    datasets: Rc<Datasets>,
    drains: Rc<Drains>,
    importer: Rc<Importer>,
}

impl Buffers {
    pub(crate) fn serve(
        router: &Router,
        mount: &Rc<Mount>,
        settings: &Rc<Settings>,
        datasets: &Rc<Datasets>,
        drains: &Rc<Drains>,
    ) -> Rc<Buffers> {
        let importer = Importer::serve(router, &mount.rpc, datasets);
        let this = Rc::new(assemble!(Buffers { mount, settings, datasets, drains, importer }));
        if !settings.is_rescue {
            datasets.set_buffer_source(Rc::<Buffers>::downgrade(&this));
        }
        this
    }

    pub(crate) async fn attach(
        &self,
        source: &Location,
        path: &[u8],
        options: &Options,
    ) -> anyhow::Result<()> {
        ensure!(!path.is_empty(), "a buffer needs a name in the mount");
        let (address, stat) = self.find(source, options).await?;
        let (above, name) = split(path);
        let (directory, ancestors) = self.mount.make_ancestors(above).await?;
        if self.mount.find(directory, name).await?.is_some() {
            bail!("that path is in use; give the buffer one of its own");
        }
        let spec = DatasetSpec {
            id: Ino(xxh3_64(path)),
            name: Name::new(directory, name),
            ancestors,
            path: path.into(),
            address,
            file: None,
            stat: stat.clone().unwrap_or_default(),
            is_buffer: true,
        };
        let rpc = &self.mount.rpc;
        rpc.tell_members(spec.clone()).await?;
        match stat {
            Some(stat) => {
                let stub = Stub { buffer: spec.id, path: Vec::new(), stat };
                self.importer.import(spec.name.clone(), stub, Vec::new()).await?
            }
            None => match in_place(above).map(<[u8]>::to_vec) {
                // Programs find it missing, as they would without Mayfly. But the kernel must be able
                // to lead them to its name.
                Some(above) => blocking(move || std::fs::create_dir_all(as_path(&above))).await?,
                None => _ = self.mount.make_directory(directory, name).await?,
            },
        }
        self.drains.start(path, source, options, Some(top_of(&spec))).await
    }

    /// The source's address, and its attributes unless it is missing. A prefix in S3 never is.
    async fn find(
        &self,
        source: &Location,
        options: &Options,
    ) -> anyhow::Result<(DirAddress, Option<Stat>)> {
        let address = DirAddress::of(source, options, &self.settings.secret).await?;
        let stat = match address.open(&self.settings.secret).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) if error.kind() == ErrorKind::NotADirectory => bail!("it is not a folder"),
            Err(error) => return Err(error.into()),
            Ok(Dir::Posix(top)) => blocking(move || PosixDir::stat_as_own(&top, b".")).await?,
            Ok(top) => Some(
                top.stat(b"")
                    .await?
                    .unwrap_or(Stat { mode: libc::S_IFDIR | 0o755, ..Stat::default() }),
            ),
        };
        ensure!(stat.as_ref().is_none_or(|it| it.kind() == Kind::Directory), "it is not a folder");
        Ok((address, stat))
    }

    /// Stops the buffer's drain, and writes back all that is left.
    pub(crate) async fn finish(
        &self,
        path: &[u8],
        source: &Location,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> anyhow::Result<Outcome> {
        let mut spec = self
            .datasets
            .find_buffer(|it| it.path == path)
            .context("there is no buffer at that path")?
            .spec
            .clone();
        if self.settings.is_rescue {
            // A stub that was renamed may have to be read. A node that is missing reads none.
            spec.address = DirAddress::of(source, options, &self.settings.secret).await?;
            _ = self.mount.rpc.tell_members(spec.clone()).await;
        }
        self.drains.finish(path, source, options, Some(top_of(&spec)), progress).await
    }
}

fn top_of(spec: &DatasetSpec) -> BufferTop {
    BufferTop { id: spec.id, name: spec.name.clone() }
}

impl BufferSource for Buffers {
    fn import_name(
        self: Rc<Self>,
        name: Name,
        directory: Stub,
    ) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(async move { self.importer.import_name(name, &directory).await })
    }

    fn import_top(self: Rc<Self>, name: Name) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(async move { self.importer.import_top(name).await })
    }

    fn import_listing(
        self: Rc<Self>,
        directory: Ino,
        stub: Stub,
    ) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(async move { self.importer.import_listing(directory, stub).await })
    }

    fn find_rewrite(self: Rc<Self>, stub: Stub) -> LocalBoxFuture<'static, Option<Stat>> {
        Box::pin(async move { self.importer.find_rewrite(&stub).await })
    }

    fn make_space(self: Rc<Self>) -> LocalBoxFuture<'static, bool> {
        Box::pin(async move { self.drains.make_space().await })
    }
}
