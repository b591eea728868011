//! `flock`, `fcntl` and OFD locks. They live at the inode's owner, not in the kernel.
//!
//! A description is known to the daemon by a token: a byte of its placeholder that it alone locks.
//! The kernel drops that with the description, however it ends, and shows it in `fdinfo`.

use mayfly_patcher::Call;
use mayfly_protocol::layout::FIRST_TOKEN_BYTE;
use mayfly_protocol::message::{LockHolder, Reply, Request};
use mayfly_protocol::{Errno, Ino, LockMode, LockRange};

use crate::client::{self, Client, attach};
use crate::files::descriptors::{Descriptor, fact};
use crate::files::{pins, reading, writing};
use crate::paths::route::{self, Outcome};
use crate::process::fork::PROCESS;
use crate::sys::kernel::{self, Result};
use crate::sys::text::{Text, parse_decimal};
use crate::sys::{memory, signals};

/// The token in a line such as `lock: 1: OFDLCK ADVISORY READ -1 00:1a:77 4096 4096`.
fn token_in(line: &[u8]) -> Option<i64> {
    let last = line.strip_prefix(b"lock:")?.rsplit(|&byte| byte == b' ').next()?;
    Some(parse_decimal(last)? as i64).filter(|&byte| byte >= FIRST_TOKEN_BYTE)
}

fn find_token(file: Descriptor) -> Result<Option<i64>> {
    let path = Text::numbered(b"/proc/thread-self/fdinfo/", file.fd as u64)?;
    let info = kernel::open(path.c_str(), libc::O_RDONLY).or(Err(Errno::ENOLCK))?;
    let info = Text::filled(|space| kernel::read(info.0, space))?;
    Ok(info.split(|&byte| byte == b'\n').filter_map(token_in).min())
}

fn token(file: Descriptor) -> Result<i64> {
    file.set(fact::LOCKS, true);
    if let Some(token) = find_token(file)? {
        return Ok(token);
    }
    // Even, so that two tokens never merge into one range.
    let token = FIRST_TOKEN_BYTE + (kernel::random()? >> 3 << 1) as i64;
    kernel::lock_bytes(file.fd, token, 1)?;
    Ok(token)
}

/// What a lock guards may be in any file, so all of them are committed before it is released.
/// An error sticks to its file and is reported there.
fn commit_guarded() {
    let _ = writing::commit_all();
    pins::commit_all_mapped();
}

/// Makes a request that changes a lock to `mode`.
fn change(request: Request, mode: LockMode, wait: bool) -> Result<usize> {
    if mode == LockMode::Unlocked {
        commit_guarded();
    }
    let is_flock = matches!(
        request,
        Request::LockDirectory { .. } | Request::Lock { holder: LockHolder::Flock { .. }, .. }
    );
    loop {
        // Signals come in between two rounds. Unlike `flock`, a waiting `fcntl` can be cancelled.
        if wait && !is_flock {
            signals::cancellable(|| ());
        }
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        exchange.listens = wait;
        match exchange.ask(request).map_err(Errno::from) {
            Err(Errno::EAGAIN) if wait && client.signals.would_interrupt() => {
                return Err(Errno::EINTR);
            }
            Err(Errno::EAGAIN) if wait => {}
            result => return result.map(|_| 0),
        }
    }
}

pub(crate) fn flock(call: &Call) -> Outcome {
    let operation = call.args[1] as i32;
    route::on_checked_descriptor(
        call,
        fact::BACKING_FILE | fact::WHOLE_FILE | fact::DIRECTORY,
        |file| {
            let mode = match operation & !libc::LOCK_NB {
                libc::LOCK_SH => LockMode::Shared,
                libc::LOCK_EX => LockMode::Exclusive,
                libc::LOCK_UN => LockMode::Unlocked,
                _ => return Err(Errno::EINVAL),
            };
            let (ino, token, wait) = (file.ino, token(file)?, operation & libc::LOCK_NB == 0);
            let (holder, range) = (LockHolder::Flock { token }, LockRange::WHOLE);
            let request = match file.is(fact::DIRECTORY) {
                true => Request::LockDirectory { ino, token, mode, wait },
                false => Request::Lock { ino, holder, mode, range, wait },
            };
            change(request, mode, wait)
        },
    )
}

/// The bytes that a request covers, when its `l_whence` stands for `origin`.
fn range_from(origin: i64, start: i64, length: i64) -> Result<LockRange> {
    let start = origin.checked_add(start).ok_or(Errno::EOVERFLOW)?;
    let (first, last) = match length {
        _ if start < 0 => return Err(Errno::EINVAL),
        0 => (start, i64::MAX),
        1.. => (start, start.checked_add(length - 1).ok_or(Errno::EOVERFLOW)?),
        _ => (start + length, start - 1),
    };
    Ok(LockRange { first: first.try_into().or(Err(Errno::EINVAL))?, last: last as u64 })
}

