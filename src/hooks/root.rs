//! The prolog and epilog, which slurmd runs as root.
//!
//! A prolog or epilog that fails drains its node, so these two never do: the prolog leaves the
//! reason behind for the task prolog. They call no Slurm command, and what they say goes to slurmd's
//! log.

use std::env;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};

use super::comment;
use super::errand::{ALONE, Errand, LEFT, OVER, STOP_PATIENCE};
use super::job::{self, Job};
use super::leftovers::{self, Leftover};
use super::site::{self, Site};
use super::start::Start;
use super::user::User;
use crate::slurm::config::Config;
use crate::slurm::environment::{job_id, node_list, node_name, number, variable};
use crate::slurm::{folders, host_list};
use crate::{alarm, program};

/// What an errand may take beyond the deadlines that it keeps itself.
const ERRAND_MARGIN: Duration = Duration::from_secs(30);
/// How long a hook waits for another hook of the same job.
const LOCK_PATIENCE: Duration = Duration::from_secs(15);
/// How long each hook spends on what other jobs have left; the next goes on with it. Slurm fails a
/// job whose node registers when the prolog is 20 s old.
const PROLOG_SWEEP_TIME: Duration = Duration::from_secs(8);
const EPILOG_SWEEP_TIME: Duration = Duration::from_secs(30);
/// When a job has no step here and hooks have found its other nodes silent for this long, its daemon
/// is stopped. Its data is kept.
const ALONE_TIME_MAX: Duration = Duration::from_secs(3600);
/// How long the reason for a failed start is kept for a task that has yet to read it.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(3600);
const LOCK_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn prolog(site_folder: &Path) {
    umask(Mode::from_bits_truncate(0o022));
    log(open_job(site_folder));
}

pub(crate) fn epilog(site_folder: &Path) {
    umask(Mode::from_bits_truncate(0o022));
    let site = Site::load(site_folder).ok();
    if let Some(job) = job_id().and_then(Job::load) {
        let _lock = await_lock(&job, LOCK_PATIENCE);
        log(close_job(
            &job,
            Some(job.end_patience),
            job.end_patience + STOP_PATIENCE + ERRAND_MARGIN,
        ));
        let leftover = job.scratch.and_then(Leftover::at);
        log(leftover.map_or(Ok(()), |it| it.settle(site.as_ref(), STOP_PATIENCE)));
    }
    sweep(site.as_ref(), EPILOG_SWEEP_TIME);
}

fn log(result: Result<()>) {
    if let Err(error) = result {
        program::say(format_args!("{error:#}"));
    }
}

fn open_job(site_folder: &Path) -> Result<()> {
    let id = job_id().context("SLURM_JOB_ID is not set: this is for slurmd to run")?;
    let site = Site::load(site_folder);
    // A job that is requeued may find what its last run has left.
    if let Some(earlier) = Job::load(id) {
        let _lock = await_lock(&earlier, LOCK_PATIENCE);
        log(close_job(&earlier, None, STOP_PATIENCE + ERRAND_MARGIN));
    }
    sweep(site.as_ref().ok(), PROLOG_SWEEP_TIME);

    let comment = env::var_os("SLURM_JOB_COMMENT").unwrap_or_default().into_vec();
    let constraints = variable("SLURM_JOB_CONSTRAINTS").unwrap_or_default();
    let by_feature = site.as_ref().unwrap_or(&Site::default()).is_asked_for(&constraints);
    if !by_feature && !comment::opts_in(&comment) {
        return Ok(());
    }
    let (uid, gid) =
        number("SLURM_JOB_UID").zip(number("SLURM_JOB_GID")).context("Slurm names no user")?;
    let (mut job, _lock) = Job::create(id, User { uid, gid, name: variable("SLURM_JOB_USER") })?;
    let started = site.and_then(|site| start_job(&mut job, site_folder, site, comment));
    if let Err(error) = &started {
        job.fail(&format!("{error:#}"))?;
        alarm::log(&format!("job {id} of user {uid} gets no file system on this node: {error:#}"));
    }
    job.save().and(started).with_context(|| format!("job {id} gets no file system"))
}

