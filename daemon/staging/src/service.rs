//! Puts the parts together, and takes the daemon's requests.
//!
//! Paths are from the top of the mount. Dropping the future of a copy cancels it.

use std::ffi::OsStr;
use std::rc::Rc;

use anyhow::Context;
use mayfly_base::{Result, assemble};
use mayfly_rpc::Router;
use mayfly_server::{ChangeSignal, Dependencies};
use mayfly_vfs::Vfs;

use crate::buffer::Buffers;
use crate::catch_up::CatchUp;
use crate::dataset::Datasets;
use crate::instance_paths::InstancePaths;
use crate::job::Jobs;
use crate::location::{Location, Options};
use crate::mount::Mount;
use crate::report::{Outcome, Progress, Status, printable, shown};
use crate::settings::Settings;
use crate::stage_in::StageIn;
use crate::unpack;
use crate::writeback::{Drains, Exporter, StageOut, WriteBacks, check_conflicts};

pub struct Staging {
    mount: Rc<Mount>,
    stage_in: Rc<StageIn>,
    stage_out: StageOut,
    drains: Rc<Drains>,
    datasets: Rc<Datasets>,
    buffers: Rc<Buffers>,
    catch_up: Rc<CatchUp>,
    settings: Rc<Settings>,
}

impl Staging {
    /// Adds the handlers, and takes up the datasets and drains of a daemon that was killed here.
    pub fn load(
        router: &Rc<Router>,
        dependencies: &Dependencies,
        vfs: &Rc<Vfs>,
        changes: ChangeSignal,
        settings: Settings,
    ) -> Result<Staging> {
        let Dependencies { rpc, metadata, chunks, memory_bytes, .. } = dependencies;
        let (mount, settings) = (Rc::new(Mount::new(vfs, rpc, chunks)), Rc::new(settings));
        let jobs = Jobs::serve(router, rpc, &settings, *memory_bytes);
        let write_backs = assemble!(WriteBacks { mount, metadata, jobs, settings, memory_bytes });
        Exporter::serve(router, &mount, &jobs);

        let drains = Drains::serve(router, &write_backs, changes)?;
        let datasets = Datasets::load(router, &mount, &jobs, &settings, metadata, chunks)?;
        Ok(Staging {
            stage_in: StageIn::serve(router, &mount, &jobs, &settings),
            stage_out: StageOut::new(write_backs),
            buffers: Buffers::serve(router, &mount, &settings, &datasets, &drains),
            catch_up: assemble!(CatchUp { rpc, datasets, drains }).serve(router),
            drains,
            datasets,
            mount,
            settings,
        })
    }

    pub fn set_paths(&self, paths: InstancePaths) {
        self.mount.set_paths(paths);
    }

    /// Learns from another node what has been attached or drained while this one was out.
    pub async fn catch_up(&self) {
        self.catch_up.run().await
    }

    pub fn status(&self) -> Status {
        let meter = self.datasets.meter();
        Status {
            dataset_source_bytes: meter.bytes.get(),
            dataset_source_files: meter.files.get(),
            dataset_source_seconds: meter.busy.get().as_secs_f64(),
            drains: self.drains.status(),
        }
    }

    /// Makes `path` a writable copy of `source`.
    pub async fn stage_in(
        &self,
        source: &Location,
        path: &[u8],
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        conclude(self.stage_in.run(source, path, options, progress).await)
    }

    /// Shows `source` at `path`, at once and on every node.
    pub async fn attach_dataset(
        &self,
        source: &Location,
        path: &[u8],
        options: &Options,
    ) -> anyhow::Result<()> {
        let attached = self.datasets.attach(source, path, options).await;
        attached.with_context(|| format!("cannot show {source} at {}", shown(path)))
    }

    /// Fills `path` with what is in an archive.
    pub async fn unpack(
        &self,
        archive: &Location,
        path: &[u8],
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        conclude(unpack::run(&self.mount, &self.settings, archive, path, options, progress).await)
    }

    /// Shows `source` at `path` for reading and writing, and from now on writes changes back.
    pub async fn attach_buffer(
        &self,
        source: &Location,
        path: &[u8],
        options: &Options,
    ) -> anyhow::Result<()> {
        let attached = self.buffers.attach(source, path, options).await;
        attached.with_context(|| format!("cannot show {source} at {}", shown(path)))
    }

    /// As [`Staging::finish_drain`], for a buffer.
    pub async fn finish_buffer(
        &self,
        path: &[u8],
        source: &Location,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        conclude(self.buffers.finish(path, source, options, progress).await)
    }

    /// Refuses a copy of `path` of which any part would land in the mount, in scratch, or on a file
    /// that an earlier one of the job's transfers writes.
    pub async fn check_conflicts(
        &self,
        path: &[u8],
        to: &Location,
        manifest: Option<&OsStr>,
    ) -> anyhow::Result<()> {
        check_conflicts(&self.mount, path, to, manifest).await
    }

    /// Makes `to` a copy of `path`.
    pub async fn stage_out(
        &self,
        path: &[u8],
        to: &Location,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        conclude(self.stage_out.run(path, to, options, progress).await)
    }

    /// From now on, copies each finished file below `path`, which need not exist yet.
    pub async fn start_drain(
        &self,
        path: &[u8],
        to: &Location,
        options: &Options,
    ) -> anyhow::Result<()> {
        let started = self.drains.start(path, to, options, None).await;
        started.with_context(|| format!("cannot drain {} to {to}", printable(path)))
    }

    /// Returns once every file that was finished before the call is safe, or has failed.
    pub async fn wait_for_drains(&self) -> Outcome {
        self.drains.wait().await
    }

    /// Stops a drain, and copies all that is left. It can be repeated, and needs no running drain.
    pub async fn finish_drain(
        &self,
        path: &[u8],
        to: &Location,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        conclude(self.drains.finish(path, to, options, None, progress).await)
    }
}

fn conclude(result: anyhow::Result<Outcome>) -> Outcome {
    let mut outcome = result.unwrap_or_else(Outcome::refused);
    outcome.failed.sort();
    outcome
}
