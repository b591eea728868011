//! Paths from the top of a tree, with single slashes. The empty path is the top.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    match (dir, name) {
        ([], only) | (only, []) => only.to_vec(),
        _ => [dir, b"/", name].concat(),
    }
}

/// The directory and the last name of a path.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

pub(crate) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

/// What is left of `path` after `top`, which it lies in.
pub(crate) fn below<'a>(path: &'a [u8], top: &[u8]) -> &'a [u8] {
    let rest = &path[top.len()..];
    rest.strip_prefix(b"/").unwrap_or(rest)
}

/// The target of a relative link in `directory` that leads to `path`.
pub(crate) fn relative(directory: &[u8], path: &[u8]) -> Vec<u8> {
    let shared = components(directory).zip(components(path)).take_while(|(a, b)| a == b).count();
    let up = components(directory).skip(shared).map(|_| &b".."[..]);
    let names: Vec<_> = up.chain(components(path).skip(shared)).collect();
    if names.is_empty() { b".".into() } else { names.join(&b'/') }
}

pub(crate) fn is_within(path: &[u8], top: &[u8]) -> bool {
    top.is_empty() || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest[0] == b'/')
}

pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
