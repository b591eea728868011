//! `mayfly exec`, `mayfly env` and `mayfly container`: the ways to attach a program to a node.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::signal::{SigSet, Signal};

use crate::agent::start;
use crate::host::{process, shim};
use crate::instance::{Instance, container};
use crate::ui::options::Selection;
use crate::ui::{exit, output};

#[derive(Args)]
struct Attachment {
    #[command(flatten)]
    selection: Selection,

    /// The node, from 0 [default: the surrounding one, else the first on this machine]
    #[arg(long, value_name = "K")]
    node: Option<u16>,
}

/// Become COMMAND, attached to a node
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly exec --name work --node 1 -- sh -c 'ls $MAYFLY_MOUNT'")]
pub(super) struct Exec {
    #[command(flatten)]
    attachment: Attachment,

    /// The program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub(super) fn run(self) -> Result<u8> {
        let Attachment { selection, node } = self.attachment;
        let instance = find_open(&selection)?;
        let error = attached(&instance, node)?.arg("--").args(&self.command).exec();
        Err(error).context("cannot start the command")
    }
}

/// Become a container runtime, with the options that attach its container to a node
#[derive(Args)]
#[command(after_help = "\
RUNTIME is bwrap, ch-run, docker, podman, or srun with pyxis. Apptainer needs no such command.

Example:
  mayfly container -- podman run --rm IMAGE python train.py")]
pub(super) struct Container {
    #[command(flatten)]
    attachment: Attachment,
    /// The runtime, and its arguments
    #[arg(last = true, required = true, value_name = "RUNTIME")]
    command: Vec<OsString>,
}

impl Container {
    pub(super) fn run(mut self) -> Result<u8> {
        let Attachment { selection, node } = self.attachment;
        let instance = find_open(&selection)?;
        container::add_options(&instance, &instance.attachment(node)?, &mut self.command)?;
        let mut runtime = process::myself("become");
        runtime.envs(instance.environment(node)?).arg("--").args(&self.command);
        // A runtime must see the real folders, to bind them. Only srun passes its own variables on.
        if !Path::new(&self.command[0]).ends_with("srun") {
            shim::detach(&mut runtime);
        }
        Err(runtime.exec()).context("cannot start the command")
    }
}

/// The shell of `salloc` starts while the hooks are still staging in.
fn find_open(selection: &Selection) -> Result<Instance> {
    let instance = Instance::find(selection.name.as_deref())?;
    if instance.spec().job.is_some() {
        start::await_opening(&instance, &mut || Ok(()))?;
    }
    Ok(instance)
}

/// Starts `command` as a child that is attached to the instance and dies with this process.
pub(super) fn spawn(instance: &Instance, command: &[OsString]) -> Result<Child> {
    let mut child = attached(instance, None)?;
    child.arg(format!("--parent={}", std::process::id())).arg("--").args(command);
    child.spawn().context("cannot start the command")
}

fn attached(instance: &Instance, node: Option<u16>) -> Result<Command> {
    let mut command = process::myself("become");
    command.envs(instance.environment(node)?);
    Ok(command)
}

/// The last step before COMMAND. It has the shim loaded, so COMMAND may itself be in the mount.
#[derive(Args)]
pub(super) struct Become {
    #[arg(long)]
    parent: Option<i32>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Become {
    /// Returns only if COMMAND cannot be run, with the status that a shell would give.
    pub(super) fn run(self) -> Result<u8> {
        if let Some(parent) = self.parent {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            ensure!(nix::unistd::getppid().as_raw() == parent, "`mayfly run` has ended");
            SigSet::empty().thread_set_mask()?;
        }
        let error = Command::new(&self.command[0]).args(&self.command[1..]).exec();
        output::say(format_args!("cannot run {}: {error}", self.command[0].display()));
        Ok(if error.kind() == ErrorKind::NotFound { exit::NOT_FOUND } else { exit::NOT_EXECUTABLE })
    }
}

/// Print the exports that attach the programs of a shell to a node
#[derive(Args)]
#[command(after_help = "\
The shell itself is not attached, only what it starts: for `cd` and `>`, start another shell.

Example:
  eval \"$(mayfly env --name work)\"")]
pub(super) struct Env {
    #[command(flatten)]
    attachment: Attachment,
}

impl Env {
    pub(super) fn run(self) -> Result<()> {
        let Attachment { selection, node } = self.attachment;
        let mut text = Vec::new();
        for (name, value) in find_open(&selection)?.environment(node)? {
            text.extend(format!("export {name}=").bytes());
            text.extend(output::quote(value.as_bytes()));
            text.push(b'\n');
        }
        Ok(output::print(text)?)
    }
}
