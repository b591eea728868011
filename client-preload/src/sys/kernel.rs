//! The system calls that the shim makes for itself. None is hooked, and none touches `errno`.

use core::ffi::CStr;
use core::mem::{ManuallyDrop, zeroed};
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

pub(crate) type Result<T, E = Errno> = core::result::Result<T, E>;

/// Makes a system call with up to six arguments. It needs an `unsafe` block.
macro_rules! sys {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::sys::kernel::call(mayfly_patcher::arch::number::$number, [$($argument as usize),*])
    };
}
pub(crate) use sys;

/// # Safety
/// Whatever the call itself requires.
#[inline]
pub(crate) unsafe fn call<const N: usize>(number: i64, given: [usize; N]) -> Result<usize> {
    let args = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller answers for the call.
    match unsafe { mayfly_patcher::arch::syscall(number, args) } {
        error @ -4095..0 => Err(Errno(-error as i32)),
        value => Ok(value as usize),
    }
}

/// Makes the program's own call from inside the hook, so that its result can be seen.
pub(crate) fn run(request: &Call) -> Result<usize> {
    // SAFETY: the program was about to make this call itself.
    unsafe { call(request.number, request.args) }
}

/// A descriptor that the shim opened. It is closed, or given to the program, before the hook ends.
pub(crate) struct Fd(pub(crate) i32);

impl Fd {
    pub(crate) fn release(self) -> i32 {
        ManuallyDrop::new(self).0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own.
        let _ = unsafe { sys!(SYS_close, self.0) };
    }
}

pub(crate) fn open_at(directory: i32, path: &CStr, flags: i32, mode: u32) -> Result<Fd> {
    // SAFETY: the kernel only reads the path.
    unsafe { sys!(SYS_openat, directory, path.as_ptr(), flags, mode) }.map(|fd| Fd(fd as i32))
}

/// The argument of `openat2`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct How {
    pub(crate) flags: u64,
    pub(crate) mode: u64,
    pub(crate) resolve: u64,
}

#[inline(always)]
pub(crate) fn open_with_rules(
    directory: i32,
    path: &CStr,
    flags: i32,
    mode: u32,
    resolve: u64,
) -> Result<Fd> {
    let how = How { flags: flags as u32 as u64, mode: mode.into(), resolve };
    // SAFETY: the kernel only reads the path and the rules.
    unsafe { sys!(SYS_openat2, directory, path.as_ptr(), &raw const how, size_of::<How>()) }
        .map(|fd| Fd(fd as i32))
}

/// Opens a file for the shim's own passing use.
pub(crate) fn open(path: &CStr, flags: i32) -> Result<Fd> {
    open_at(libc::AT_FDCWD, path, flags | libc::O_CLOEXEC, 0o600)
}

pub(crate) fn read(fd: i32, into: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel writes within the slice.
    unsafe { sys!(SYS_read, fd, into.as_mut_ptr(), into.len()) }
}

pub(crate) fn read_at(fd: i32, into: &mut [u8], offset: u64) -> Result<usize> {
    // SAFETY: the kernel writes within the slice.
    unsafe { sys!(SYS_pread64, fd, into.as_mut_ptr(), into.len(), offset) }
}

pub(crate) fn write(fd: i32, bytes: &[u8]) -> Result<usize> {
    // SAFETY: the kernel only reads the slice.
    unsafe { sys!(SYS_write, fd, bytes.as_ptr(), bytes.len()) }
}

pub(crate) fn write_at(fd: i32, bytes: &[u8], offset: u64) -> Result<usize> {
    // SAFETY: the kernel only reads the slice.
    unsafe { sys!(SYS_pwrite64, fd, bytes.as_ptr(), bytes.len(), offset) }
}

pub(crate) fn seek(fd: i32, offset: i64, whence: i32) -> Result<u64> {
    // SAFETY: no memory is involved.
    unsafe { sys!(SYS_lseek, fd, offset, whence) }.map(|position| position as u64)
}

/// The status flags of an open description.
pub(crate) fn status_flags(fd: i32) -> Result<i32> {
    // SAFETY: no memory is involved.
    unsafe { sys!(SYS_fcntl, fd, libc::F_GETFL) }.map(|flags| flags as i32)
}

pub(crate) fn survives_exec(fd: i32) -> bool {
    // SAFETY: no memory is involved.
    unsafe { sys!(SYS_fcntl, fd, libc::F_GETFD) == Ok(0) }
}

/// Takes a read OFD lock.
pub(crate) fn lock_bytes(fd: i32, first: i64, count: i64) -> Result<()> {
    let lock = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: first,
        l_len: count,
        l_pid: 0,
    };
    // SAFETY: the kernel only reads the request.
    unsafe { sys!(SYS_fcntl, fd, libc::F_OFD_SETLKW, &raw const lock) }.map(drop)
}

pub(crate) fn empty_stat() -> libc::stat {
    // SAFETY: the structure holds only integers.
    unsafe { zeroed() }
}

