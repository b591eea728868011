//! The copy of one file: what the leader asks of its owner, and what comes of it.

use mayfly_base::clock::Stamp;
use mayfly_protocol::Errno;
use mayfly_server::api::Facts;
use rkyv::{Archive, Deserialize, Serialize};

use crate::external::Stat;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileState {
    Whole,
    /// A program has it open for writing.
    Open,
    /// Its writer was killed, or told that an append had failed, after this time.
    Abandoned(Stamp),
    /// It was made or emptied, and then the daemons that could tell of a kill were lost.
    Empty,
    /// A write that had returned was lost.
    Damaged(Errno),
    /// It is whole, but was saved together with a file that is not.
    Accompanying,
}

/// Which version of which file to copy.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct CopyTask {
    pub facts: Facts,
    pub state: FileState,
    /// The file at the destination that even an unfinished one may replace.
    pub replaceable: Option<FileId>,
    /// That file is the start of this log, so it may be appended to.
    pub extends: bool,
    /// The destination has an earlier version of this old file of a buffer, and with it its ACL.
    pub inherits: bool,
    /// An earlier draft of this version.
    pub spare: Option<Draft>,
    /// The destination has this version under the name that it had before a rename.
    pub is_renamed: bool,
    /// Something of this job's own is in the way, and will be removed.
    pub clears: bool,
    /// Its directory is read-only, so a copy of that will be made writable for the time being.
    pub reopens: bool,
}

impl CopyTask {
    pub(crate) fn new(facts: Facts, state: FileState, replaceable: Option<FileId>) -> CopyTask {
        let (extends, inherits, spare, is_renamed, clears, reopens) = Default::default();
        CopyTask {
            facts,
            state,
            replaceable,
            extends,
            inherits,
            spare,
            is_renamed,
            clears,
            reopens,
        }
    }
}

/// A complete copy that does not have its name yet.
#[derive(Archive, Serialize, Deserialize, Clone, PartialEq)]
pub(crate) struct Draft {
    /// What it can be used for again; see [`draft_key`].
    pub key: Vec<u8>,
    /// From the destination's top. For an upload, the final name.
    pub path: Vec<u8>,
    /// A multipart upload that has yet to be completed, and the ETags of its parts.
    pub upload: Option<(String, Vec<String>)>,
    /// The file has several names.
    pub shared: bool,
    /// It holds only what follows this file, and is to be appended to it.
    pub follows: Option<FileId>,
}

/// A draft in S3 serves only the path for which it was made.
pub(super) fn draft_key(version: u64, path_in_s3: Option<&[u8]>) -> Vec<u8> {
    [&version.to_be_bytes(), path_in_s3.unwrap_or_default()].concat()
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
pub(crate) struct CopyInfo {
    /// Of the copy, which for a link need not be that of the inode.
    pub size: u64,
    pub mtime_ns: i64,
    /// The destination has something else under the file's name.
    pub replaces: bool,
    /// The file is to get the name for unfinished ones.
    pub beside: bool,
    pub digest: Option<[u8; 32]>,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum CopyResult {
    Drafted(Draft, CopyInfo),
    /// The destination has the file already.
    Present(FileId, CopyInfo),
    /// The destination can never hold it, for this reason.
    Refused(String),
}

/// Tells a file at the destination from one that somebody else has put in its place.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FileId {
    pub size: u64,
    pub mtime_ns: i64,
    pub inode: u64,
}

impl FileId {
    pub(crate) fn of(stat: &Stat) -> FileId {
        FileId { size: stat.size, mtime_ns: stat.mtime_ns, inode: stat.inode }
    }
}
