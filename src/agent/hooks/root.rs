//! The prolog and epilog, which slurmd runs as root.
//!
//! A prolog or epilog that fails drains its node, so these two never do: the prolog leaves the
//! reason behind for the task prolog. What they say goes to
//! slurmd's log.

use std::env;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};

use super::end::{Liveness, STOP_TIMEOUT};
use super::helper::HelperRequest;
use super::leftovers::Leftover;
use super::start::JobStart;
use super::{cgroup, leftovers, promises, reclaimer};
use crate::host::system_log;
use crate::host::user::User;
use crate::slurm::config::Config;
use crate::slurm::environment::{HETEROGENEOUS, job_id, node_list, node_name, number, variable};
use crate::slurm::job_state::Job;
use crate::slurm::site::Site;
use crate::slurm::{comment, host_list, job_dirs, job_state, site, step};
use crate::ui::{output, units};

const HETEROGENEOUS_ID: &str = "SLURM_HET_JOB_ID";
/// What a helper may take beyond the deadlines that it keeps itself.
const HELPER_MARGIN: Duration = Duration::from_secs(30);
/// How long a hook waits for another hook of the same job.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15);
/// How long each hook spends on what other jobs have left; the next goes on with it. Slurm fails a
/// job whose node registers when the prolog is 20 s old.
const PROLOG_SWEEP_TIME: Duration = Duration::from_secs(8);
const EPILOG_SWEEP_TIME: Duration = Duration::from_secs(30);
/// When a job has no step here and hooks have found its other nodes silent for this long, its
/// daemon is stopped. Its data is kept.
const ALONE_TIME_MAX: Duration = Duration::from_secs(3600);
/// How long the reason for a failed start is kept for a task that has yet to read it.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(3600);
const LOCK_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn prolog(site_dir: &Path) {
    umask(Mode::from_bits_truncate(0o022));
    log(open_job(site_dir));
}

pub(crate) fn epilog(site_dir: &Path) {
    umask(Mode::from_bits_truncate(0o022));
    let site = Site::load(site_dir).ok();
    if let Some(job) = id_in_tasks().and_then(Job::load) {
        let _lock = await_lock(&job, LOCK_TIMEOUT);
        log(close_job(&job, Some(job.end_timeout), job.end_timeout + STOP_TIMEOUT + HELPER_MARGIN));
        for leftover in job.scratch.into_iter().filter_map(Leftover::at) {
            log(leftover.settle(site.as_ref(), STOP_TIMEOUT));
        }
    }
    sweep(site.as_ref(), EPILOG_SWEEP_TIME);
}

/// The components of a heterogeneous job have ids of their own only in these two hooks.
fn id_in_tasks() -> Option<u32> {
    number(HETEROGENEOUS_ID).or_else(job_id)
}

fn log(result: Result<()>) {
    if let Err(error) = result {
        output::say_error(&error);
    }
}

