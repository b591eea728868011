//! Writes a line for each call that the shim serves or refuses, if `MAYFLY_TRACE` asks for it.
//!
//! Nothing else in the shim writes to a program's output.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use crate::files::descriptors::{self, fact};
use crate::files::reading::Position;
use crate::files::writing;
use crate::process::settings;
use crate::sys::kernel::{self, Result};
use crate::sys::memory::{self, Buffers};
use crate::sys::text::Text;

const STRING_BYTES_SHOWN: usize = 512;

macro_rules! errno_name {
    ($error:expr; $($name:ident)*) => {
        match $error.0 {
            $(libc::$name => Some(stringify!($name)),)*
            _ => None,
        }
    };
}

fn errno_name(error: Errno) -> Option<&'static str> {
    errno_name!(error;
        E2BIG EACCES EADDRINUSE EAGAIN EBADF EBUSY ECONNREFUSED EEXIST EFAULT EFBIG EINTR EINVAL EIO
        EISDIR ELOOP EMFILE EMLINK ENAMETOOLONG ENODATA ENODEV ENOENT ENOEXEC ENOLCK ENOMEM ENOSPC
        ENOSYS ENOTDIR ENOTEMPTY ENOTTY ENXIO EOPNOTSUPP EOVERFLOW EPERM ERANGE EROFS ESPIPE ESTALE
        EXDEV)
}

fn push_signed(line: &mut Text, value: i64) -> Result<()> {
    line.push(if value < 0 { b"-" } else { b"" })?;
    line.push_number(value.unsigned_abs(), 10, 1)
}

/// Quotes a name so that it stays plain text on a terminal.
fn push_quoted(line: &mut Text, bytes: &[u8]) -> Result<()> {
    let mut escaped = bytes.iter().take(STRING_BYTES_SHOWN).flat_map(|byte| byte.escape_ascii());
    line.push(b"\"")?;
    escaped.try_for_each(|byte| line.push(&[byte]))?;
    line.push(if bytes.len() > STRING_BYTES_SHOWN { b"\"..." } else { b"\"" })
}

/// Shows a value as a `d`escriptor or int, a `n`umber, a `s`tring, in `o`ctal, or in he`x`.
fn push_argument(line: &mut Text, form: u8, value: usize) -> Result<()> {
    match form {
        b'd' if value as i32 == libc::AT_FDCWD => line.push(b"AT_FDCWD"),
        b'd' => push_signed(line, (value as i32).into()),
        b'n' => push_signed(line, value as i64),
        b's' if memory::path(value).is_ok() => push_quoted(line, memory::path(value)?.to_bytes()),
        b'o' => line.push(b"0").and_then(|()| line.push_number((value as u32).into(), 8, 1)),
        _ => line.push(b"0x").and_then(|()| line.push_number(value as u64, 16, 1)),
    }
}

/// Traces a call. `shown` has a letter for each argument to show.
#[cold]
pub(crate) fn served(name: &str, shown: &str, call: &Call, result: Result<usize>) {
    emit(|line| {
        line.push(name.trim_start_matches("SYS_").as_bytes())?;
        line.push(b"(")?;
        for (index, (form, value)) in shown.bytes().zip(call.args).enumerate() {
            line.push(if index > 0 { b", " } else { b"" })?;
            push_argument(line, form, value)?;
        }
        line.push(b") = ")?;
        match result {
            Ok(value) => push_signed(line, value as i64),
            Err(error) => match errno_name(error) {
                Some(name) => line.push(name.as_bytes()),
                None => push_signed(line, (-error.0).into()),
            },
        }
    });
}

/// Traces something that the shim cannot do for `subject`.
pub(crate) fn note(subject: &[u8], what: &str) {
    emit(|line| push_quoted(line, subject).and_then(|()| line.push(what.as_bytes())));
}

pub(crate) fn unpatched(object: &[u8], address: usize) {
    emit(|line| {
        push_quoted(line, object)?;
        line.push(b" has a system call that cannot be patched, at 0x")?;
        line.push_number(address as u64, 16, 1)
    });
}

fn emit(describe: impl FnOnce(&mut Text) -> Result<()>) {
    // A trace that cannot be written must not change what the program sees.
    let _ = try_emit(describe);
}

fn try_emit(describe: impl FnOnce(&mut Text) -> Result<()>) -> Result<usize> {
    let place = settings::get().trace;
    if place.is_empty() {
        return Ok(0);
    }
    let mut line = Text::numbered(b"mayfly[", kernel::query(libc::SYS_gettid).into())?;
    line.push(b"]: ")?;
    describe(&mut line)?;
    line.push(b"\n")?;
    let is_outside = settings::below_mount(place.to_bytes()).is_none();
    if place.to_bytes().starts_with(b"/") && is_outside {
        let file = kernel::open(place, libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND)?;
        return kernel::write(file.0, &line);
    }
    match descriptors::get(libc::STDERR_FILENO).filter(|found| found.is(fact::BACKING_FILE)) {
        Some(backing_file) => {
            writing::write_to(backing_file, Buffers::over(&*line), Position::Shared, 0)
        }
        None => kernel::write(libc::STDERR_FILENO, &line),
    }
}
