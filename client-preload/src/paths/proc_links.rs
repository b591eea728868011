//! The links in `/proc` and `/dev` that lead to a process's descriptors and working directory.

use mayfly_protocol::Ino;

use crate::files::{descriptors, placeholder};
use crate::sys::text::{Text, components, parse_decimal};

/// Where the part of `path` ends that names a descriptor, working directory or program in `/proc`.
pub(super) fn process_link(path: &[u8]) -> Option<usize> {
    // `/dev/shm` is busy, and not worth taking apart.
    let device = path.starts_with(b"/dev/") && !path.starts_with(b"/dev/shm");
    if !device && !path.starts_with(b"/proc/") {
        return None;
    }
    let mut names = components(path);
    let mut next = || names.next();
    let mut name = match next()?.0 {
        b"dev" => next().filter(|(name, _)| *name == b"fd" || name.starts_with(b"std"))?,
        _ => next().and_then(|_process| next())?,
    };
    if name.0 == b"task" {
        name = next().and_then(|_thread| next())?;
    }
    match name {
        (b"cwd" | b"exe" | b"stdin" | b"stdout" | b"stderr", end) => Some(end),
        (b"fd", _) => next().map(|(_, end)| end),
        _ => None,
    }
}

/// Whether a path is the link to one of this process's descriptors that is known to be outside.
pub(super) fn is_link_to_elsewhere(path: &[u8]) -> bool {
    let number = path.strip_prefix(b"/proc/self/fd/").and_then(parse_decimal);
    number.and_then(|fd| fd.try_into().ok()).is_some_and(descriptors::is_elsewhere)
}

/// The inode that a [`process_link`] leads to, if it is in the mount.
pub(super) fn inode_behind(link: &[u8]) -> Option<Ino> {
    let streams = [&b"stdin"[..], b"stdout", b"stderr"];
    match streams.iter().position(|name| link.ends_with(name)) {
        Some(fd) => descriptors::get(fd as i32).map(|descriptor| descriptor.ino),
        None if is_link_to_elsewhere(link) => None,
        None => placeholder::behind_link(Text::of(&[link]).ok()?.c_str()).map(|(_, ino)| ino),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_links_are_found_with_or_without_a_rest() {
        for (path, link) in [
            ("/proc/self/fd/3", Some("/proc/self/fd/3")),
            ("/proc/12/task/13/fd//3/a/b", Some("/proc/12/task/13/fd//3")),
            ("/proc/thread-self/cwd/a", Some("/proc/thread-self/cwd")),
            ("/dev/fd/63", Some("/dev/fd/63")),
            ("/proc/self/fd/", None),
            ("/proc/self/maps", None),
            ("/dev/stdin", Some("/dev/stdin")),
            ("/dev/null", None),
            ("/process/self/cwd", None),
        ] {
            assert_eq!(process_link(path.as_bytes()).map(|end| &path[..end]), link);
        }
    }
}
