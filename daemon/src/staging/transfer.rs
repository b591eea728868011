//! A whole stage-in or stage-out, as its coordinator runs it: the top, the survey and the end.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::FutureExt;
use mayfly_protocol::Ino;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::inside;
use super::inward::POOL_FULL;
use super::job::{Coordinator, Direction, Plan, REPORT_INTERVAL};
use super::manifest::Manifest;
use super::outside::{Folder, Place, Source, split};
use super::report::printable;
use super::walk::{Branch, Pass, send_batch};
use super::writeback::{Gauges, Mode, Route, WriteBack};
use super::{Location, Options, Outcome, Progress, human_bytes, inward};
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
    inside::follow(node, path)
        .await
        .with_context(|| format!("cannot find {} in the mount", printable(path)))?;
    let place = Place::of(location, options, &node.settings.secret)
        .await
        .with_context(|| format!("cannot write to the destination {location}"))?;
    let route = Route {
        path: path.into(),
        place,
        label: location.to_string(),
        deletes: false,
        is_drain: false,
    };
    let turn = node.staging.stage_outs.enter(route.tag(node)).await;
    let mut manifest = None;
    if let Some(path) = options.manifest.as_ref().map(Path::new) {
        let begun = Manifest::begin(path).await;
        manifest =
            Some(begun.with_context(|| format!("cannot write the manifest {}", path.display()))?);
    }
    let gauges = Rc::<Gauges>::default();
    let mut write_back = Box::new(WriteBack::new(node, route, gauges.clone()));
    write_back.manifest = manifest;
    let ((_wanted, cancelled), patience) = (oneshot::channel::<()>(), options.patience);
    // In a task of its own, so that it can clear up after its caller has gone.
    let work = spawn_local(async move {
        let outcome = tokio::select! {
            outcome = Box::pin(write_back.settle(Mode::Last, patience)) => Some(outcome),
            _ = cancelled => None,
        };
        if outcome.is_none() {
            Box::pin(write_back.give_up(false)).await;
        }
        write_back.close();
        drop(turn);
        outcome.unwrap_or_default()
    });
    let report = async {
        loop {
            sleep(REPORT_INTERVAL).await;
            progress(&gauges.progress.get());
        }
    };
    Ok(beside(work, report).await?)
}
