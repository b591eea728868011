//! Messages on standard error, and results on standard output.

use std::fmt::Display;
use std::io;
use std::io::Write;

use mayfly_staging::printable;

/// A stage-out can miss thousands of files. The result file and the daemons' logs list them.
const LINES_MAX: usize = 12;

/// Tells the user something. A terminal that has gone away must not stop a stage-out.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(plain(message).as_bytes());
}

/// Tells the user of an error and its causes.
pub(crate) fn say_error(error: &anyhow::Error) {
    say(format_args!("{error:#}"));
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

/// Quotes a word for a POSIX shell.
pub(crate) fn quote(word: &[u8]) -> Vec<u8> {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-:+,@%".contains(byte);
    if !word.is_empty() && word.iter().all(plain) {
        return word.to_vec();
    }
    let pieces: Vec<&[u8]> = word.split(|byte| *byte == b'\'').collect();
    [b"'".as_slice(), &pieces.join(b"'\\''".as_slice()), b"'"].concat()
}

/// Keeps the first lines, which have the reason, and the last, which say what to do.
pub(crate) fn abridged(message: &str) -> String {
    let mut lines: Vec<_> = message.lines().collect();
    if lines.len() > LINES_MAX {
        lines.splice(LINES_MAX - 4..lines.len() - 3, ["  ..."]);
    }
    lines.join("\n")
}
