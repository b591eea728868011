//! libaio.

use core::mem::offset_of;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use crate::files::descriptors::{self, Descriptor};
use crate::files::reading::{self, Position};
use crate::files::writing;
use crate::paths::route::Outcome;
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory::{self, Buffers};

const READ: u16 = 0;
const WRITE: u16 = 1;
const SYNC: u16 = 2;
const SYNC_DATA: u16 = 3;
const READ_VECTORS: u16 = 7;
const WRITE_VECTORS: u16 = 8;

/// The request at `index` of a submission, its address, and the backing file that it is for, if
/// any.
fn request(call: &Call, index: usize) -> Result<(libc::iocb, usize, Option<Descriptor>)> {
    let address = memory::load(call.args[2].wrapping_add(index * size_of::<usize>()))?;
    let request: libc::iocb = memory::load(address)?;
    let backing_file = descriptors::get(request.aio_fildes as i32).filter(reading::needs_shim);
    Ok((request, address, backing_file))
}

/// `io_submit`. A request for a backing file is carried out at once, as Linux does for any file
/// that is not opened with `O_DIRECT`.
pub(crate) fn submit(call: &Call) -> Outcome {
    let count = usize::try_from(call.args[1] as i64).unwrap_or(0);
    let mut requests = (0..count).map_while(|index| request(call, index).ok());
    if !requests.any(|(_, _, backing_file)| backing_file.is_some()) {
        return Outcome::Pass;
    }
    let failed = (0..count).find_map(|index| Some(index).zip(submit_one(call, index).err()));
    Outcome::Served(match failed {
        Some((0, error)) => Err(error),
        Some((submitted, _)) => Ok(submitted),
        None => Ok(count),
    })
}

fn submit_one(call: &Call, index: usize) -> Result<usize> {
    let (request, address, backing_file) = request(call, index)?;
    // SAFETY: the kernel reads the list of one request, and acts as the program asked.
    let submit = || unsafe { sys!(SYS_io_submit, call.args[0], 1, &raw const address) };
    let Some(backing_file) = backing_file else { return submit() };
    let moved = carry_out(backing_file, &request)?;

    // Only the kernel can post the event, and that must name the program's own request. So the
    // request becomes, for a moment, a write of as many bytes to the null device.
    let null = kernel::open(c"/dev/null", libc::O_WRONLY)?;
    let mut echo = request;
    (echo.aio_lio_opcode, echo.aio_fildes, echo.aio_rw_flags) = (WRITE, null.0 as u32, 0);
    (echo.aio_buf, echo.aio_nbytes, echo.aio_offset) = (0, moved as u64, 0);
    memory::store(address, echo)?;
    let result = submit();
    let mut restored = request;
    restored.aio_key = memory::load(address + offset_of!(libc::iocb, aio_key))?;
    memory::store(address, restored).and(result)
}

fn carry_out(backing_file: Descriptor, request: &libc::iocb) -> Result<usize> {
    let (address, length) = (request.aio_buf as usize, request.aio_nbytes as usize);
    let (position, flags) = (Position::At(request.aio_offset), request.aio_rw_flags);
    match request.aio_lio_opcode {
        READ => reading::read_from(backing_file, Buffers::one(address, length), position),
        READ_VECTORS => reading::read_from(backing_file, Buffers::many(address, length)?, position),
        WRITE => writing::write_to(backing_file, Buffers::one(address, length), position, flags),
        WRITE_VECTORS => {
            writing::write_to(backing_file, Buffers::many(address, length)?, position, flags)
        }
        SYNC | SYNC_DATA => writing::sync(backing_file),
        _ => Err(Errno::EINVAL),
    }
}