/// Describes a path without following a final link. An empty path names `directory` itself.
///
/// Cached attributes are good enough, so this never waits for a FUSE or network server.
pub(crate) fn stat_at(directory: i32, path: &CStr) -> Result<libc::stat> {
    describe(directory, path, false)
}

/// As [`stat_at`], but may follow a link at the end.
#[inline(always)]
pub(crate) fn describe(directory: i32, path: &CStr, follow: bool) -> Result<libc::stat> {
    let links = if follow { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
    let flags = links | libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
    let mut stat = empty_stat();
    // SAFETY: the kernel reads the path and fills the structure.
    unsafe { sys!(SYS_newfstatat, directory, path.as_ptr(), &raw mut stat, flags) }.map(|_| stat)
}

pub(crate) fn is_on_fuse(path: &CStr) -> bool {
    // SAFETY: the structure holds only integers, and the kernel fills it.
    unsafe {
        let mut stat: libc::statfs = zeroed();
        sys!(SYS_statfs, path.as_ptr(), &raw mut stat).is_ok()
            && stat.f_type == libc::FUSE_SUPER_MAGIC
    }
}

pub(crate) fn read_link_at(directory: i32, path: &CStr, into: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel reads the path and writes within the slice.
    unsafe { sys!(SYS_readlinkat, directory, path.as_ptr(), into.as_mut_ptr(), into.len()) }
}

/// Makes a call whose arguments are a directory, a path and a number, such as `mkdirat`.
pub(crate) fn on_path(number: i64, path: &CStr, value: u32) -> Result<()> {
    let args = [libc::AT_FDCWD as usize, path.as_ptr() as usize, value as usize];
    // SAFETY: such calls only read the path.
    unsafe { call(number, args) }.map(drop)
}

pub(crate) fn remove_dir(path: &CStr) -> Result<()> {
    on_path(libc::SYS_unlinkat, path, libc::AT_REMOVEDIR as u32)
}

pub(crate) fn change_dir(path: &CStr) -> Result<()> {
    // SAFETY: the kernel only reads the path.
    unsafe { sys!(SYS_chdir, path.as_ptr()) }.map(drop)
}

pub(crate) fn symlink(target: &CStr, link: &CStr) -> Result<()> {
    // SAFETY: the kernel only reads the two paths.
    unsafe { sys!(SYS_symlinkat, target.as_ptr(), libc::AT_FDCWD, link.as_ptr()) }.map(drop)
}

/// Maps a whole file for reading and writing, or private memory if there is none.
pub(crate) fn map(file: Option<&Fd>, bytes: usize) -> Result<*mut u8> {
    let (fd, flags) = match file {
        Some(file) => (file.0, libc::MAP_SHARED),
        None => (-1, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS),
    };
    // SAFETY: a new mapping touches no existing memory.
    unsafe { sys!(SYS_mmap, 0, bytes, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) }
        .map(|address| address as *mut u8)
}

/// Makes a call that has no arguments and cannot fail, such as `getpid`.
pub(crate) fn query(number: i64) -> u32 {
    // SAFETY: no memory is involved.
    unsafe { call(number, []) }.unwrap_or(0) as u32
}

pub(crate) fn yield_processor() {
    query(libc::SYS_sched_yield);
}

pub(crate) fn swap_umask(mask: u32) -> u32 {
    // SAFETY: no memory is involved.
    unsafe { sys!(SYS_umask, mask) }.unwrap_or(0) as u32
}

pub(crate) fn random() -> Result<u64> {
    let mut value = 0u64;
    // SAFETY: the kernel fills the word.
    unsafe { sys!(SYS_getrandom, &raw mut value, size_of::<u64>(), 0) }.map(|_| value)
}

pub(crate) fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() }
}

fn clock(id: libc::clockid_t) -> Duration {
    let mut time = timespec(Duration::ZERO);
    // SAFETY: libc only jumps to the vDSO, which fills the structure; with these clocks it
    // cannot fail.
    unsafe { libc::clock_gettime(id, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub(crate) fn now() -> Duration {
    clock(libc::CLOCK_MONOTONIC)
}

/// The clock of the shared cache's leases.
pub(crate) fn coarse_now_ms() -> u64 {
    clock(libc::CLOCK_MONOTONIC_COARSE).as_millis() as u64
}

/// Waits for `events` on `fd`, for ever if there is no limit. Returns whether any came.
pub(crate) fn poll(fd: i32, events: i16, limit: Option<Duration>) -> Result<bool> {
    let mut request = libc::pollfd { fd, events, revents: 0 };
    let mut limit = limit.map(timespec);
    let limit = limit.as_mut().map_or(core::ptr::null_mut(), core::ptr::from_mut);
    // SAFETY: the kernel writes within the one request and the limit.
    unsafe { sys!(SYS_ppoll, &raw mut request, 1, limit) }.map(|ready| ready > 0)
}

pub(crate) fn sleep(time: Duration) {
    let _ = poll(-1, 0, Some(time));
}

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = timespec(limit);
    // SAFETY: the kernel only reads the word and the limit.
    let _ = unsafe { sys!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &raw const limit) };
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word only names the queue.
    let _ = unsafe { sys!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}
