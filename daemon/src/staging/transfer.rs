//! A whole stage-in or stage-out, as its coordinator runs it: the top, the survey and the end.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::FutureExt;
use mayfly_protocol::Ino;
use tokio::time::{sleep, timeout};

use super::destination::Destination;
use super::inside::{self, Shares};
use super::inward::POOL_FULL;
use super::job::{Coordinator, Direction, Plan};
use super::manifest::Manifest;
use super::outside::{Folder, Place, Source, split};
use super::report::printable;
use super::walk::{Branch, Pass, send_batch, walk_pages};
use super::{Location, Options, Outcome, Progress, human_bytes, inward, outward};
use crate::node::Node;

/// The copy waits this long for the survey, so that most sources that cannot fit are refused
/// before anything is copied.
const SURVEY_HEAD_START: Duration = Duration::from_millis(100);
const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Makes `path` a writable copy of `source`. Dropping the future cancels it.
pub(crate) async fn stage_in(
    node: &Node,
    source: &Location,
    path: &[u8],
    options: &Options,
    progress: impl Fn(&Progress),
) -> Outcome {
    let staged = import(node, source, path, options, progress).await;
    sorted(staged.unwrap_or_else(Outcome::refused))
}

/// Makes `destination` a copy of `path`. Dropping the future cancels it.
pub(crate) async fn stage_out(
    node: &Node,
    path: &[u8],
    destination: &Location,
    options: &Options,
    progress: impl Fn(&Progress),
) -> Outcome {
    let staged = export(node, path, destination, options, progress).await;
    sorted(staged.unwrap_or_else(Outcome::refused))
}

fn sorted(mut outcome: Outcome) -> Outcome {
    outcome.failed.sort();
    outcome
}

async fn import(
    node: &Node,
    location: &Location,
    path: &[u8],
    options: &Options,
    progress: impl Fn(&Progress),
) -> anyhow::Result<Outcome> {
    let Source { place, top, file, stat } = Source::find(location, options, &node.settings.secret)
        .await
        .with_context(|| format!("cannot read the source {location}"))?;
    let (top_path, name) = if file.is_some() { split(path) } else { (path, &b""[..]) };
    if file.is_some() && name.is_empty() {
        bail!("{location} is a file, so it needs a name in the mount");
    }
    let space = node.space().await?;
    // What is there already may be part of the source, or be replaced by it.
    let is_new = inside::resolve(node, path).await.is_err() || space.entries == 0;
    let room_bytes = if is_new { space.free_bytes } else { space.total_bytes };
    let ino = inside::make_directories(node, top_path)
        .await
        .with_context(|| format!("cannot make {}", printable(top_path)))?;
    let coordinator =
        Coordinator::new(node, Plan::new(node, Direction::In, top_path, place, file)?, top.clone());
    let job = &*coordinator.job;
    let run = async |pass: Pass| {
        let branch =
            Branch { path: Vec::new(), ino: if pass == Pass::Copy { ino } else { Ino::ROOT } };
        if job.plan.file.is_some() {
            let leaves = vec![(name.to_vec(), Some(stat.clone()))];
            return send_batch(job, pass, node.placement.name(ino, name), &branch, leaves).await;
        }
        let stat = matches!(top, Folder::Posix(_)).then(|| stat.clone());
        let filled = inward::fill_directory(job, pass, &top, &branch, stat).await;
        filled.unwrap_or_else(|error| Outcome::refused(format!("cannot list {location}: {error}")))
    };
    let mut outcome =
        coordinator.supervise(copy_within(&coordinator, room_bytes, run), progress).await;
    if outcome.error.as_deref() == Some(POOL_FULL) {
        let needed = coordinator.tally().needed_bytes;
        let full = if needed > space.free_bytes { "" } else { ", but it filled up" };
        outcome.error = Some(format!(
            "{location} does not fit: it needs at least {}, and the pool had {} free{full}. \
             Use --dataset, which loads what the job reads and can be larger than the pool, \
             or give more nodes or --capacity",
            human_bytes(needed),
            human_bytes(space.free_bytes),
        ));
    }
    Ok(outcome)
}