fn range_of(file: Descriptor, request: &libc::flock) -> Result<LockRange> {
    let origin = match request.l_whence.into() {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => kernel::seek(file.fd, 0, libc::SEEK_CUR)?,
        libc::SEEK_END => reading::attr_of(file)?.size,
        _ => return Err(Errno::EINVAL),
    };
    range_from(origin as i64, request.l_start, request.l_len)
}

pub(crate) fn fcntl(file: Descriptor, command: i32, address: usize) -> Result<usize> {
    let request: libc::flock = memory::load(address)?;
    let (ino, range) = (file.ino, range_of(file, &request)?);
    let (mode, needed) = match request.l_type.into() {
        libc::F_RDLCK => (LockMode::Shared, fact::READS),
        libc::F_WRLCK => (LockMode::Exclusive, fact::WRITES),
        libc::F_UNLCK => (LockMode::Unlocked, fact::READS | fact::WRITES),
        _ => return Err(Errno::EINVAL),
    };
    let holder = match command {
        libc::F_GETLK | libc::F_SETLK | libc::F_SETLKW => LockHolder::Process,
        _ if request.l_pid != 0 => return Err(Errno::EINVAL),
        _ => LockHolder::Description { token: token(file)? },
    };
    if matches!(command, libc::F_GETLK | libc::F_OFD_GETLK) {
        if mode == LockMode::Unlocked {
            return Err(Errno::EINVAL);
        }
        let reply = client::ask(Request::TestLock { ino, holder, mode, range })?;
        return memory::store(address, describe_conflict(request, reply)).map(|()| 0);
    }
    if !file.is(needed) {
        return Err(Errno::EBADF);
    }
    if holder == LockHolder::Process && mode != LockMode::Unlocked {
        PROCESS.locked_files.insert(ino);
    }
    let wait = matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW);
    change(Request::Lock { ino, holder, mode, range, wait }, mode, wait)
}

fn describe_conflict(request: libc::flock, reply: Reply) -> libc::flock {
    let Reply::Conflict { mode, range, pid } = reply else {
        return libc::flock { l_type: libc::F_UNLCK as i16, ..request };
    };
    let to_the_end = range.last == LockRange::WHOLE.last;
    libc::flock {
        l_type: if mode == LockMode::Shared { libc::F_RDLCK } else { libc::F_WRLCK } as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.first as i64,
        l_len: if to_the_end { 0 } else { (range.last - range.first + 1) as i64 },
        l_pid: pid,
    }
}

/// Releases this process's `fcntl` locks on a file, if it may have any.
pub(super) fn release_process_locks(ino: Ino) {
    if PROCESS.locked_files.remove(ino) {
        // Should this fail, the daemon still releases them when the process ends.
        let (holder, mode, range) = (LockHolder::Process, LockMode::Unlocked, LockRange::WHOLE);
        let _ = change(Request::Lock { ino, holder, mode, range, wait: false }, mode, false);
    }
}

pub(super) fn before_close(file: Descriptor) {
    if file.is(fact::LOCKS) {
        commit_guarded();
    }
    if !file.is(fact::PATH_ONLY) {
        release_process_locks(file.ino);
    }
}

/// The daemon holds a directory's lock in the kernel too, for the programs on FUSE.
pub(super) fn after_close(file: Descriptor) {
    if file.is(fact::DIRECTORY) && file.is(fact::LOCKS) && attach::has_fuse() {
        // Should this fail, the daemon still notices soon.
        let _ = client::ask(Request::DirectoryClosed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_is_taken_from_fdinfo() {
        assert_eq!(token_in(b"lock:\t2: OFDLCK ADVISORY  READ -1 00:1a:77 4096 4096"), Some(4096));
        assert_eq!(token_in(b"lock:\t1: OFDLCK ADVISORY  READ -1 00:1a:77 0 1"), None);
        assert_eq!(token_in(b"pos:\t 4096"), None);
    }

    #[test]
    fn ranges_follow_posix() {
        assert_eq!(range_from(0, 0, 0), Ok(LockRange::WHOLE));
        assert_eq!(range_from(10, 5, 2), Ok(LockRange { first: 15, last: 16 }));
        assert_eq!(range_from(10, 0, -4), Ok(LockRange { first: 6, last: 9 }));
        assert_eq!(range_from(0, 3, -4), Err(Errno::EINVAL));
        assert_eq!(range_from(0, i64::MAX, 2), Err(Errno::EOVERFLOW));
    }
}
