//! How to tell, without asking Slurm, that a job is over though its epilog has not come.
//!
//! The task prolog notes which process is the batch script. When that has gone, its keeper tells
//! every node, and each leaves by itself if its epilog stays away.

use std::fs;
use std::time::Instant;

use mayfly_daemon::control::Note;

use crate::instance::Instance;
use crate::slurm::environment::number;
use crate::slurm::folders::instance_folder;

/// In the instance folder: the batch script's process id and start time.
const BATCH_SCRIPT_FILE: &str = "batch-script";

/// A keeper's watch on its job.
#[derive(Default)]
pub(crate) struct JobWatch {
    over_since: Option<Instant>,
    announcing: bool,
}

impl JobWatch {
    /// Call this every second or so. It does not block.
    pub(crate) fn epilog_is_overdue(&mut self, instance: &Instance) -> bool {
        if !self.announcing && batch_script_has_ended(instance) {
            self.announcing = true;
            let instance = instance.clone();
            std::thread::spawn(move || announce_if_over(&instance));
        }
        if instance.note(Note::Over).is_none() {
            return false;
        }
        // Late enough for this node's tasks to have been killed, and in time for the barrier.
        let grace = instance.plan().barrier_deadline * 3 / 4;
        self.over_since.get_or_insert_with(Instant::now).elapsed() > grace
    }
}

/// Tells every node that the job is over, if this one knows it and they may not.
pub(crate) fn announce_if_over(instance: &Instance) {
    if batch_script_has_ended(instance) && instance.note(Note::Over).is_none() {
        let _ = instance.announce(Note::Over, String::new());
    }
}

fn batch_script_has_ended(instance: &Instance) -> bool {
    let noted =
        fs::read_to_string(instance.plan().folder.join(BATCH_SCRIPT_FILE)).unwrap_or_default();
    let process = noted.strip_suffix('\n').and_then(|noted| noted.split_once(' '));
    // Only a process that is certainly gone counts: this ends the file system.
    process.is_some_and(|(pid, started)| match start_time(pid) {
        Ok(now) => now != started,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound && is_gone(pid),
    })
}

/// `/proc` may hide a process that `kill` still finds.
fn is_gone(pid: &str) -> bool {
    let signalled = |pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None);
    pid.parse().is_ok_and(|pid| signalled(pid) == Err(nix::Error::ESRCH))
}

fn start_time(pid: &str) -> std::io::Result<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    Ok(after_name.split_whitespace().nth(19).unwrap_or_default().to_owned())
}

/// In the task prolog of a batch script: notes the process that is about to become the script.
pub(crate) fn note_batch_script(job_id: u32) {
    let Some(pid) = number::<u32>("SLURM_TASK_PID").map(|pid| pid.to_string()) else { return };
    if let Ok(started) = start_time(&pid) {
        let _ = fs::write(
            instance_folder(job_id).join(BATCH_SCRIPT_FILE),
            format!("{pid} {started}\n"),
        );
    }
}
