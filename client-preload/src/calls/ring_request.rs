//! What one request in an io_uring means for the mount.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::closing;
use crate::files::descriptors::{self, Descriptor};
use crate::files::reading::{self, Position};
use crate::files::{pins, writing};
use crate::paths::mount_point;
use crate::paths::operand::Operand;
use crate::sys::kernel::{self, Result};
use crate::sys::memory::{self, Buffers};

const NOP: u8 = 0;
const READV: u8 = 1;
const WRITEV: u8 = 2;
const FSYNC: u8 = 3;
const READ_FIXED: u8 = 4;
const WRITE_FIXED: u8 = 5;
const FALLOCATE: u8 = 17;
const OPENAT: u8 = 18;
const CLOSE: u8 = 19;
const FILES_UPDATE: u8 = 20;
const STATX: u8 = 21;
const READ: u8 = 22;
const WRITE: u8 = 23;
const OPENAT2: u8 = 28;
const SPLICE: u8 = 30;
const RENAMEAT: u8 = 35;
const UNLINKAT: u8 = 36;
const MKDIRAT: u8 = 37;
const SYMLINKAT: u8 = 38;
const LINKAT: u8 = 39;
const FSETXATTR: u8 = 41;
const SETXATTR: u8 = 42;
const FGETXATTR: u8 = 43;
const GETXATTR: u8 = 44;
const FTRUNCATE: u8 = 55;
const READV_FIXED: u8 = 60;
const WRITEV_FIXED: u8 = 61;
/// From here on, nothing is known of what an operation does with its descriptor.
const FIRST_UNKNOWN: u8 = 63;

const FIXED_FILE: u8 = 1;
const DRAIN: u8 = 1 << 1;
const LINK: u8 = 1 << 2;
const HARD_LINK: u8 = 1 << 3;
const BUFFER_SELECT: u8 = 1 << 5;
const SKIP_SUCCESS: u8 = 1 << 6;
const NOP_INJECT_RESULT: u32 = 1;
const SPLICE_FIXED_SOURCE: u32 = 1 << 31;

/// Makes a system call as if the program had.
pub(crate) type Make = fn(&Call) -> Result<usize>;

/// `struct io_uring_sqe`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct RingRequest {
    operation: u8,
    flags: u8,
    _priority: u16,
    fd: i32,
    /// Or a second address.
    offset: u64,
    address: u64,
    length: u32,
    options: u32,
    user_data: u64,
    _buffer_and_personality: u32,
    /// The source of a splice, or the slot among the registered files that is opened or closed.
    other_file: u32,
    third_address: u64,
    _reserved: u64,
}

/// What has become of a request that the shim has carried out.
#[derive(Clone, Copy)]
pub(super) struct Done {
    pub(super) result: Result<usize>,
    /// It has failed or moved too few bytes, which ends a chain.
    pub(super) fell_short: bool,
}

impl Done {
    pub(crate) fn with(result: Result<usize>) -> Done {
        Done { result, fell_short: result.is_err() }
    }
}

fn backing_file(fd: i32) -> Option<Descriptor> {
    descriptors::get(fd).filter(reading::needs_shim)
}

/// Makes the descriptors in a program's array right for a ring that is about to register them.
pub(super) fn expose_listed(address: usize, count: u32) -> Result<()> {
    let listed = (0..count as usize).map_while(|index| memory::load(address + index * 4).ok());
    listed.filter_map(backing_file).try_for_each(pins::expose)
}

impl RingRequest {
    /// Whether the next request waits for this one.
    pub(super) fn is_linked(&self) -> bool {
        self.flags & (LINK | HARD_LINK) != 0
    }

    pub(super) fn cancels_next_if_short(&self) -> bool {
        self.flags & HARD_LINK == 0
    }

    fn backing_file(&self) -> Option<Descriptor> {
        (self.flags & FIXED_FILE == 0).then(|| backing_file(self.fd))?
    }

    /// For a request that moves bytes: whether it writes them, and whether it has a list of
    /// buffers.
    fn transfer(&self) -> Option<(bool, bool)> {
        match self.operation {
            READ | READ_FIXED => Some((false, false)),
            WRITE | WRITE_FIXED => Some((true, false)),
            READV | READV_FIXED => Some((false, true)),
            WRITEV | WRITEV_FIXED => Some((true, true)),
            _ => None,
        }
    }

