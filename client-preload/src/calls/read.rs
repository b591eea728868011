//! `read` and `lseek`.

use libc::{SEEK_DATA, SEEK_END, SEEK_HOLE, SEEK_SET};
use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::message::Request;

use super::directories;
use crate::client::{self, attach};
use crate::files::descriptors::{self, Descriptor, fact};
use crate::files::reading::{self, Position};
use crate::paths::route::Outcome;
use crate::sys::kernel::{self, Result};
use crate::sys::memory::Buffers;

#[inline]
pub(crate) fn read(
    call: &Call,
    buffers: impl FnOnce() -> Result<Buffers>,
    position: Position,
) -> Outcome {
    match descriptors::get(call.args[0] as i32) {
        Some(file) if file.is(fact::WHOLE_FILE) && !reading::must_verify() => {
            Outcome::Served(kernel::run(call).inspect(|bytes| reading::count(file, *bytes)))
        }
        Some(file) if file.is(fact::BACKING_FILE | fact::WHOLE_FILE) => {
            Outcome::Served(buffers().and_then(|buffers| {
                match read_complete(call, file, position) {
                    Some(result) => result,
                    None => reading::read_from(file, buffers, position),
                }
            }))
        }
        _ => Outcome::Pass,
    }
}

/// Makes the program's own call, if the backing file has the whole file and lies in memory.
fn read_complete(call: &Call, file: Descriptor, position: Position) -> Option<Result<usize>> {
    let shared_cache = attach::shared_cache()
        .ok()
        .filter(|it| file.is(fact::READS) && !it.block_sums.is_required())?;
    let stamp = shared_cache.stamp(file.ino);
    shared_cache.view(file.ino, kernel::coarse_now_ms()).filter(|view| view.complete)?;
    let result = kernel::run(call);
    if shared_cache.stamp(file.ino) == stamp {
        return Some(result.inspect(|bytes| reading::count(file, *bytes)));
    }
    if let (Ok(length), Position::Shared) = (result, position) {
        reading::give_back(file, length);
    }
    None
}

/// `lseek`. The kernel keeps the offset, but knows neither the file's size nor its holes.
pub(crate) fn seek(call: &Call) -> Outcome {
    let (offset, whence) = (call.args[1] as i64, call.args[2] as i32);
    match descriptors::get(call.args[0] as i32) {
        Some(dir) if dir.is(fact::DIRECTORY) => {
            Outcome::Served(directories::seek(dir, offset, whence))
        }
        Some(file)
            if file.is(fact::BACKING_FILE)
                && matches!(whence, SEEK_END | SEEK_DATA | SEEK_HOLE) =>
        {
            Outcome::Served(seek_in_backing_file(file, offset, whence))
        }
        _ => Outcome::Pass,
    }
}

fn seek_in_backing_file(file: Descriptor, offset: i64, whence: i32) -> Result<usize> {
    let place = if whence == SEEK_END {
        (reading::attr_of(file)?.size as i64).checked_add(offset).ok_or(Errno::EINVAL)?
    } else {
        let offset = offset.try_into().or(Err(Errno::ENXIO))?;
        let request = Request::Seek { ino: file.ino, offset, hole: whence == SEEK_HOLE };
        client::offset_in(client::ask(request)?)? as i64
    };
    kernel::seek(file.fd, place, SEEK_SET).map(|place| place as usize)
}
