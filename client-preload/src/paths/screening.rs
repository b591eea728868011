//! Cheap tests that settle most paths outside the mount before a `Location` is made for them.

use core::ffi::CStr;

use super::{in_place, working_directory};
use crate::files::descriptors;
use crate::process::settings;
use crate::sys::memory;
use crate::sys::text::split_path;

/// Whether a path that starts so is absolute, and names nothing of a process's own.
#[inline(always)]
fn is_ordinary(start: &[u8; 8]) -> bool {
    let own = [&b"/proc/"[..], b"/dev/fd", b"/dev/std", b"/dev//"];
    start[0] == b'/' && !own.iter().any(|own| start.starts_with(own))
}

/// Settles most absolute paths from a few bytes, without a function call. `Location::guess` agrees.
#[inline(always)]
pub(super) fn is_plainly_outside(path: &[u8], mount: &[u8]) -> bool {
    let may_end_as_mount = |path: &[u8]| path.last_chunk::<2>() == mount.last_chunk();
    path.first_chunk().is_some_and(is_ordinary)
        && !(path.get(..mount.len()).is_some_and(may_end_as_mount)
            || may_end_as_mount(path)
            || matches!(path.last(), Some(b'/' | b'.')))
}

/// A path without the slashes and dots at its end that lead nowhere.
#[inline(always)]
pub(super) fn trim_end(mut path: &[u8]) -> &[u8] {
    while let [rest @ .., b'/'] | [rest @ .., b'/', b'.'] = path {
        path = rest;
    }
    path
}

/// Whether a path may name the real directory at the mount's path, if a link at its end is not
/// followed.
pub(crate) fn may_name_mount_point(path: &[u8]) -> bool {
    matches!(path.last(), Some(b'/' | b'.')) || path.ends_with(settings::get().mount_name)
}

/// Whether a path that passes no link may name the real directory at the mount's path, or a file in
/// it.
#[inline(always)]
pub(crate) fn may_end_in_mount_point(path: &[u8]) -> bool {
    let name = settings::get().mount_name;
    let is_name = |path: &[u8]| path.last() == name.last() && path.ends_with(name);
    let path = trim_end(path);
    is_name(path) || is_name(trim_end(split_path(path).0))
}

/// Whether the path at `address` is sure to start outside. It may still lead to the real directory
/// at the mount's path. For an absolute path a few bytes tell, without a search for its end.
#[inline(always)]
pub(super) fn starts_outside(directory: i32, address: usize) -> bool {
    let settings = settings::get();
    let Some((before, mount_end)) = settings.mount.to_bytes().split_last_chunk::<2>() else {
        return false;
    };
    !settings.is_auditor
        && !in_place::has_views()
        && match memory::peek::<8>(address) {
            Some(start @ [b'/', ..]) => {
                is_ordinary(&start)
                    && memory::peek(address + before.len()).is_some_and(|end| end != *mount_end)
            }
            _ => is_relative_to_outside(directory, address),
        }
}

#[inline(always)]
fn is_outside(directory: i32) -> bool {
    match directory {
        libc::AT_FDCWD => working_directory::get().is_none(),
        _ => descriptors::is_elsewhere(directory),
    }
}

/// Whether the path at `address` is one name in a directory outside, and not the mount's or a view's.
/// Only a
/// link of that name can then lead in.
#[inline(always)]
pub(super) fn is_name_outside(directory: i32, address: usize) -> bool {
    let Some(name) = memory::peek_name(address) else { return false };
    let mount_name = settings::get().mount_name;
    // The last byte settles most names without a function call.
    let is_mount_name = name.last() == mount_name.last() && name == mount_name;
    let leads_in = is_mount_name || in_place::has_views() && in_place::is_view_name(name);
    !matches!(name, b"" | b"." | b"..") && !leads_in && is_outside(directory)
}

/// Whether a path is relative to something outside, and does not pass the mount's name.
#[inline(never)]
fn is_relative_to_outside(directory: i32, address: usize) -> bool {
    let name = settings::get().mount_name;
    is_outside(directory)
        && memory::path(address).map(CStr::to_bytes).is_ok_and(|path| {
            path.first().is_some_and(|&first| first != b'/')
                && (path.len() < name.len()
                    || path.split(|&byte| byte == b'/').all(|it| it != name))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_that_needs_a_closer_look_is_plainly_outside() {
        for (path, mount, outside) in [
            ("/usr/lib/libc.so", "/tmp/mayfly", true),
            ("/dev/shm/file", "/dev/shm/m", true),
            ("/tmp/mayfli/file", "/tmp/mayfly", true),
            ("/tmp/mayfly/file", "/tmp/mayfly", false),
            ("/tmp/mayfly", "/tmp/mayfly", false),
            ("/m/dir/file", "/m", false),
            ("/usr/../m", "/m", false),
            ("/link/to/mayfly/", "/tmp/mayfly", false),
            ("/tmp//mayfly/.", "/tmp/mayfly", false),
            ("/proc/self/cwd", "/m", false),
            ("/dev/stdin", "/m", false),
            ("/dev/fd/3", "/m", false),
            ("/dev//fd/3", "/m", false),
            ("/dev/urandom", "/m", true),
            ("relative/path", "/m", false),
        ] {
            assert_eq!(is_plainly_outside(path.as_bytes(), mount.as_bytes()), outside, "{path}");
        }
    }
}
