//! The timed work, done with plain system calls. What is read is checked.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::task::{Action, SMALL_FILE_BYTES, STREAM_CALL_BYTES, STRIDE_BYTES, Task};
use super::timing::{repeat, scramble};
use super::{namespace, tcp};

const RANDOM_READ_BYTES: usize = 4096;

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

/// By whole paths: some baselines have no `unlinkat`. Others list names that another node has just
/// removed.
pub(super) fn remove_tree(dir: &Path) -> Result<()> {
    let entries = fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
    for entry in entries {
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        } else if let Err(error) = fs::remove_file(entry.path()) {
            ensure!(error.kind() == ErrorKind::NotFound, error);
        }
    }
    Ok(fs::remove_dir(dir)?)
}

fn run(words: &[String]) -> Result<()> {
    let (program, arguments) = words.split_first().context("no program")?;
    let status = Command::new(program).args(arguments).stdout(Stdio::null()).status()?;
    ensure!(status.success(), "{program} has failed");
    Ok(())
}

/// Returns a sample of the operations' latencies, in microseconds.
pub(super) fn perform(task: &Task, dir: &Path, buffer: &mut [u8]) -> Result<Vec<f64>> {
    let Task { owner, count, .. } = *task;
    let file = |index: u64| dir.join(format!("file.{owner}.{index}"));
    let pages = (STREAM_CALL_BYTES / RANDOM_READ_BYTES) as u64;
    match task.action {
        Action::MakeDir => repeat(1, |_| Ok(fs::create_dir(dir)?)),
        Action::RemoveDir => repeat(1, |_| remove_tree(dir)),
        Action::Namespace(layout, step) => namespace::perform(layout, step, task, dir),
        Action::Run(ref words) => repeat(count, |_| run(words)),
        Action::Exchange { ref addresses, peers } => {
            repeat(1, |_| tcp::exchange(addresses, owner as usize, peers, count, buffer))
        }
        Action::MakeDirs => repeat(count, |index| Ok(fs::create_dir(file(index))?)),
        Action::Create => repeat(count, |index| Ok(File::create_new(file(index)).map(drop)?)),
        Action::Stat => repeat(count, |index| Ok(nix::sys::stat::stat(&file(index)).map(drop)?)),
        Action::Remove => repeat(count, |index| Ok(fs::remove_file(file(index))?)),
        Action::WriteSmall => repeat(count, |index| {
            stamp(&mut buffer[..SMALL_FILE_BYTES], index);
            let mut file = File::create_new(file(index))?;
            file.write_all(&buffer[..SMALL_FILE_BYTES])?;
            Ok(nix::unistd::close(file)?)
        }),
        Action::ReadSmall | Action::ReadShuffled => {
            let mut order: Vec<u64> = (0..count).collect();
            if matches!(task.action, Action::ReadShuffled) {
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
                .open(dir.join("shared"))?;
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