fn open_job(site_dir: &Path) -> Result<()> {
    let id = id_in_tasks().context("SLURM_JOB_ID is not set: this is for slurmd to run")?;
    let site = Site::load(site_dir);
    // A job that is requeued may find what its last run has left.
    if let Some(earlier) = Job::load(id) {
        if variable(HETEROGENEOUS_ID).is_some() {
            // Another component on this node has been refused already.
            return Ok(());
        }
        let _lock = await_lock(&earlier, LOCK_TIMEOUT);
        log(close_job(&earlier, None, STOP_TIMEOUT + HELPER_MARGIN));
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
    let started = site.and_then(|site| start_job(&mut job, site_dir, site, comment));
    if let Err(error) = &started {
        job.fail(&format!("{error:#}"))?;
        system_log::write(&format!(
            "job {id} of user {uid} gets no file system on this node: {error:#}"
        ));
    }
    job.save().and(started).with_context(|| format!("job {id} gets no file system"))
}

fn start_job(job: &mut Job, site_dir: &Path, site: Site, comment: Vec<u8>) -> Result<()> {
    ensure!(variable(HETEROGENEOUS_ID).is_none(), HETEROGENEOUS);
    site.admit(&job.user.groups())?;
    for obstacle in Config::load().iter().flat_map(Config::obstacles) {
        ensure!(!obstacle.fatal, "ask your admin: {}", obstacle.text);
        output::say(obstacle.text);
        job.notices.push(format!("for your admin: {}", obstacle.text));
    }
    let node_list = node_list().context("Slurm names no nodes")?;
    let hosts = host_list::expand(&node_list)?;
    let host = node_name().context("SLURMD_NODENAME is not set")?;
    let rank =
        hosts.iter().position(|it| *it == host).context("this node is not the job's")? as u16;
    let attempt = number("SLURM_JOB_RESTART_COUNT").unwrap_or(0);
    let run = [job.id, job.user.uid, attempt];
    let cluster = variable("SLURM_CLUSTER_NAME").unwrap_or_default();
    let secret = site::job_secret(&site::read_key(site_dir)?, &cluster, run)?;

    job.start_timeout = site.barrier_deadline + site.stage_in_deadline + HELPER_MARGIN;
    job.end_timeout = site.barrier_deadline * 2 + site.stage_out_deadline + HELPER_MARGIN;
    let mut scratch = vec![job.take_scratch(&site.scratch[0])?];
    for further in &site.scratch[1..] {
        // One drive that has failed must not keep all jobs off the node.
        match job.take_scratch(further) {
            Ok(dir) => scratch.push(dir),
            Err(error) => {
                system_log::write(&format!("job {} does without a drive: {error:#}", job.id));
                job.notices.push(format!("for your admin: {error:#}"));
            }
        }
    }
    log(reclaimer::start_all());
    let promised_bytes = promises::make(job, &site, &scratch, &host)?;
    let working_directory = env::var_os("SLURM_JOB_WORK_DIR").unwrap_or_else(|| "/".into());
    let start = JobStart {
        job_id: job.id,
        attempt,
        node_list,
        comment,
        working_directory,
        hosts,
        rank,
        site,
        scratch,
        promised_bytes,
        secret,
    };
    // The job's keeper waits for the other nodes and stages in, after this prolog has ended.
    let (notice, capacity_bytes): (Option<String>, u64) =
        HelperRequest::Start(Box::new(start)).run_as(&job.user, job.start_timeout)?;
    job.notices.extend(notice);
    job.promise.iter_mut().for_each(|promise| promise.bytes = capacity_bytes);
    let (id, uid, capacity) = (job.id, job.user.uid, units::size(capacity_bytes));
    system_log::inform(&format!("job {id} of user {uid} has started, with {capacity} of scratch"));
    Ok(())
}

/// Ends the job's instance here, within `limit`, and removes its directory under `/run`.
///
/// `timeout` is the time for stage-out. With none, the instance is stopped at once.
fn close_job(job: &Job, timeout: Option<Duration>, limit: Duration) -> Result<()> {
    let ended = HelperRequest::End { job_id: job.id, timeout }.run_as::<String>(&job.user, limit);
    log(cgroup::end(job.id));
    reclaimer::stop(job.id);
    let removed = job.remove();
    match ended.with_context(|| format!("job {}", job.id))? {
        failure if failure.is_empty() => removed,
        failure => removed.and(Err(anyhow::anyhow!("job {}: {failure}", job.id))),
    }
}

/// Takes the job's lock, or gives up on it after `timeout`.
fn await_lock(job: &Job, timeout: Duration) -> Option<File> {
    let (lock, since) = (job_state::lock_file(job.id).ok()?, Instant::now());
    while lock.try_lock().is_err() {
        if since.elapsed() >= timeout {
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
        let all = leftovers::all(site.map_or(&[], |site| &site.scratch));
        for leftover in all.iter().filter(|it| !skipped.contains(it)) {
            log(time_left().map_or(Ok(()), |left| leftover.settle(site, left)));
        }
        all
    };
    let settled = settle_leftovers(&[]);
    for job in job_dirs::job_ids().into_iter().filter_map(Job::load) {
        let Some(_lock) = await_lock(&job, Duration::ZERO) else { continue };
        let awaits_its_task = job.failure().is_some() && job.age() < FAILURE_KEPT_FOR;
        let Some(left) = time_left().filter(|_| !awaits_its_task && !step::runs_here(job.id))
        else {
            job.time_alone(false);
            continue;
        };
        let answer: Liveness =
            HelperRequest::AskIfOver { job_id: job.id }.run_as(&job.user, left).unwrap_or_default();
        let time_alone = job.time_alone(answer == Liveness::Alone);
        if time_alone > ALONE_TIME_MAX || matches!(answer, Liveness::Over | Liveness::Left) {
            let timeout = Some(job.end_timeout).filter(|_| answer == Liveness::Over);
            log(close_job(&job, timeout, time_left().unwrap_or_default()));
        }
    }
    settle_leftovers(&settled);
    leftovers::prune_links();
    cgroup::prune();
    log(reclaimer::start_all());
}
