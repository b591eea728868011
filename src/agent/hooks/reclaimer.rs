//! The `mayfly-room` process, which removes kept results when a running job needs their space.
//!
//! It runs as root, since they may be another user's. So there is none while nothing is kept.

use std::fs;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};

use super::leftovers;
use crate::agent::stop::REMOVAL_TIMEOUT;
use crate::host::{process, storage, system_log};
use crate::instance::kept::reclaim;
use crate::slurm::job_dirs::{instance_dir, job_ids, kept_dir, reclaim_socket};
use crate::slurm::job_state::{Job, lock_file};

const JOB_CHECK_INTERVAL_MS: u16 = 5000;
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives each of this node's jobs a reclaimer, if any results are kept here.
pub(super) fn start_all() -> Result<()> {
    if !leftovers::all(&[]).iter().any(|leftover| leftover.kept().is_some()) {
        return Ok(());
    }
    for job in job_ids().into_iter().filter_map(Job::load) {
        let socket = reclaim_socket(job.id);
        // Binding fails if another hook has been here, or the job has just ended.
        let Some(Ok(listener)) = job.scratch.first().map(|_| UnixListener::bind(&socket)) else {
            continue;
        };
        fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        chown(&socket, Some(job.user.uid), None)?;
        let mut command = process::myself("slurm");
        command
            .args(["reclaim", &job.id.to_string()])
            .args(job.scratch)
            .env_clear()
            .current_dir("/");
        // Slurm kills a hook's process group, and waits for the end of its output.
        command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
        command.stdin(OwnedFd::from(listener)).spawn().context("cannot offer room")?;
    }
    Ok(())
}

/// Ends the process that [`start_all`] has started for a job, if any.
pub(super) fn stop(job_id: u32) {
    let Ok(mut stream) = UnixStream::connect(reclaim_socket(job_id)) else { return };
    let _ = fs::remove_file(reclaim_socket(job_id));
    let _ = stream.set_read_timeout(Some(STOP_TIMEOUT));
    let _ = stream.write_all(b"0\n").and_then(|()| stream.read(&mut [0]));
}

/// Nothing once the job's instance has gone, though its epilog has not come.
fn next_request(listener: &UnixListener, job_id: u32) -> Option<UnixStream> {
    loop {
        let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut waiting, JOB_CHECK_INTERVAL_MS) == Ok(1) {
            return listener.accept().ok().map(|(stream, _)| stream);
        }
        // A prolog that has yet to start the instance holds the lock.
        let is_unattended = || lock_file(job_id).map_or(true, |lock| lock.try_lock().is_ok());
        if instance_dir(job_id).symlink_metadata().is_err() && is_unattended() {
            let _ = fs::remove_file(reclaim_socket(job_id));
            return None;
        }
    }
}

/// The process that [`start_all`] starts. `scratches` are the job's own.
pub(crate) fn serve(job_id: u32, scratches: &[PathBuf]) -> Result<()> {
    process::become_background(c"mayfly-room");
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    while let Some(stream) = next_request(&listener, job_id) {
        let request = reclaim::read_request(&stream, scratches);
        if !reclaim_socket(job_id).exists() {
            // Its end tells the epilog that this process has gone.
            std::mem::forget(stream);
            break;
        }
        let Some((scratch, wanted_bytes)) = request else { continue };
        // Two jobs that are short at once must not each remove something.
        let _turn = File::open(kept_dir()).inspect(|dir| drop(dir.lock()));
        let here = leftovers::all(&[])
            .into_iter()
            .filter(|it| storage::device(&it.dir) == storage::device(scratch));
        let mut kept: Vec<_> = here.filter_map(|it| Some((it.kept()?, it))).collect();
        kept.sort_by_key(|(kept, _)| *kept);
        let kept = kept.into_iter().map(|((_, bytes), leftover)| (leftover, bytes)).collect();
        reclaim::grant(&stream, (scratch, wanted_bytes), kept, |leftover| {
            let cleared =
                leftover.clear(Some(format!("job {job_id} needed the room")), REMOVAL_TIMEOUT);
            cleared.inspect_err(|error| system_log::write(&format!("{error:#}")))?;
            ensure!(!leftover.dir.exists(), "it is being rescued");
            Ok(())
        });
    }
    Ok(())
}
