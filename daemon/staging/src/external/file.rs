//! A file at a source or destination: its attributes, its place in a listing, and its bytes.

use std::io;

use bytes::Bytes;
use mayfly_protocol::Kind;
use mayfly_server::api::Stat;
use nix::unistd::{getegid, geteuid};

/// A name in a listing.
pub(crate) struct DirEntry {
    pub name: Vec<u8>,
    /// The type bits of its mode.
    pub mode: u32,
    pub kind: EntryKind,
}

impl DirEntry {
    pub(crate) fn new(name: Vec<u8>, mode: u32) -> DirEntry {
        let kind = if Kind::of(mode) == Kind::Directory {
            EntryKind::Directory
        } else {
            EntryKind::File(None)
        };
        DirEntry { name, mode, kind }
    }
}

/// What a listing says about a name.
pub(crate) enum EntryKind {
    Directory,
    /// Anything else, with its attributes where they come for free.
    File(Option<Stat>),
    /// A key that cannot be a path, and why.
    Unusable(&'static str),
}

/// Bytes that are not a hole, and where they lie in their file.
pub(crate) type Extent = (u64, Bytes);

/// A file, and its bytes if it is small. A symbolic link's bytes are its target.
pub(crate) struct Fetched {
    pub stat: Stat,
    pub content: Option<Vec<Extent>>,
}

/// The mode for a copy of a file with these owners. The copy is this user's, so it must not run
/// with their rights in place of somebody else's.
pub(crate) fn copied_mode(mode: u32, uid: u32, gid: u32) -> u32 {
    let set_id = libc::S_ISUID | libc::S_ISGID;
    let is_own = || (uid, gid) == (geteuid().as_raw(), getegid().as_raw());
    if mode & set_id == 0 || Kind::of(mode) == Kind::Directory || is_own() {
        mode
    } else {
        mode & !set_id
    }
}

/// The bytes of `range`, with zeros between the extents.
pub(crate) fn flatten(mut extents: Vec<Extent>, range: &std::ops::Range<u64>) -> Bytes {
    let length = (range.end - range.start) as usize;
    if let Some((_, whole)) = extents.pop_if(|(_, bytes)| bytes.len() == length) {
        return whole;
    }
    let mut flat = vec![0; length];
    for (offset, bytes) in extents {
        flat[(offset - range.start) as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    flat.into()
}

/// A name for something that is not yet, or never will be, part of the copy.
pub(crate) fn hidden_name() -> io::Result<String> {
    Ok(format!(
        ".mayfly-{:016x}.part",
        getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?
    ))
}

/// A name, with the attributes that its listing gave.
pub(crate) type FileEntry = (Vec<u8>, Option<Stat>);