fn start_job(job: &mut Job, site_folder: &Path, site: Site, comment: Vec<u8>) -> Result<()> {
    for finding in Config::load().iter().flat_map(Config::findings) {
        ensure!(!finding.fatal, "ask your admin: {}", finding.text);
        program::say(finding.text);
        job.notices.push(format!("for your admin: {}", finding.text));
    }
    let node_list = node_list().context("Slurm names no nodes")?;
    let hosts = host_list::expand(&node_list)?;
    let host = node_name().context("SLURMD_NODENAME is not set")?;
    let rank =
        hosts.iter().position(|it| *it == host).context("this node is not the job's")? as u16;
    let attempt = number("SLURM_JOB_RESTART_COUNT").unwrap_or(0);
    let run = [job.id, job.user.uid, attempt];
    let cluster = variable("SLURM_CLUSTER_NAME").unwrap_or_default();
    let secret = site::job_secret(&site::read_key(site_folder)?, &cluster, run)?;

    job.start_patience = site.barrier_deadline + site.stage_in_deadline + ERRAND_MARGIN;
    job.end_patience = site.barrier_deadline * 2 + site.stage_out_deadline + ERRAND_MARGIN;
    let scratch = job.take_scratch(&site.scratch)?;
    log(leftovers::offer_room());
    let working_directory = env::var_os("SLURM_JOB_WORK_DIR").unwrap_or_else(|| "/".into());
    let start = Start {
        job_id: job.id,
        attempt,
        node_list,
        comment,
        working_directory,
        hosts,
        rank,
        site,
        scratch,
        secret,
    };
    // The job's keeper waits for the other nodes and stages in, after this prolog has ended.
    let notice = Errand::Start(Box::new(start)).run_as(&job.user, job.start_patience)?;
    job.notices.extend(Some(notice).filter(|notice| !notice.is_empty()));
    Ok(())
}

/// Ends the job's instance here, within `limit`, and removes its folder under `/run`.
///
/// `patience` is the time for stage-out. With none, the instance is stopped at once.
fn close_job(job: &Job, patience: Option<Duration>, limit: Duration) -> Result<()> {
    let ended = Errand::End { job_id: job.id, patience }.run_as(&job.user, limit);
    leftovers::withdraw_room(job.id);
    let removed = job.remove();
    match ended.with_context(|| format!("job {}", job.id))? {
        complaint if complaint.is_empty() => removed,
        complaint => removed.and(Err(anyhow::anyhow!("job {}: {complaint}", job.id))),
    }
}

/// Takes the job's lock, or gives up on it after `patience`.
fn await_lock(job: &Job, patience: Duration) -> Option<File> {
    let (lock, since) = (job::lock_file(job.id).ok()?, Instant::now());
    while lock.try_lock().is_err() {
        if since.elapsed() >= patience {
            return None;
        }
        sleep(LOCK_PAUSE);
    }
    Some(lock)
}

/// Ends the jobs that are known to be over though their epilog never ran on this node, and removes
/// what ended jobs have left in scratch, but for the results that are still to be kept.
fn sweep(site: Option<&Site>, time: Duration) {
    let until = Instant::now() + time;
    let time_left = || until.checked_duration_since(Instant::now());
    // First, since a running job that is slow to answer would use up the time at every hook.
    let settle_leftovers = |skipped: &[Leftover]| {
        let all = leftovers::all(site.map(|site| site.scratch.as_path()));
        for leftover in all.iter().filter(|it| !skipped.contains(it)) {
            log(time_left().map_or(Ok(()), |left| leftover.settle(site, left)));
        }
        all
    };
    let settled = settle_leftovers(&[]);
    for job in folders::job_ids().into_iter().filter_map(Job::load) {
        let Some(_lock) = await_lock(&job, Duration::ZERO) else { continue };
        let awaits_its_task = job.failure().is_some() && job.age() < FAILURE_KEPT_FOR;
        let Some(left) = time_left().filter(|_| !awaits_its_task && !has_step(job.id)) else {
            job.time_alone(false);
            continue;
        };
        let answer =
            Errand::AskIfOver { job_id: job.id }.run_as(&job.user, left).unwrap_or_default();
        if job.time_alone(answer == ALONE) > ALONE_TIME_MAX || answer == OVER || answer == LEFT {
            let patience = Some(job.end_patience).filter(|_| answer == OVER);
            log(close_job(&job, patience, time_left().unwrap_or_default()));
        }
    }
    settle_leftovers(&settled);
    leftovers::prune_links();
    log(leftovers::offer_room());
}

/// Whether any step of the job, its batch script included, runs on this node. Only root sees all.
fn has_step(job_id: u32) -> bool {
    let title = format!("slurmstepd: [{job_id}.");
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let command_lines = processes.map(|entry| entry.path().join("cmdline"));
    command_lines
        .filter_map(|path| fs::read(path).ok())
        .any(|line| line.starts_with(title.as_bytes()))
}
