//! Maps the node's shared cache and gets a session from its daemon, each when it is first needed.
//!
//! Neither costs the program a descriptor. The shared cache passes to forked children; a session
//! does not.

use core::mem::offset_of;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32};
use core::time::Duration;

use mayfly_protocol::layout::{ATTACH_SOCKET, IN_USE_BYTE, SESSION_DIR, SHARED_CACHE_FILE};
use mayfly_protocol::session::Session;
use mayfly_protocol::shared_cache::SharedCache;
use mayfly_protocol::{Errno, VERSION};

use crate::process::{fork, settings};
use crate::sys::kernel::{self, Fd, Result, sys};
use crate::sys::text::Text;
use crate::sys::unix_address::UnixAddress;

const RETRY_PAUSE: Duration = Duration::from_millis(20);

static SHARED_CACHE: AtomicPtr<SharedCache> = AtomicPtr::new(null_mut());
static FUSE_MINOR: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());

pub(crate) fn in_node_dir(name: &str) -> Result<Text> {
    Text::of(&[settings::get().node_dir, b"/", name.as_bytes()])
}

/// The shared cache, if this process has needed it before.
pub(crate) fn mapped_shared_cache() -> Option<&'static SharedCache> {
    // SAFETY: a published shared cache is never unmapped.
    unsafe { SHARED_CACHE.load(Acquire).as_ref() }
}

#[inline]
pub(crate) fn shared_cache() -> Result<&'static SharedCache> {
    mapped_shared_cache().map_or_else(map_shared_cache, Ok)
}

#[cold]
fn map_shared_cache() -> Result<&'static SharedCache> {
    let file = open_shared::<SharedCache>(&in_node_dir(SHARED_CACHE_FILE)?)?;
    let mapping = kernel::map(Some(&file), size_of::<SharedCache>())?.cast::<SharedCache>();
    // SAFETY: the file is as long as a shared cache, and any bytes are a valid one.
    if unsafe { &*mapping }.version.load(Acquire) != VERSION {
        unmap(mapping);
        return Err(Errno::EIO);
    }
    Ok(publish(&SHARED_CACHE, mapping))
}

fn open_shared<T>(path: &Text) -> Result<Fd> {
    let file = kernel::open(path.c_str(), libc::O_RDWR).map_err(as_seen_by_program)?;
    let whole = kernel::stat_at(file.0, c"")?.st_size as usize >= size_of::<T>();
    if whole { Ok(file) } else { Err(Errno::EIO) }
}

/// A missing part of the instance must not read as a missing file of the program's.
pub(crate) fn as_seen_by_program(error: Errno) -> Errno {
    match error {
        Errno::EACCES | Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::ENOSPC => error,
        _ => Errno::EIO,
    }
}

/// Stores a new mapping, unless another thread was first.
fn publish<T>(place: &AtomicPtr<T>, mapping: *mut T) -> &'static T {
    let first = place.compare_exchange(null_mut(), mapping, AcqRel, Acquire).err();
    if first.is_some() {
        unmap(mapping);
    }
    // SAFETY: a published mapping is never unmapped.
    unsafe { &*first.unwrap_or(mapping) }
}

fn unmap<T>(mapping: *mut T) {
    // SAFETY: callers pass a mapping that was never published.
    let _ = unsafe { sys!(SYS_munmap, mapping, size_of::<T>()) };
}

/// Gets a session and publishes it in `place`. `go_on` is asked before each pause.
#[cold]
pub(super) fn session(
    place: &AtomicPtr<Session>,
    mut go_on: impl FnMut() -> Result<()>,
) -> Result<&'static Session> {
    if !fork::is_fork_safe() {
        return Err(Errno::ENOSYS);
    }
    loop {
        if let Some((_socket, id)) = ask_for_session(&mut go_on)? {
            return Ok(publish(place, map_session(id)?));
        }
        go_on()?;
        kernel::sleep(RETRY_PAUSE);
    }
}

/// Returns `None` if no daemon answered, as while it restarts.
fn ask_for_session(go_on: &mut impl FnMut() -> Result<()>) -> Result<Option<(Fd, u64)>> {
    let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: no memory is involved.
    let socket = Fd(unsafe { sys!(SYS_socket, libc::AF_UNIX, kind, 0) }? as i32);
    let address = UnixAddress::of(&in_node_dir(ATTACH_SOCKET)?).map_err(as_seen_by_program)?;
    let (start, length) = address.parts();
    // SAFETY: the kernel only reads the address.
    match unsafe { sys!(SYS_connect, socket.0, start, length) } {
        Ok(_) => {}
        Err(Errno::ENOENT | Errno::ECONNREFUSED | Errno::EAGAIN) => return Ok(None),
        Err(error) => return Err(as_seen_by_program(error)),
    }
    let mut answer = [0; 8];
    loop {
        let _ = kernel::poll(socket.0, libc::POLLIN, Some(RETRY_PAUSE));
        match kernel::read(socket.0, &mut answer) {
            Ok(8) => break,
            Err(Errno::EAGAIN) => go_on()?,
            _ => return Ok(None),
        }
    }
    match i64::from_le_bytes(answer) {
        error @ -4095..0 => Err(Errno(-error as i32)),
        id => Ok(Some((socket, id as u64))),
    }
}

fn map_session(id: u64) -> Result<*mut Session> {
    let mut path = in_node_dir(SESSION_DIR)?;
    path.push(b"/")?;
    path.push_number(id, 16, 16)?;
    let file = open_shared::<Session>(&path)?;
    kernel::lock_bytes(file.0, IN_USE_BYTE, 1)?;
    let mapping = kernel::map(Some(&file), size_of::<Session>())?;
    // SAFETY: a child forgets the session's address too; see `link`.
    unsafe { sys!(SYS_madvise, mapping, size_of::<Session>(), libc::MADV_DONTFORK) }?;
    Ok(mapping.cast())
}

/// Whether FUSE serves the mount's path on this node as well.
pub(crate) fn has_fuse() -> bool {
    fuse_minor() != 0
}

/// The shared cache's word of that name, or zero without a shared cache.
#[inline(always)]
pub(crate) fn fuse_minor() -> u32 {
    // SAFETY: a published page is never unmapped.
    let word = unsafe { FUSE_MINOR.load(Acquire).as_ref() };
    word.or_else(map_fuse_minor).map_or(0, |word| word.load(SeqCst))
}

/// Programs that never touch the mount come here too. The whole shared cache would count against
/// their limits on address space, and `mlockall` would fill it.
#[cold]
fn map_fuse_minor() -> Option<&'static AtomicU32> {
    const PLACE: usize = offset_of!(SharedCache, fuse_minor);
    let file = open_shared::<SharedCache>(&in_node_dir(SHARED_CACHE_FILE).ok()?).ok()?;
    let start = kernel::map(Some(&file), PLACE + size_of::<AtomicU32>()).ok()?;
    let word = start.wrapping_add(PLACE).cast();
    FUSE_MINOR.store(word, Release);
    // SAFETY: the word lies in the mapping, which stays.
    unsafe { word.as_ref() }
}
