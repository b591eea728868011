//! A whole stage-in, as its coordinator runs it: the top, the survey and the end.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::FutureExt;
use mayfly_protocol::Ino;
use tokio::time::{sleep, timeout};

use super::file::{MountDir, POOL_FULL};
use super::tree::{DirVisit, Pass, StageIn};
use crate::external::{Dir, Source};
use crate::job::{Coordinator, Visitor, beside};
use crate::location::{Location, Options};
use crate::paths::split;
use crate::report::{Outcome, Progress, human_bytes, printable};

/// The copy waits this long for the survey, so that most sources that cannot fit are refused
/// before anything is copied.
const SURVEY_HEAD_START: Duration = Duration::from_millis(100);
const SPACE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl StageIn {
    pub(crate) async fn run(
        &self,
        location: &Location,
        path: &[u8],
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> anyhow::Result<Outcome> {
        let Source { address, top, file, stat } =
            Source::find(location, options, &self.settings.secret)
                .await
                .with_context(|| format!("cannot read the source {location}"))?;
        let (top_path, name) = if file.is_some() { split(path) } else { (path, &b""[..]) };
        if file.is_some() && name.is_empty() {
            bail!("{location} is a file, so it needs a name in the mount");
        }
        let space = self.mount.vfs.files.space().await?;
        // What is there already may be part of the source, or be replaced by it.
        let is_new = self.mount.resolve(path).await.is_err() || space.entries == 0;
        let space_bytes = if is_new { space.free_bytes } else { space.total_bytes };
        let ino = self
            .mount
            .make_directories(top_path)
            .await
            .with_context(|| format!("cannot make {}", printable(top_path)))?;
        let coordinator = Coordinator::start(&self.jobs, top_path, (address, top.clone()), file)?;
        let job = &*coordinator.job;
        let run = async |pass: Pass| {
            let dir = MountDir {
                path: Vec::new(),
                ino: if pass == Pass::Copy { ino } else { Ino::ROOT },
            };
            let visit = DirVisit { job, pass, dir: &dir };
            if job.spec.file.is_some() {
                let files = vec![(name.to_vec(), Some(stat.clone()))];
                return visit.visit_files(visit.owner(name), files).await;
            }
            let stat = matches!(top, Dir::Posix(_)).then(|| stat.clone());
            let filled = self.fill_dir(visit, &top, stat).await;
            filled.unwrap_or_else(|error| {
                Outcome::refused(format!("cannot list {location}: {error}"))
            })
        };
        let mut outcome =
            coordinator.supervise(copy_within(&coordinator, space_bytes, run), progress).await;
        if outcome.error.as_deref() == Some(POOL_FULL) {
            let needed = coordinator.counts().needed_bytes;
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
}

/// Surveys and copies side by side, and stops both once the source is known not to fit.
async fn copy_within(
    coordinator: &Coordinator,
    space_bytes: u64,
    run: impl AsyncFn(Pass) -> Outcome,
) -> Outcome {
    let survey = survey(coordinator, &run).shared();
    let fits = || coordinator.counts().needed_bytes <= space_bytes;
    _ = timeout(SURVEY_HEAD_START, survey.clone()).await;
    if !fits() {
        return Outcome::refused(POOL_FULL);
    }
    let watch = async {
        while fits() {
            sleep(SPACE_CHECK_INTERVAL).await;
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
