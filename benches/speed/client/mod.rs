//! The client process: this program again, started on a node of the file system under test.
//!
//! It does one task for each line of its input, and answers with a line. It is spared Ctrl-C, and
//! removes the directory that it has left when its input ends.

mod namespace;
mod task;
mod tcp;
mod timing;
mod work;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

pub(crate) use self::task::*;
pub(crate) use self::timing::scramble;
use self::work::{perform, remove_tree};

pub(crate) const ARGUMENT: &str = "--client";
/// The root of a file system other than Mayfly.
pub(crate) const DIR_VARIABLE: &str = "BENCH_DIR";
const REMOVE_TRIES: u32 = 10;

pub(crate) fn serve() -> Result<()> {
    let mut made = None;
    let served = serve_tasks(&mut made);
    // Another client may still be adding to it.
    if let Some(dir) = made.filter(|_| std::env::var_os(DIR_VARIABLE).is_some()) {
        for _ in 0..REMOVE_TRIES {
            if remove_tree(&dir).is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
    served
}

fn serve_tasks(made: &mut Option<PathBuf>) -> Result<()> {
    let root = std::env::var_os(DIR_VARIABLE).or_else(|| std::env::var_os("MAYFLY_MOUNT"));
    let root = PathBuf::from(root.context("no directory to work in")?);
    // Not zeros, which a file system might treat specially.
    let mut buffer: Vec<u8> =
        (0..STREAM_CALL_BYTES as u64).map(|index| scramble(index) as u8).collect();
    for line in std::io::stdin().lines() {
        let task: Task = serde_json::from_str(&line?)?;
        let dir = root.join(&task.dir);
        let (began, cpu_before) = (Instant::now(), cpu_seconds(UsageWho::RUSAGE_SELF)?);
        let latencies_us = perform(&task, &dir, &mut buffer)
            .with_context(|| format!("{task:?} in {}", root.display()))?;
        let done = Done {
            seconds: began.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds(UsageWho::RUSAGE_SELF)? - cpu_before,
            latencies_us,
        };
        match task.action {
            Action::MakeDir => *made = Some(dir),
            Action::RemoveDir => *made = None,
            _ => {}
        }
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&done)?)?;
    }
    Ok(())
}

pub(crate) fn cpu_seconds(who: UsageWho) -> Result<f64> {
    let usage = getrusage(who)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}
