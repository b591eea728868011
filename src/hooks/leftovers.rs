//! Root's folders in scratch whose jobs have ended: how long they stay, and which gives way first.
//!
//! Root goes by a file of its own in each, `kept`, which holds the bytes that the results take and
//! dates from the job's end. So no user can make their results stay longer than the site allows.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};

use super::errand::Errand;
use super::job::{Job, lock_file, remove_roots};
use super::site::Site;
use super::user::User;
use crate::instance::REMOVAL_PATIENCE;
use crate::kept::room;
use crate::slurm::folders::{
    SCRATCH_PREFIX, instance_folder, job_ids, kept_folder, room_socket, state_folder, user_folder,
};
use crate::{alarm, program, units};

const KEPT_FILE: &str = "kept";
const JOB_CHECK_INTERVAL_MS: u16 = 5000;
const DISMISSAL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq)]
pub(super) struct Leftover {
    folder: PathBuf,
    job_id: u32,
}

/// Those in the site's scratch, and any in an earlier one that have kept results.
pub(super) fn all(site_scratch: Option<&Path>) -> Vec<Leftover> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let scratch = site_scratch.and_then(|scratch| scratch.canonicalize().ok());
    let mut folders: Vec<_> = scratch.iter().flat_map(|it| list(it)).map(|it| it.path()).collect();
    folders.extend(list(&kept_folder()).filter_map(|link| fs::read_link(link.path()).ok()));
    folders.sort();
    folders.dedup();
    folders.into_iter().filter_map(Leftover::at).collect()
}

impl Leftover {
    pub(super) fn at(folder: PathBuf) -> Option<Leftover> {
        let name = folder.file_name()?.to_str()?;
        let job_id = name.strip_prefix(SCRATCH_PREFIX)?.split_once('-')?.0.parse().ok()?;
        let facts = folder.symlink_metadata().ok()?;
        let is_roots = facts.is_dir() && facts.uid() == 0 && facts.mode() & 0o777 == 0o711;
        // A requeued job has a new folder, beside that of its earlier attempt.
        let is_current = state_folder(job_id).exists()
            && Job::load(job_id).is_none_or(|job| job.scratch.as_ref() == Some(&folder));
        (is_roots && !is_current).then_some(Leftover { folder, job_id })
    }

    fn user(&self) -> Option<User> {
        let facts = user_folder(&self.folder).symlink_metadata().ok()?;
        Some(User { uid: facts.uid(), gid: facts.gid(), name: None }.with_groups())
    }

    /// Since when it has been kept, and its bytes.
    fn kept(&self) -> Option<(SystemTime, u64)> {
        let file = self.folder.join(KEPT_FILE);
        let bytes = fs::read_to_string(&file).ok()?.parse().unwrap_or(0);
        Some((file.metadata().ok()?.modified().ok()?, bytes))
    }

    /// Removes it, but for results that are unsaved and have not expired.
    pub(super) fn settle(&self, site: Option<&Site>, patience: Duration) -> Result<()> {
        let age = self.kept().and_then(|(since, _)| since.elapsed().ok()).unwrap_or_default();
        let expired = site.map(|site| site.keep_for).filter(|limit| age >= *limit);
        let why = |limit| format!("this site keeps them for {}", units::duration(limit));
        self.clear(expired.map(why), patience)
    }

    /// With `removal`, which is the reason, unsaved results go too.
    fn clear(&self, removal: Option<String>, patience: Duration) -> Result<()> {
        let errand = Errand::Clear { folder: user_folder(&self.folder), removal };
        let answer = self.user().map(|user| errand.run_as(&user, patience)).transpose();
        let answer = answer.with_context(|| format!("what job {} has left", self.job_id))?;
        let Some(bytes) = answer.and_then(|answer| answer.parse::<u64>().ok()) else {
            return remove_roots(&self.folder).inspect(|()| prune_links());
        };
        if self.kept().is_none() {
            fs::write(self.folder.join(KEPT_FILE), bytes.to_string())?;
        }
        DirBuilder::new().recursive(true).create(kept_folder())?;
        let _ =
            symlink(&self.folder, kept_folder().join(self.folder.file_name().unwrap_or_default()));
        Ok(())
    }
}

/// Removes the links to folders that have gone, as when an admin has emptied the scratch.
pub(super) fn prune_links() {
    for link in fs::read_dir(kept_folder()).into_iter().flatten().flatten() {
        if matches!(link.path().try_exists(), Ok(false)) {
            let _ = fs::remove_file(link.path());
        }
    }
    let _ = fs::remove_dir(kept_folder());
}

/// Gives each of this node's jobs a process that removes kept results when the job needs their room.
///
/// It takes root, since they may be another user's. So there is none while nothing is kept.
pub(super) fn offer_room() -> Result<()> {
    if !all(None).iter().any(|leftover| leftover.kept().is_some()) {
        return Ok(());
    }
    for job in job_ids().into_iter().filter_map(Job::load) {
        let socket = room_socket(job.id);
        // Binding fails if another hook has been here, or the job has just ended.
        let Some((scratch, Ok(listener))) = job.scratch.map(|it| (it, UnixListener::bind(&socket)))
        else {
            continue;
        };
        fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        chown(&socket, Some(job.user.uid), None)?;
        let mut command = program::myself("slurm");
        command.args(["room", &job.id.to_string()]).arg(scratch).env_clear().current_dir("/");
        // Slurm kills a hook's process group, and waits for the end of its output.
        command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
        command.stdin(OwnedFd::from(listener)).spawn().context("cannot offer room")?;
    }
    Ok(())
}

/// Ends the process that [`offer_room`] has started for a job, if any.
pub(super) fn withdraw_room(job_id: u32) {
    let Ok(mut stream) = UnixStream::connect(room_socket(job_id)) else { return };
    let _ = fs::remove_file(room_socket(job_id));
    let _ = stream.set_read_timeout(Some(DISMISSAL_PATIENCE));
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
        if instance_folder(job_id).symlink_metadata().is_err() && is_unattended() {
            let _ = fs::remove_file(room_socket(job_id));
            return None;
        }
    }
}

/// The process that [`offer_room`] starts. `scratch` is the job's own.
pub(crate) fn serve_room(job_id: u32, scratch: &Path) -> Result<()> {
    program::become_background(c"mayfly-room");
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let device = |path: &Path| path.metadata().map(|facts| facts.dev()).ok();
    while let Some(stream) = next_request(&listener, job_id) {
        let request = room::read_request(&stream);
        if !room_socket(job_id).exists() {
            // Its end tells the epilog that this process has gone.
            std::mem::forget(stream);
            break;
        }
        let Some(wanted_bytes) = request else { continue };
        // Two jobs that are short at once must not each remove something.
        let _turn = File::open(kept_folder()).inspect(|folder| drop(folder.lock()));
        let here = all(None).into_iter().filter(|it| device(&it.folder) == device(scratch));
        let mut kept: Vec<_> = here.filter_map(|it| Some((it.kept()?, it))).collect();
        kept.sort_by_key(|(kept, _)| *kept);
        let kept = kept.into_iter().map(|((_, bytes), leftover)| (leftover, bytes)).collect();
        room::grant(&stream, (scratch, wanted_bytes), kept, |leftover| {
            let cleared =
                leftover.clear(Some(format!("job {job_id} needed the room")), REMOVAL_PATIENCE);
            cleared.inspect_err(|error| alarm::log(&format!("{error:#}")))?;
            ensure!(!leftover.folder.exists(), "it is being rescued");
            Ok(())
        });
    }
    Ok(())
}
