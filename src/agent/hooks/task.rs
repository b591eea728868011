//! The task prolog, which Slurm runs as the user before the batch script and before each task.
//!
//! It waits for stage-in, and attaches the task to its node. If the start has failed, it prints the
//! reason into the job's output and fails the job.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, statfs};

use crate::agent::protocol::{self, KeeperRequest};
use crate::agent::start;
use crate::host::process;
use crate::host::shim::surrounding_node;
use crate::instance::Instance;
use crate::slurm::batch_script;
use crate::slurm::environment::{is_in_batch_script, job_id, number};
use crate::slurm::job_dirs::instance_dir;
use crate::slurm::job_state::Job;
use crate::ui::{exit, output, units};

const KEEPER_TIMEOUT: Duration = Duration::from_secs(5);

/// Prints what Slurm should do to the task: `export` lines, and `print` lines for its output.
pub(crate) fn prolog() -> Result<u8> {
    let Some(job) = job_id().and_then(Job::load) else { return Ok(exit::SUCCESS) };
    let is_batch = is_in_batch_script();
    let tell_keeper = |is_next| {
        if let Some(pid) = batch_script::pid().filter(|_| is_batch) {
            _ = protocol::send(
                &instance_dir(job.id),
                &KeeperRequest::BatchScript { pid, is_next },
                KEEPER_TIMEOUT,
            );
        }
    };
    tell_keeper(false);
    let printed =
        |text: &str| text.lines().map(|line| format!("print mayfly: {line}\n")).collect::<String>();
    // Once for the job: tasks that inherit the variables come from a script that has heard it.
    if surrounding_node().is_none() && number("SLURM_PROCID").unwrap_or(0) == 0 {
        output::print(printed(&job.notices.join("\n")))?;
    }
    let variables = environment(&job);
    if let (true, Ok(Some(instance))) = (is_batch, Instance::at(&instance_dir(job.id))) {
        let earlier = instance.spec().job.as_ref().and_then(|job| job.attempt.earlier_failure());
        output::print(printed(&earlier.unwrap_or_default()))?;
        if variables.is_ok() {
            tell_keeper(true);
        }
    }
    match variables {
        Ok(variables) => {
            for (name, value) in variables {
                output::print(
                    [b"export ", name.as_bytes(), b"=", value.as_bytes(), b"\n"].concat(),
                )?;
            }
            Ok(exit::SUCCESS)
        }
        Err(error) => {
            output::print(printed(&format!("this job has no file system: {error:#}")))?;
            Ok(exit::FAILURE)
        }
    }
}

fn environment(job: &Job) -> Result<Vec<(String, OsString)>> {
    if let Some(reason) = job.failure() {
        bail!(reason);
    }
    let dir = instance_dir(job.id);
    // The user may have removed the instance, or started another inside the job.
    let is_in_another =
        surrounding_node().is_some_and(|node| node.exists() && !node.starts_with(&dir));
    let Some(instance) = Instance::at(&dir)?.filter(|_| !is_in_another) else {
        return Ok(Vec::new());
    };
    let since = Instant::now();
    // `mayfly down` on another node does not wait until this machine's share has gone.
    let is_removed = || matches!(Instance::at(&dir), Ok(None));
    let opened = start::await_opening(&instance, &mut || {
        let timeout = job.start_timeout;
        ensure!(since.elapsed() < timeout, "stage-in took over {}", units::duration(timeout));
        ensure!(!is_removed(), "it has been removed");
        Ok(())
    });
    if is_removed() {
        return Ok(Vec::new());
    }
    opened?;
    let spec = instance.spec();
    ensure!(
        spec.shim.is_some()
            || statfs(&spec.mount).is_ok_and(|it| it.filesystem_type() == FUSE_SUPER_MAGIC),
        "the job has a mount namespace in which {} is not mounted; leave out --access fuse",
        spec.mount.display()
    );
    let mut variables = instance.environment(None)?;
    variables.extend(path_with_mayfly().map(|path| ("PATH".into(), path)));
    Ok(variables)
}

/// The task's `PATH` with this binary's directory at its end, if `mayfly` is not on it already.
fn path_with_mayfly() -> Option<OsString> {
    let mut dirs: Vec<_> = env::split_paths(&env::var_os("PATH")?).collect();
    if process::find_on_path("mayfly").is_some() {
        return None;
    }
    dirs.push(env::current_exe().ok()?.parent()?.to_owned());
    env::join_paths(dirs).ok().filter(|path| !path.as_bytes().contains(&b'\n'))
}
