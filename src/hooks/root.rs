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
use super::errand::{DISCARD_PATIENCE, Errand};
use super::job::{self, Job};
use super::site::{self, Site};
use super::start::Start;
use super::user::User;
use crate::program;
use crate::slurm::config::Config;
use crate::slurm::environment::{job_id, node_list, node_name, number, variable};
use crate::slurm::{folders, host_list};

/// What an errand may take beyond the deadlines that it keeps itself.
const ERRAND_MARGIN: Duration = Duration::from_secs(30);
/// How long a hook waits for another job's leftovers to go. They go on going after that.
const SWEEP_PATIENCE: Duration = Duration::from_secs(15);
/// How long the reason for a failed start is kept for a task that has yet to read it.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(3600);
const LOCK_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn prolog(site_folder: &Path) {
    umask(Mode::from_bits_truncate(0o022));
    log(open_job(site_folder));
}

pub(crate) fn epilog(site_folder: &Path) {
    if let Some(job) = job_id().and_then(Job::load) {
        let _lock = await_lock(&job, SWEEP_PATIENCE);
        log(close_job(&job, Some(job.end_patience)));
    }
    sweep(Site::load(site_folder).ok().as_ref());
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
        let _lock = await_lock(&earlier, SWEEP_PATIENCE);
        log(close_job(&earlier, None));
    }
    sweep(site.as_ref().ok());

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
    }
    job.save().and(started).with_context(|| format!("job {id} gets no file system"))
}

fn start_job(job: &mut Job, site_folder: &Path, site: Site, comment: Vec<u8>) -> Result<()> {
    for finding in Config::load().iter().flat_map(Config::findings) {
        ensure!(!finding.fatal, "ask your admin: {}", finding.text);
        program::say(finding.text);
        job.notices.push(format!("for your admin: {}", finding.text));
    }
    let hosts = host_list::expand(&node_list().context("Slurm names no nodes")?)?;
    let host = node_name().context("SLURMD_NODENAME is not set")?;
    let rank =
        hosts.iter().position(|it| *it == host).context("this node is not the job's")? as u16;
    let run = [job.id, job.user.uid, number("SLURM_JOB_RESTART_COUNT").unwrap_or(0)];
    let cluster = variable("SLURM_CLUSTER_NAME").unwrap_or_default();
    let secret = site::job_secret(&site::read_key(site_folder)?, &cluster, run)?;

    job.start_patience = site.barrier_deadline + site.stage_in_deadline + ERRAND_MARGIN;
    job.end_patience = site.barrier_deadline * 2 + site.stage_out_deadline + ERRAND_MARGIN;
    let scratch = job.take_scratch(&site.scratch)?;
    let working_directory = env::var_os("SLURM_JOB_WORK_DIR").unwrap_or_else(|| "/".into());
    let start =
        Start { job_id: job.id, comment, working_directory, hosts, rank, site, scratch, secret };
    let notice = Errand::Start(Box::new(start)).run_as(&job.user, job.start_patience)?;
    job.notices.extend(Some(notice).filter(|notice| !notice.is_empty()));
    Ok(())
}

/// Ends the job's instance here and removes its folders.
///
/// `patience` is the time for stage-out. With none, the instance is discarded at once.
fn close_job(job: &Job, patience: Option<Duration>) -> Result<()> {
    let end = Errand::End { job_id: Some(job.id), folders: job.user_folders(), patience };
    let ended =
        end.run_as(&job.user, patience.unwrap_or_default() + DISCARD_PATIENCE + ERRAND_MARGIN);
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

/// Removes what is left of jobs whose epilog never ran on this node.
fn sweep(site: Option<&Site>) {
    for job in folders::job_ids().into_iter().filter_map(Job::load) {
        let Some(_lock) = await_lock(&job, Duration::ZERO) else { continue };
        let awaits_its_task = job.failure().is_some() && job.age() < FAILURE_KEPT_FOR;
        if awaits_its_task || has_step(job.id) {
            continue;
        }
        if (Errand::AskIfOver { job_id: job.id }).run_as(&job.user, SWEEP_PATIENCE).is_ok() {
            let (job_id, folders) = (Some(job.id), job.user_folders());
            let end = Errand::End { job_id, folders, patience: Some(job.end_patience) };
            log(end.run_as(&job.user, SWEEP_PATIENCE).and_then(|_| job.remove()));
        }
    }
    for (folder, user) in site.iter().flat_map(|site| job::forgotten_scratch(&site.scratch)) {
        let end = Errand::End {
            job_id: None,
            folders: vec![folders::user_folder(&folder)],
            patience: None,
        };
        let emptied = user.map(|user| end.run_as(&user, SWEEP_PATIENCE)).transpose();
        log(emptied.and_then(|_| job::remove_roots(&folder)));
    }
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
