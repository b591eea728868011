//! The task prolog, which Slurm runs as the user before the batch script and before each task.
//!
//! It waits for stage-in, and attaches the task to its node. If the start has failed, it prints the
//! reason into the job's output and fails the job.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::job::Job;
use crate::instance::Instance;
use crate::program::{self, status};
use crate::shim::surrounding_node;
use crate::slurm::environment::{job_id, number, variable};
use crate::slurm::folders::instance_folder;
use crate::{job_result, job_watch, lifecycle, units};

/// Prints what Slurm should do to the task: `export` lines, and `print` lines for its output.
pub(crate) fn prolog() -> Result<u8> {
    let Some(job) = job_id().and_then(Job::load) else { return Ok(status::SUCCESS) };
    let is_batch = variable("SLURM_STEP_ID").is_none();
    if is_batch {
        job_watch::note_batch_script(job.id);
    }
    let printed =
        |text: &str| text.lines().map(|line| format!("print mayfly: {line}\n")).collect::<String>();
    // Once for the job: tasks that inherit the variables come from a script that has heard it.
    if surrounding_node().is_none() && number("SLURM_PROCID").unwrap_or(0) == 0 {
        program::print(printed(&job.notices.join("\n")))?;
    }
    let variables = environment(&job);
    if let (true, Ok(Some(instance))) = (is_batch, Instance::at(&instance_folder(job.id))) {
        let earlier = instance.plan().job.as_ref().and_then(job_result::earlier_failure);
        program::print(printed(&earlier.unwrap_or_default()))?;
        if variables.is_ok() {
            job_watch::introduce_batch_script(&instance);
        }
    }
    match variables {
        Ok(variables) => {
            for (name, value) in variables {
                program::print(
                    [b"export ", name.as_bytes(), b"=", value.as_bytes(), b"\n"].concat(),
                )?;
            }
            Ok(status::SUCCESS)
        }
        Err(error) => {
            program::print(printed(&format!("this job has no file system: {error:#}")))?;
            Ok(status::FAILURE)
        }
    }
}

fn environment(job: &Job) -> Result<Vec<(&'static str, OsString)>> {
    if let Some(reason) = job.failure() {
        bail!(reason);
    }
    let folder = instance_folder(job.id);
    // The user may have removed the instance, or started another inside the job.
    let is_in_another =
        surrounding_node().is_some_and(|node| node.exists() && !node.starts_with(&folder));
    let Some(instance) = Instance::at(&folder)?.filter(|_| !is_in_another) else {
        return Ok(Vec::new());
    };
    let since = Instant::now();
    // `mayfly down` on another node does not wait until this machine's share has gone.
    let is_removed = || matches!(Instance::at(&folder), Ok(None));
    let opened = lifecycle::await_opening(&instance, &mut || {
        let patience = job.start_patience;
        ensure!(since.elapsed() < patience, "stage-in took over {}", units::duration(patience));
        ensure!(!is_removed(), "it has been removed");
        Ok(())
    });
    if is_removed() {
        return Ok(Vec::new());
    }
    opened?;
    let mut variables = instance.environment(None)?;
    variables.extend(path_with_mayfly().map(|path| ("PATH", path)));
    Ok(variables)
}

/// The task's `PATH` with this binary's folder at its end, if `mayfly` is not on it already.
fn path_with_mayfly() -> Option<OsString> {
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH")?).collect();
    if program::find_on_path("mayfly").is_some() {
        return None;
    }
    folders.push(env::current_exe().ok()?.parent()?.to_owned());
    env::join_paths(folders).ok().filter(|path| !path.as_bytes().contains(&b'\n'))
}
