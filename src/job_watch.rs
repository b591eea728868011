//! How to tell, without asking Slurm, that a job is over though its epilog has not come.
//!
//! The task prolog notes which process is the batch script. When that has gone, its keeper tells
//! every node, and each leaves by itself if its epilog stays away.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use mayfly_daemon::control::Note;

use crate::alarm;
use crate::instance::Instance;
use crate::orders::{BatchScript, WISH_SOCKET};
use crate::slurm::environment::number;
use crate::slurm::folders::instance_folder;

/// In the instance folder: the batch script's process id and start time.
const BATCH_SCRIPT_FILE: &str = "batch-script";
/// How long the rest of a site's task prolog may take.
const EXEC_PATIENCE: Duration = Duration::from_secs(60);
const EXEC_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const KEEPER_PATIENCE: Duration = Duration::from_secs(5);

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

/// Last in the task prolog of a batch script: has the keeper [`note_output`].
pub(crate) fn introduce_batch_script(instance: &Instance) {
    let Some(pid) = number("SLURM_TASK_PID") else { return };
    let _ = UnixStream::connect(instance.plan().folder.join(WISH_SOCKET)).and_then(|mut keeper| {
        keeper.set_read_timeout(Some(KEEPER_PATIENCE))?;
        keeper.write_all((serde_json::to_string(&BatchScript { pid })? + "\n").as_bytes())?;
        keeper.read(&mut [0])
    });
}

/// Tells every node where the job's output goes, so that any of them can add a failure to it.
///
/// Slurm tells no hook, and the script's descriptors cannot be seen until it runs.
pub(crate) fn note_output(folder: &Path, BatchScript { pid }: BatchScript) {
    let (pid, since) = (pid.to_string(), Instant::now());
    let output = loop {
        match alarm::output_of(&pid) {
            None if since.elapsed() < EXEC_PATIENCE && !is_gone(&pid) => {
                std::thread::sleep(EXEC_CHECK_INTERVAL);
            }
            output => break output,
        }
    };
    if let (Some(output), Ok(Some(instance))) = (output, Instance::at(folder)) {
        let _ = instance.announce(Note::Output, output.display().to_string());
    }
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
