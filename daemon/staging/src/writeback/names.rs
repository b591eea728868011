//! The names that write-back keeps at a destination.

use mayfly_protocol::Attr;
use mayfly_protocol::limits::NAME_BYTES_MAX;

use crate::paths::{join, split};

/// Where the files of a copy that could not be completed wait, under their own paths.
pub(super) const WAITING: &[u8] = b".mayfly-incomplete";

/// Where an unfinished file goes if a whole one has its name.
pub(super) fn unfinished_name(path: &[u8]) -> Vec<u8> {
    with_suffix(path, b".unfinished")
}

/// Where somebody else's files go, in turn, whose name the job has taken.
pub(super) fn conflict_names(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let numbers = (2..).map(|number| format!("-{number}"));
    let suffixes = [String::new()].into_iter().chain(numbers).map(|it| format!(".conflict{it}"));
    suffixes.map(|suffix| with_suffix(path, suffix.as_bytes()))
}

fn with_suffix(path: &[u8], suffix: &[u8]) -> Vec<u8> {
    let (dir, name) = split(path);
    let mut kept = name.len().min(NAME_BYTES_MAX - suffix.len());
    // Not inside a character.
    while kept > 0 && name.get(kept).is_some_and(|byte| byte & 0xc0 == 0x80) {
        kept -= 1;
    }
    join(dir, &[&name[..kept], suffix].concat())
}

/// The directory for the drafts of the transfer with this tag.
pub(super) fn area_name(tag: u64) -> Vec<u8> {
    format!(".mayfly-{tag:016x}.part").into_bytes()
}

pub(crate) fn is_hidden_name(name: &[u8]) -> bool {
    let tag = name.strip_prefix(b".mayfly-").and_then(|rest| rest.strip_suffix(b".part"));
    tag.is_some_and(|tag| tag.len() == 16 && tag.iter().all(u8::is_ascii_hexdigit))
}

/// Where a file's draft lies in a POSIX file system. Each daemon fills a directory of its own.
pub(super) fn draft_path(area: &[u8], attr: &Attr, version: u64) -> Vec<u8> {
    join(area, format!("{}/{version:016x}", attr.ino.partition().0).as_bytes())
}
