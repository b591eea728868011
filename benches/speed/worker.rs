//! The client process: this program again, started on a node of the file system under test.
//!
//! It does one task for each line of its input, with plain system calls, checks what it reads, and
//! answers with a line. It is spared Ctrl-C, and removes the folder that it has left when its input
//! ends.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};
use serde::{Deserialize, Serialize};

use crate::target::Target;
use crate::{growth, overhead, trees};

pub(crate) const ARGUMENT: &str = "--worker";
pub(crate) const SMALL_FILE_BYTES: usize = 110_000;
pub(crate) const STREAM_CALL_BYTES: usize = 1 << 20;
/// IO500's "hard" transfer size.
pub(crate) const STRIDE_BYTES: usize = 47_008;
const RANDOM_READ_BYTES: usize = 4096;
/// Reading the clock costs a tenth of a stat on tmpfs, so only some operations are timed.
const TIMED_EVERY: u64 = 16;
const REMOVE_TRIES: u32 = 10;

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) enum Action {
    MakeFolder,
    RemoveFolder,
    Create,
    Stat,
    StatMissing,
    SetMode,
    SetTimes,
    /// To another name and back.
    Rename,
    Remove,
    WriteSmall,
    ReadSmall,
    ReadShuffled,
    WriteStream,
    ReadStream,
    WriteStrided {
        writers: u64,
    },
    ReadRandom {
        file_bytes: u64,
    },
    Growth(growth::Layout, growth::Step),
    Start(overhead::Program),
    Tree(trees::Step),
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Task {
    pub(crate) action: Action,
    /// Under the root of the file system, unless it is absolute.
    pub(crate) folder: String,
    /// The node whose files these are.
    pub(crate) owner: u64,
    pub(crate) count: u64,
}

impl Task {
    /// A task on each client's own files.
    pub(crate) fn own(action: Action, folder: &str, count: u64) -> Task {
        Task { action, folder: folder.to_owned(), owner: 0, count }
    }
}

#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Done {
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) latencies_us: Vec<f64>,
}

/// The driver's end.
pub(crate) struct Worker {
    file_system: String,
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Worker {
    pub(crate) fn start(target: &Target, node: u16) -> Result<Worker> {
        let mut command = target.command(node, std::env::current_exe()?);
        command.process_group(0);
        let child = command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot start a client for {}", target.name))?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Worker { file_system: target.name.clone(), input: child.stdin.take(), output, child })
    }

    pub(crate) fn begin(&mut self, task: &Task) -> Result<()> {
        let line = serde_json::to_string(task)? + "\n";
        let mut input = self.input.as_ref().context("no pipe")?;
        input.write_all(line.as_bytes()).with_context(|| self.failure())
    }

    pub(crate) fn finish(&mut self) -> Result<Done> {
        // A baseline's preloaded library may print lines of its own.
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| serde_json::from_str(&line).ok()).with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("a client of {} has ended", self.file_system)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.input.take();
        _ = self.child.wait();
    }
}

pub(crate) fn serve() -> Result<()> {
    let mut made = None;
    let served = serve_tasks(&mut made);
    // Another client may still be adding to it.
    if let Some(folder) = made.filter(|_| std::env::var_os("BENCH_DIR").is_some()) {
        for _ in 0..REMOVE_TRIES {
            if remove_tree(&folder).is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
    served
}

fn serve_tasks(made: &mut Option<PathBuf>) -> Result<()> {
    let root = std::env::var_os("BENCH_DIR").or_else(|| std::env::var_os("MAYFLY_MOUNT"));
    let root = PathBuf::from(root.context("no folder to work in")?);
    // Not zeros, which a file system might treat specially.
    let mut buffer: Vec<u8> =
        (0..STREAM_CALL_BYTES as u64).map(|index| scramble(index) as u8).collect();
    for line in std::io::stdin().lines() {
        let task: Task = serde_json::from_str(&line?)?;
        let folder = root.join(&task.folder);
        let (began, cpu_before) = (Instant::now(), cpu_seconds()?);
        let latencies_us = perform(&task, &folder, &mut buffer)
            .with_context(|| format!("{task:?} in {}", root.display()))?;
        let done = Done {
            seconds: began.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds()? - cpu_before,
            latencies_us,
        };
        match task.action {
            Action::MakeFolder => *made = Some(folder),
            Action::RemoveFolder => *made = None,
            _ => {}
        }
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&done)?)?;
    }
    Ok(())
}

fn cpu_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