/// Surveys and copies side by side, and stops both once the source is known not to fit.
async fn copy_within(
    coordinator: &Coordinator,
    room_bytes: u64,
    run: impl AsyncFn(Pass) -> Outcome,
) -> Outcome {
    let survey = survey(coordinator, &run).shared();
    let fits = || coordinator.tally().needed_bytes <= room_bytes;
    _ = timeout(SURVEY_HEAD_START, survey.clone()).await;
    if !fits() {
        return Outcome::refused(POOL_FULL);
    }
    let watch = async {
        while fits() {
            sleep(ROOM_CHECK_INTERVAL).await;
        }
        coordinator.cancel();
    };
    let outcome = beside(run(Pass::Copy), futures::future::join(survey.clone(), watch)).await;
    if !fits() && outcome.error.is_some() {
        return Outcome { error: Some(POOL_FULL.into()), ..outcome };
    }
    if outcome.error.as_deref() == Some(POOL_FULL) {
        coordinator.poll_all().await;
    }
    outcome
}

async fn survey(coordinator: &Coordinator, run: &impl AsyncFn(Pass) -> Outcome) {
    run(Pass::Survey).await;
    coordinator.poll_all().await;
    coordinator.surveyed.set(true);
}

/// Runs `work` to its end, and `side` for no longer than that.
async fn beside<T>(work: impl Future<Output = T>, side: impl Future) -> T {
    tokio::select! {
        result = work => result,
        result = side.then(|_| std::future::pending()) => result,
    }
}

async fn export(
    node: &Node,
    path: &[u8],
    location: &Location,
    options: &Options,
    progress: impl Fn(&Progress),
) -> anyhow::Result<Outcome> {
    let (path, attr) = inside::follow(node, path)
        .await
        .with_context(|| format!("cannot find {} in the mount", printable(path)))?;
    let path = &path[..];
    let destination = async {
        let place = Place::of(location, options, &node.settings.secret).await?;
        Destination::open(node, path, attr.kind(), place, |plan| {
            plan.manifest = options.manifest.is_some()
        })
        .await
    };
    let destination =
        destination.await.with_context(|| format!("cannot write to the destination {location}"))?;
    let Destination { coordinator, top, .. } = &destination;
    let job = &*coordinator.job;
    if let Some(path) = options.manifest.as_ref().map(Path::new) {
        let manifest = Manifest::begin(path)
            .await
            .with_context(|| format!("cannot write the manifest {}", path.display()))?;
        *job.manifest.lock().await = Some(manifest);
    }
    let (parent, name) = split(path);
    let ino =
        if job.plan.file.is_some() { inside::resolve(node, parent).await?.ino } else { attr.ino };
    let branch = Branch { path: Vec::new(), ino };
    let run = async |pass: Pass| match job.plan.file {
        Some(_) => {
            send_batch(
                job,
                pass,
                node.placement.name(ino, name),
                &branch,
                vec![(name.to_vec(), None)],
            )
            .await
        }
        None => walk_pages(job, pass, &branch, Shares::new(node, attr)).await,
    };
    let mut outcome =
        coordinator.supervise(beside(run(Pass::Copy), survey(coordinator, &run)), progress).await;
    let finished = async {
        destination.remove_witness().await?;
        if let Some(manifest) = job.manifest.lock().await.take() {
            manifest.publish().await.context("cannot write the manifest")?;
        }
        match top {
            // The mount's own mode is not one that the job chose.
            _ if job.plan.file.is_none() && attr.ino != Ino::ROOT => {
                outward::finish_directory(top, attr).await?
            }
            Folder::Posix(top) => top.with(b"", |top, _| top.sync()).await?,
            Folder::S3(..) => {}
        }
        anyhow::Ok(())
    };
    if let Err(error) = finished.await {
        outcome.merge(Outcome::refused(error.context(format!("cannot finish {location}"))));
    }
    Ok(outcome)
}
