//! `write`, `fsync` and `fallocate`.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::message::Request;

use crate::client;
use crate::files::descriptors::fact;
use crate::files::reading::Position;
use crate::files::writing;
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::Result;
use crate::sys::memory::Buffers;

#[inline]
pub(crate) fn write(
    call: &Call,
    buffers: impl FnOnce() -> Result<Buffers>,
    position: Position,
    flags: i32,
) -> Outcome {
    route::on_descriptor(call, fact::BACKING_FILE, |file| {
        writing::write_to(file, buffers()?, position, flags)
    })
}

pub(crate) fn sync_file(call: &Call) -> Outcome {
    route::on_descriptor(call, fact::BACKING_FILE | fact::WHOLE_FILE | fact::DIRECTORY, |file| {
        // A change to a name is committed when it returns.
        if file.is(fact::BACKING_FILE) { writing::sync(file) } else { Ok(0) }
    })
}

pub(crate) fn sync_mount(call: &Call) -> Outcome {
    route::on_checked_descriptor(
        call,
        fact::BACKING_FILE | fact::WHOLE_FILE | fact::DIRECTORY,
        |_| writing::commit_all(),
    )
}

pub(crate) fn sync_everything() -> Outcome {
    // `sync` has no way to report an error; each file's `close` will.
    let _ = writing::commit_all();
    Outcome::Pass
}

pub(crate) fn allocate(call: &Call) -> Outcome {
    let [_, mode, offset, length, ..] = call.args;
    route::on_descriptor(call, fact::BACKING_FILE, |file| {
        if (offset as i64) < 0 || length as i64 <= 0 {
            return Err(Errno::EINVAL);
        }
        if !file.is(fact::WRITES) {
            return Err(Errno::EBADF);
        }
        let (mode, offset, length) = (mode as i32, offset as u64, length as u64);
        client::ask(Request::Allocate { ino: file.ino, mode, offset, length })?;
        file.set(fact::DIRTY, true);
        Ok(0)
    })
}
