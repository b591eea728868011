//! Files outside, as inodes and messages tell of them.

use mayfly_protocol::{Ino, Kind};
use rkyv::{Archive, Deserialize, Serialize};

/// What a source or destination says about a file.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub mode: u32,
    pub links: u32,
    pub size: u64,
    /// Bytes that take up space.
    pub allocated: u64,
    pub mtime_ns: i64,
    pub ctime_ns: i64,
    /// The inode number. The device is left out, because each node numbers its mounts itself.
    pub inode: u64,
    /// An object's ETag.
    pub tag: Option<String>,
}

impl Stat {
    pub fn kind(&self) -> Kind {
        Kind::of(self.mode)
    }

    /// What tells one content of a POSIX file from the next. The inode number is no part of it,
    /// because some file systems make one up on each node.
    pub fn version(&self) -> (u64, i64, i64) {
        (self.size, self.mtime_ns, self.ctime_ns)
    }
}

/// The place at a buffer's source that an inode stands for.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Stub {
    /// Names the buffer.
    pub buffer: Ino,
    /// From the top of its source.
    pub path: Vec<u8>,
    pub stat: Stat,
}
