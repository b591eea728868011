//! What this machine has, and running its programs.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};

use crate::options::slurm_nodes;
use crate::report::Report;

/// A name for a directory to work in, which no other run has.
pub(crate) fn dir_name(purpose: &str) -> String {
    format!("mayfly-bench-{}-{purpose}", std::process::id())
}

/// Whether Mayfly can mount here; if not, the report says so.
pub(crate) fn has_fuse(report: &mut Report) -> bool {
    let device = fs::File::options().read(true).write(true).open("/dev/fuse");
    let usable =
        device.is_ok() && (nix::unistd::geteuid().is_root() || is_installed("fusermount3"));
    if !usable {
        report.note("FUSE is left out: it needs /dev/fuse and fusermount3".to_owned());
    }
    usable
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|dir| dir.join(program).is_file())
}

/// Whether all `programs` are installed; if not, the report says that `what` is left out.
pub(crate) fn require(programs: &[&str], what: &str, report: &mut Report) -> bool {
    let missing = programs.iter().find(|program| !is_installed(program));
    if let Some(program) = missing {
        report.note(format!("{what} is left out: {program} is not on PATH"));
    }
    missing.is_none()
}

/// Whether `python3` has PyTorch; if not, the report says that `what` is left out.
pub(crate) fn has_torch(what: &str, report: &mut Report) -> bool {
    let found = run(&["python3", "-c", "import torch"]).is_ok();
    if !found {
        report.note(format!("{what} is left out: python3 on PATH cannot import torch"));
    }
    found
}

pub(crate) fn command(words: &[impl AsRef<str>]) -> Command {
    let mut command = Command::new(words[0].as_ref());
    command.args(words[1..].iter().map(AsRef::as_ref));
    command
}

/// Runs a program to its successful end, and returns what it has printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} has failed: {}", errors.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub(crate) fn run(words: &[&str]) -> Result<String> {
    output(&mut command(words))
}

/// The seconds that `work` takes, and its result.
pub(crate) fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    let result = work()?;
    Ok((began.elapsed().as_secs_f64(), result))
}

/// Uses and frees this much memory, in small pages and then in huge ones, which the kernel takes
/// from other lists. A virtual machine hands idle pages back to its host, and the first file system
/// to need them again would pay several times its own cost for them.
pub(crate) fn touch_memory(bytes: u64) -> Result<()> {
    if slurm_nodes().is_none() {
        for advice in [Advice::NoHugePage, Advice::HugePage] {
            let mut memory = MmapMut::map_anon(bytes as usize)?;
            // A kernel without huge pages takes neither advice.
            _ = memory.advise(advice);
            memory.chunks_mut(4096).for_each(|page| page[0] = 1);
        }
    }
    Ok(())
}
