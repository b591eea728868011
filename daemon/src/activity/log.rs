//! The log that the processes of an instance share on one machine.
//!
//! It is their standard error: a file in the instance directory, which is usually in memory. So when it
//! grows too large, it takes the place of the older half, and starts again.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

const FILE: &str = "log";
const OLDER_FILE: &str = "log.old";
const HALF_BYTES_MAX: u64 = 8 << 20;

/// The log in an instance directory.
pub fn path(dir: &Path) -> PathBuf {
    dir.join(FILE)
}

/// Writes to standard error, and keeps that small if it is a log.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let facts = nix::sys::stat::fstat(io::stderr().as_fd())?;
        if facts.st_size as u64 > HALF_BYTES_MAX {
            let log = fs::read_link("/proc/self/fd/2")?;
            if log.ends_with(FILE) {
                // Other processes have it open, so it cannot be renamed.
                let _ = fs::copy(&log, log.with_file_name(OLDER_FILE));
                nix::unistd::ftruncate(io::stderr().as_fd(), 0)?;
            }
        }
        io::stderr().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The last lines of the log in an instance directory, up to about `bytes_max` of them.
pub fn tail(dir: &Path, bytes_max: u64) -> String {
    let newer = end_of(&path(dir), bytes_max).unwrap_or_default();
    let rest = bytes_max.saturating_sub(path(dir).metadata().map_or(0, |facts| facts.len()));
    end_of(&dir.join(OLDER_FILE), rest).unwrap_or_default() + &newer
}

fn end_of(path: &Path, bytes_max: u64) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let start = file.metadata()?.len().saturating_sub(bytes_max);
    file.seek(SeekFrom::Start(start))?;
    file.take(bytes_max).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.split_inclusive('\n').skip(usize::from(start > 0)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_has_whole_lines_from_both_halves() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(OLDER_FILE), "first\nsecond\n").unwrap();
        fs::write(path(dir.path()), "third\nfourth\n").unwrap();
        assert_eq!(tail(dir.path(), 1000), "first\nsecond\nthird\nfourth\n");
        assert_eq!(tail(dir.path(), 22), "second\nthird\nfourth\n");
        assert_eq!(tail(dir.path(), 9), "fourth\n");
    }
}
