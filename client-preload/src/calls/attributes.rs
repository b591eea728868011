//! `chmod`, `chown`, `utimes` and `truncate`.

use core::ffi::CStr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_patcher::Call;
use mayfly_protocol::message::Request;
use mayfly_protocol::{AttrChange, Errno, SetTime};

use crate::client::{self, Target};
use crate::files::descriptors::fact;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::paths::{mount_point, screening};
use crate::sys::kernel::{Result, sys};
use crate::sys::memory;

/// Set on a kernel before 6.6, or under a filter that hides the call.
static LACKS_FCHMODAT2: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn set(call: &Call, operand: Operand, change: impl Fn() -> Result<AttrChange>) -> Outcome {
    route::to_existing(call, operand, |target| {
        let (follow, change) = (operand.follows(), change()?);
        client::ask_at(target, |at| Request::SetAttr { at, follow, change }).map(|_| 0)
    })
}

#[inline(always)]
pub(crate) fn set_mode(call: &Call, operand: Operand, mode: usize) -> Outcome {
    let mode = Some(mode as u32 & 0o7777);
    set(call, operand, || Ok(AttrChange { mode, ..AttrChange::default() }))
}

/// The forms of `chmod` that have a path and no flags. The kernel refuses to change a link's own
/// mode, so a try that does not follow one does no harm, and spares a look at the path.
#[inline(always)]
pub(crate) fn set_mode_by_path(call: &Call, operand: Operand, mode: usize) -> Outcome {
    let name = operand.name_outside(call);
    let Some(path) = (if name.is_some() { name } else { operand.starting_outside(call) }) else {
        return set_mode(call, operand, mode);
    };
    if mount_point::kernel_finds_way() {
        return Outcome::Pass;
    }
    let is_harmless = |path: &CStr| !screening::may_name_mount_point(path.to_bytes());
    if !LACKS_FCHMODAT2.load(Relaxed)
        && (name.is_some() || memory::path(path).is_ok_and(is_harmless))
    {
        let directory = operand.directory();
        // SAFETY: the kernel only reads the path.
        match unsafe { sys!(SYS_fchmodat2, directory, path, mode, libc::AT_SYMLINK_NOFOLLOW) } {
            Ok(done) => return Outcome::Native(Ok(done)),
            Err(Errno::ENOSYS) => LACKS_FCHMODAT2.store(true, Relaxed),
            Err(_) => {}
        }
    }
    set_mode(call, operand, mode)
}

#[inline(always)]
pub(crate) fn set_owner(call: &Call, operand: Operand, uid: usize, gid: usize) -> Outcome {
    let [uid, gid] = [uid, gid].map(|id| Some(id as u32).filter(|&id| id != u32::MAX));
    set(call, operand, || Ok(AttrChange { uid, gid, ..AttrChange::default() }))
}

/// The address of an access time and a modification time, by their unit. Null means now.
#[derive(Clone, Copy)]
pub(crate) enum Times {
    Seconds(usize),
    Microseconds(usize),
    Nanoseconds(usize),
}

impl Times {
    fn read(self) -> Result<[Option<SetTime>; 2]> {
        let time = |[seconds, part]: [i64; 2], parts: i64| match part {
            libc::UTIME_NOW if matches!(self, Times::Nanoseconds(_)) => Ok(Some(SetTime::Now)),
            libc::UTIME_OMIT if matches!(self, Times::Nanoseconds(_)) => Ok(None),
            _ if !(0..parts).contains(&part) => Err(Errno::EINVAL),
            _ => {
                let whole_ns = seconds.saturating_mul(1_000_000_000);
                let part_ns = part * (1_000_000_000 / parts);
                Ok(Some(SetTime::Nanoseconds(whole_ns.saturating_add(part_ns))))
            }
        };
        let ([access, modification], parts) = match self {
            Times::Seconds(0) | Times::Microseconds(0) | Times::Nanoseconds(0) => {
                return Ok([Some(SetTime::Now); 2]);
            }
            Times::Seconds(address) => {
                (memory::load::<[i64; 2]>(address)?.map(|seconds| [seconds, 0]), 1)
            }
            Times::Microseconds(address) => (memory::load(address)?, 1_000_000),
            Times::Nanoseconds(address) => (memory::load(address)?, 1_000_000_000),
        };
        Ok([time(access, parts)?, time(modification, parts)?])
    }
}

#[inline(always)]
pub(crate) fn set_times(call: &Call, operand: Operand, times: Times) -> Outcome {
    set(call, operand, || {
        let [atime, mtime] = times.read()?;
        Ok(AttrChange { atime, mtime, ..AttrChange::default() })
    })
}

/// With no path, these calls are on the descriptor itself.
#[inline(always)]
pub(crate) fn set_times_at(call: &Call, flags: usize, times: Times) -> Outcome {
    match call.args[1] {
        0 => set_times(call, Operand::descriptor(call), times),
        _ => set_times(call, Operand::at(call, 0).with(flags), times),
    }
}

fn resize(call: &Call, through_descriptor: bool) -> Result<AttrChange> {
    let size = u64::try_from(call.args[1] as i64).or(Err(Errno::EINVAL))?;
    Ok(AttrChange { size: Some(size), through_descriptor, ..AttrChange::default() })
}

/// It looks first, because a link such as `/dev/stdout` would let the kernel truncate a backing
/// file.
pub(crate) fn truncate(call: &Call) -> Outcome {
    route::look_first(call, Operand::path(0), |target| {
        let change = resize(call, false)?;
        client::ask_at(target, |at| Request::SetAttr { at, follow: true, change }).map(|_| 0)
    })
}

pub(crate) fn truncate_descriptor(call: &Call) -> Outcome {
    route::on_descriptor(call, fact::BACKING_FILE, |file| {
        if !file.is(fact::WRITES) {
            return Err(Errno::EINVAL);
        }
        let change = resize(call, true)?;
        client::ask_at(Target::inode(file.ino), |at| Request::SetAttr {
            at,
            follow: true,
            change,
        })?;
        Ok(0)
    })
}
