//! This program as a process: its exit statuses, its messages, and its other incarnations.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use mayfly_daemon::staging::printable;

use crate::logging;

/// Exit statuses. They are a promise to users; clap gives 2 to a wrong command line.
pub(crate) mod status {
    pub(crate) const SUCCESS: u8 = 0;
    pub(crate) const FAILURE: u8 = 1;
    /// The failure of `run` and `exec` themselves, told apart from COMMAND's as `env` does it.
    pub(crate) const WRAPPER_FAILURE: u8 = 125;
    pub(crate) const NOT_EXECUTABLE: u8 = 126;
    pub(crate) const NOT_FOUND: u8 = 127;

    pub(crate) fn of_signal(signal: i32) -> u8 {
        128 + signal as u8
    }
}

/// Tells the user something. A terminal that has gone away must not stop a stage-out.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(plain(message).as_bytes());
}

/// A message as users see it. A name in it must not be able to steer the terminal.
pub(crate) fn plain(message: impl Display) -> String {
    let message = format!("mayfly: {message}");
    let plain =
        |line: &str| if line.is_empty() { String::new() } else { printable(line.as_bytes()) };
    message.lines().map(|line| plain(line) + "\n").collect()
}

/// Writes a command's result. A reader that has had enough, like `head`, is no failure.
pub(crate) fn print(output: impl AsRef<[u8]>) -> io::Result<()> {
    match io::stdout().write_all(output.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Another process of this very binary, even if its file has been replaced or removed since.
pub(crate) fn myself(subcommand: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mayfly").arg(subcommand);
    command
}

/// Looks a program up as a shell would.
pub(crate) fn find_on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|facts| facts.is_file() && facts.mode() & 0o111 != 0)
    };
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders).map(|folder| folder.join(&name)).find(is_program)
}

/// Prepares a background process: its name in `ps`, which would be "exe", and its log.
pub(crate) fn become_background(name: &std::ffi::CStr) {
    let _ = nix::sys::prctl::set_name(name);
    logging::start();
}

/// Quotes a word for a POSIX shell.
pub(crate) fn quote(word: &[u8]) -> Vec<u8> {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-:+,@%".contains(byte);
    if !word.is_empty() && word.iter().all(plain) {
        return word.to_vec();
    }
    let pieces: Vec<&[u8]> = word.split(|byte| *byte == b'\'').collect();
    [b"'".as_slice(), &pieces.join(b"'\\''".as_slice()), b"'"].concat()
}