pub(crate) fn scramble(number: u64) -> u64 {
    let number = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (number ^ number >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

/// Marks every page of a buffer with its place, so that a reader can tell wrong bytes.
fn stamp(buffer: &mut [u8], place: u64) {
    for (page, bytes) in (place..).zip(buffer.chunks_mut(RANDOM_READ_BYTES)) {
        bytes[..8].copy_from_slice(&page.to_le_bytes());
    }
}

fn check_stamp(buffer: &[u8], place: u64) -> Result<()> {
    let last = (buffer.len() - 1) / RANDOM_READ_BYTES;
    let stamped = |page: usize| {
        buffer[page * RANDOM_READ_BYTES..][..8] == (place + page as u64).to_le_bytes()
    };
    ensure!(stamped(0) && stamped(last), "read wrong bytes");
    Ok(())
}

pub(crate) fn repeat(count: u64, mut operation: impl FnMut(u64) -> Result<()>) -> Result<Vec<f64>> {
    let mut latencies_us = Vec::new();
    for index in 0..count {
        let began = (index % TIMED_EVERY == 0 || count < 1024).then(Instant::now);
        operation(index)?;
        latencies_us.extend(began.map(|began| began.elapsed().as_secs_f64() * 1e6));
    }
    Ok(latencies_us)
}

/// By whole paths: some baselines have no `unlinkat`.
fn remove_tree(folder: &Path) -> Result<()> {
    let entries = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    for entry in entries {
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(fs::remove_dir(folder)?)
}

fn perform(task: &Task, folder: &Path, buffer: &mut [u8]) -> Result<Vec<f64>> {
    let Task { action, owner, count, .. } = *task;
    let file = |index: u64| folder.join(format!("file.{owner}.{index}"));
    let pages = (STREAM_CALL_BYTES / RANDOM_READ_BYTES) as u64;
    match action {
        Action::MakeFolder => repeat(1, |_| Ok(fs::create_dir(folder)?)),
        Action::RemoveFolder => repeat(1, |_| remove_tree(folder)),
        Action::Growth(layout, step) => growth::perform(layout, step, task, folder),
        Action::Start(program) => repeat(count, |_| program.run()),
        Action::Tree(step) => repeat(1, |_| step.run(folder)),
        Action::Create => repeat(count, |index| Ok(File::create_new(file(index)).map(drop)?)),
        Action::Stat => repeat(count, |index| Ok(nix::sys::stat::stat(&file(index)).map(drop)?)),
        Action::StatMissing => repeat(count, |index| {
            ensure!(nix::sys::stat::stat(&file(index)).is_err(), "a removed file is still there");
            Ok(())
        }),
        Action::SetMode => repeat(count, |index| {
            Ok(fs::set_permissions(file(index), fs::Permissions::from_mode(0o600))?)
        }),
        Action::SetTimes => repeat(count, |index| {
            let time = TimeVal::seconds(index as i64);
            Ok(nix::sys::stat::utimes(&file(index), &time, &time)?)
        }),
        Action::Rename => repeat(count, |index| {
            let (name, other) = (file(index), folder.join("renamed"));
            fs::rename(&name, &other)?;
            Ok(fs::rename(other, name)?)
        }),
        Action::Remove => repeat(count, |index| Ok(fs::remove_file(file(index))?)),
        Action::WriteSmall => repeat(count, |index| {
            stamp(&mut buffer[..SMALL_FILE_BYTES], index);
            let mut file = File::create_new(file(index))?;
            file.write_all(&buffer[..SMALL_FILE_BYTES])?;
            Ok(nix::unistd::close(file)?)
        }),
        Action::ReadSmall | Action::ReadShuffled => {
            let mut order: Vec<u64> = (0..count).collect();
            if matches!(action, Action::ReadShuffled) {
                order.sort_by_key(|index| scramble(*index));
            }
            repeat(count, |turn| {
                let index = order[turn as usize];
                File::open(file(index))?.read_exact(&mut buffer[..SMALL_FILE_BYTES])?;
                check_stamp(&buffer[..SMALL_FILE_BYTES], index)
            })
        }
        Action::WriteStream => {
            let mut file = File::create_new(file(0))?;
            let latencies = repeat(count, |index| {
                stamp(buffer, index * pages);
                Ok(file.write_all(buffer)?)
            });
            file.sync_all()?;
            latencies
        }
        Action::ReadStream => {
            let mut file = File::open(file(0))?;
            repeat(count, |index| {
                file.read_exact(buffer)?;
                check_stamp(buffer, index * pages)
            })
        }
        Action::WriteStrided { writers } => {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(folder.join("shared"))?;
            let offset = |index: u64| (index * writers + owner) * STRIDE_BYTES as u64;
            let latencies = repeat(count, |index| {
                Ok(file.write_all_at(&buffer[..STRIDE_BYTES], offset(index))?)
            });
            file.sync_all()?;
            latencies
        }
        Action::ReadRandom { file_bytes } => {
            let (file, buffer) = (File::open(file(0))?, &mut buffer[..RANDOM_READ_BYTES]);
            repeat(count, |index| {
                let page = scramble(index) % (file_bytes / RANDOM_READ_BYTES as u64);
                file.read_exact_at(buffer, page * RANDOM_READ_BYTES as u64)?;
                check_stamp(buffer, page)
            })
        }
    }
}
