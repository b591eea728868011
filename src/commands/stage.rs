//! `mayfly stage-in`, `stage-out` and `drain`: copies on request, while an instance runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use mayfly_daemon::control::{NodeStatus, Request, Verb};
use mayfly_staging::Outcome;

use crate::host::storage;
use crate::instance::{Instance, Transfers, staging};
use crate::monitor::table::drain_line;
use crate::ui::options::{S3Options, Selection};
use crate::ui::output;

/// Make PATH a writable copy of SOURCE
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly stage-in --name work /lustre/imagenet data")]
pub(super) struct StageIn {
    /// A file, a folder or s3://bucket/prefix
    source: OsString,
    /// Relative to the mount, or absolute inside it
    path: OsString,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    s3: S3Options,
}

impl StageIn {
    pub(super) fn run(self) -> Result<()> {
        let instance = Instance::find(self.selection.name.as_deref())?;
        let transfers = one(&instance, Verb::StageIn, &[self.source, self.path], &self.s3, None)?;
        staging::copy_in(&instance, &transfers, &mut || Ok(()))
    }
}

/// Make DEST a verified copy of PATH. A second run copies only what is missing or has changed
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly stage-out --name work ckpt /lustre/run7 --manifest run7.sha256")]
pub(super) struct StageOut {
    /// Relative to the mount, or absolute inside it
    path: OsString,
    /// A file, a folder or s3://bucket/prefix
    dest: OsString,
    #[command(flatten)]
    selection: Selection,
    /// Write sizes and digests to FILE, for `sha256sum --check`
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    #[command(flatten)]
    s3: S3Options,
}

impl StageOut {
    pub(super) fn run(self) -> Result<()> {
        let instance = Instance::find(self.selection.name.as_deref())?;
        let words = [self.path, self.dest];
        let transfers = one(&instance, Verb::StageOut, &words, &self.s3, self.manifest.as_deref())?;
        staging::verdict(&staging::copy_all_out(&instance, &transfers, false, &mut || Ok(()))?)
    }
}

/// One checked transfer.
fn one(
    instance: &Instance,
    verb: Verb,
    words: &[OsString; 2],
    s3: &S3Options,
    manifest: Option<&Path>,
) -> Result<Transfers> {
    let base = storage::working_directory()?;
    let mut mounts = vec![instance.spec().mount.as_path()];
    mounts.extend(instance.local_nodes().iter().map(|node| node.mount.as_path()));
    let mut transfers = Transfers::empty(s3, manifest, &base);
    transfers.inherit_s3(&instance.spec().transfers);
    transfers.add(verb, words, &base, &mounts)?;
    transfers.check_on_request(&instance.spec().instance_paths())?;
    Ok(transfers)
}

/// Show how far the drains have come, or wait for them
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly run --drain ckpt /lustre/run7 -- sh -c 'python train.py && mayfly drain --wait'")]
pub(super) struct Drain {
    #[command(flatten)]
    selection: Selection,
    /// Return when every finished file is safe at its destination
    #[arg(long)]
    wait: bool,
}

impl Drain {
    pub(super) fn run(self) -> Result<()> {
        let instance = Instance::find(self.selection.name.as_deref())?;
        if self.wait {
            let outcome: Outcome = instance.ask(&Request::WaitForDrains)?;
            staging::warnings(&outcome).iter().for_each(output::say);
            ensure!(outcome.is_complete(), "the drain failed: {}", staging::shortfall(&outcome));
            return Ok(());
        }
        let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
        let lines: String = nodes
            .iter()
            .flat_map(|node| &node.staging.drains)
            .map(|it| drain_line(it) + "\n")
            .collect();
        Ok(output::print(if lines.is_empty() { "no drain is running\n" } else { &lines })?)
    }
}