    /// The system call that does what any other request does, if it names a file in the mount.
    fn call_in_mount(&self) -> Option<Call> {
        let (fd, offset, address) = (self.fd as usize, self.offset as usize, self.address as usize);
        let (length, options, path) =
            (self.length as usize, self.options as usize, self.third_address as usize);
        let (number, args) = match self.operation {
            _ if self.flags & FIXED_FILE != 0 => return None,
            FSYNC => (libc::SYS_fsync, [fd, 0, 0, 0, 0]),
            FALLOCATE => (libc::SYS_fallocate, [fd, length, offset, address, 0]),
            FTRUNCATE => (libc::SYS_ftruncate, [fd, offset, 0, 0, 0]),
            CLOSE if self.other_file == 0 => (libc::SYS_close, [fd, 0, 0, 0, 0]),
            FSETXATTR => (libc::SYS_fsetxattr, [fd, address, offset, length, options]),
            FGETXATTR => (libc::SYS_fgetxattr, [fd, address, offset, length, 0]),
            SETXATTR => (libc::SYS_setxattr, [path, address, offset, length, options]),
            GETXATTR => (libc::SYS_getxattr, [path, address, offset, length, 0]),
            OPENAT => (libc::SYS_openat, [fd, address, options, length, 0]),
            OPENAT2 => (libc::SYS_openat2, [fd, address, offset, length, 0]),
            STATX => (libc::SYS_statx, [fd, address, options, length, offset]),
            UNLINKAT => (libc::SYS_unlinkat, [fd, address, options, 0, 0]),
            MKDIRAT => (libc::SYS_mkdirat, [fd, address, length, 0, 0]),
            SYMLINKAT => (libc::SYS_symlinkat, [address, fd, offset, 0, 0]),
            RENAMEAT => (libc::SYS_renameat2, [fd, address, length, offset, options]),
            LINKAT => (libc::SYS_linkat, [fd, address, length, offset, options]),
            _ => return None,
        };
        let call = Call { number, args: core::array::from_fn(|at| *args.get(at).unwrap_or(&0)) };
        let is_hidden = |operand: Operand| {
            let operand = operand.with(libc::AT_EMPTY_PATH as usize);
            operand.locate(&call).is_some_and(|location| {
                // The kernel finds an absolute path through FUSE, in its own time.
                let is_absolute =
                    location.path().to_bytes().starts_with(b"/") && !location.is_rewritten();
                location.target().is_some() && !(is_absolute && mount_point::is_on_fuse())
            })
        };
        let is_in_mount = match self.operation {
            OPENAT | OPENAT2 | STATX | UNLINKAT | MKDIRAT => is_hidden(Operand::at(&call, 0)),
            RENAMEAT | LINKAT => {
                is_hidden(Operand::at(&call, 0)) || is_hidden(Operand::at(&call, 2))
            }
            SYMLINKAT => is_hidden(Operand::at(&call, 1)),
            SETXATTR | GETXATTR => is_hidden(Operand::path(0)),
            _ => descriptors::get(self.fd).is_some(),
        };
        is_in_mount.then_some(call)
    }

    /// Whether it is for the mount, and needs nothing of the kernel's ring but its place in a
    /// chain.
    pub(super) fn can_be_carried_out(&self) -> bool {
        let is_plain = self.flags & (DRAIN | BUFFER_SELECT) == 0 && self.other_file == 0;
        match self.transfer() {
            Some(_) => is_plain && self.backing_file().is_some(),
            None => is_plain && self.call_in_mount().is_some(),
        }
    }

    pub(super) fn carry_out(&self, make: Make) -> Done {
        let Some(((writes, is_list), backing_file)) = self.transfer().zip(self.backing_file())
        else {
            return Done::with(self.call_in_mount().map_or(Err(Errno::EBADF), |call| make(&call)));
        };
        let (address, length) = (self.address as usize, self.length as usize);
        let buffers = match if is_list {
            Buffers::many(address, length)
        } else {
            Ok(Buffers::one(address, length))
        } {
            Ok(buffers) => buffers,
            Err(error) => return Done::with(Err(error)),
        };
        let position = Position::unless_minus_one(self.offset as usize);
        // The request never waits in the ring, which is all that this option asks.
        let options = self.options as i32 & !libc::RWF_NOWAIT;
        let result = match writes {
            true => writing::write_to(backing_file, buffers, position, options),
            false => reading::read_from(backing_file, buffers, position),
        };
        Done { result, fell_short: result != Ok(buffers.length) }
    }

    /// Makes it right for the kernel to carry the request out, on backing files.
    pub(super) fn prepare(&self) -> Result<()> {
        let expose = |backing_file: Option<Descriptor>| backing_file.map_or(Ok(()), pins::expose);
        match self.operation {
            FILES_UPDATE => expose_listed(self.address as usize, self.length),
            SPLICE if self.options & SPLICE_FIXED_SOURCE == 0 => {
                expose(backing_file(self.other_file as i32))
                    .and_then(|()| expose(self.backing_file()))
            }
            SPLICE | FALLOCATE | FTRUNCATE | FIRST_UNKNOWN.. => expose(self.backing_file()),
            _ if self.transfer().is_some() => expose(self.backing_file()),
            FSYNC => self.backing_file().map_or(Ok(0), writing::sync).map(drop),
            CLOSE if self.other_file == 0 => {
                closing::before_unseen_close(self.fd);
                Ok(())
            }
            _ if self.call_in_mount().is_some() => Err(Errno::EOPNOTSUPP),
            _ => Ok(()),
        }
    }

    /// A request of the same chain that only fails. Before Linux 6.10 few errors can be had.
    pub(super) fn failing(&self, error: Errno, exactly: bool) -> RingRequest {
        let flags = self.flags & (DRAIN | LINK | HARD_LINK);
        let blank = RingRequest { flags, user_data: self.user_data, ..RingRequest::default() };
        match error {
            _ if exactly => RingRequest {
                operation: NOP,
                options: NOP_INJECT_RESULT,
                length: -error.0 as u32,
                ..blank
            },
            Errno::ENOENT => RingRequest {
                operation: OPENAT,
                fd: libc::AT_FDCWD,
                address: c"".as_ptr() as u64,
                ..blank
            },
            _ => RingRequest { operation: FSYNC, fd: -1, ..blank },
        }
    }

    /// A request, in no chain, that completes as this one has. A count is a write to `null`.
    pub(crate) fn echo(&self, done: Done, null: &kernel::Fd, exactly: bool) -> RingRequest {
        match done.result {
            Err(error) => RingRequest { flags: 0, ..self.failing(error, exactly) },
            Ok(count) => RingRequest {
                operation: WRITE,
                flags: if done.fell_short { 0 } else { self.flags & SKIP_SUCCESS },
                fd: null.0,
                length: count as u32,
                user_data: self.user_data,
                ..RingRequest::default()
            },
        }
    }
}
