//! `fcntl` and `ioctl`. Only what is known to be harmless reaches a placeholder.

use libc::{F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_SETLK, F_SETLKW, O_ACCMODE};
use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::locks;
use crate::files::descriptors::{self, Descriptor, fact};
use crate::files::{placeholder, reading};
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::{self, Result};
use crate::sys::memory;

const OPEN_FILE: u64 = fact::BACKING_FILE | fact::WHOLE_FILE | fact::DIRECTORY;

pub(crate) fn fcntl(call: &Call) -> Outcome {
    match call.args[1] as i32 {
        libc::F_GETFL => route::on_descriptor(call, OPEN_FILE | fact::PATH_ONLY, flags),
        libc::F_SETFL => route::on_descriptor(call, OPEN_FILE, |file| set_flags(call, file)),
        command @ (F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW) => {
            route::on_checked_descriptor(call, OPEN_FILE, |file| {
                locks::fcntl(file, command, call.args[2])
            })
        }
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => {
            descriptors::copy_if_elsewhere(call.args[0] as i32, || kernel::run(call))
                .map_or(Outcome::Pass, Outcome::Native)
        }
        // These would watch the placeholder, and so miss every change.
        libc::F_SETLEASE | libc::F_NOTIFY => {
            route::on_descriptor(call, OPEN_FILE, |_| Err(Errno::EINVAL))
        }
        _ => Outcome::Pass,
    }
}

fn flags(file: Descriptor) -> Result<usize> {
    let own = placeholder::MARK | placeholder::WRITE_ONLY_MARK;
    let mut flags = kernel::status_flags(file.fd)? & !own;
    if file.is(fact::PATH_ONLY) {
        flags &= !libc::O_DIRECTORY;
    } else if !file.is(fact::READS) {
        flags = flags & !O_ACCMODE | libc::O_WRONLY;
    }
    Ok(flags as usize)
}

fn set_flags(call: &Call, file: Descriptor) -> Result<usize> {
    let mut call = *call;
    // A backing file is read with no regard for alignment.
    call.args[2] = call.args[2] & !(libc::O_DIRECT as usize) | placeholder::MARK as usize;
    kernel::run(&call)?;
    let appends = call.args[2] as i32 & libc::O_APPEND != 0;
    file.set(fact::APPENDS, appends);
    // Any other descriptor of the file may share the description.
    for other in descriptors::used_among(0, u32::MAX).filter_map(descriptors::get_if_used) {
        if other.ino == file.ino && other.fd != file.fd {
            other.set(fact::APPENDS, kernel::status_flags(other.fd)? & libc::O_APPEND != 0);
        }
    }
    Ok(0)
}

pub(crate) fn ioctl(call: &Call) -> Outcome {
    let is_ours = |fd: i32| descriptors::get(fd).is_some_and(|file| file.is(OPEN_FILE));
    let request = call.args[1] as u32 as libc::Ioctl;
    let source = match request {
        libc::FIOCLEX | libc::FIONCLEX | libc::FIONBIO => return Outcome::Pass,
        libc::FICLONE => Some(call.args[2] as i32),
        // The structure starts with the source's descriptor.
        libc::FICLONERANGE => memory::load::<i64>(call.args[2]).ok().map(|fd| fd as i32),
        _ => None,
    };
    match source.map(|source| (is_ours(source), is_ours(call.args[0] as i32))) {
        Some((true, true)) => Outcome::Served(Err(Errno::EOPNOTSUPP)),
        Some((true, false) | (false, true)) => Outcome::Served(Err(Errno::EXDEV)),
        _ => route::on_descriptor(call, OPEN_FILE, |file| {
            if request != libc::FIONREAD || file.is(fact::DIRECTORY) {
                return Err(Errno::ENOTTY);
            }
            let size = reading::attr_of(file)?.size;
            let left = size.saturating_sub(kernel::seek(file.fd, 0, libc::SEEK_CUR)?);
            memory::store(call.args[2], left.min(i32::MAX as u64) as i32).map(|()| 0)
        }),
    }
}
