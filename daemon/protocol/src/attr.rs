//! What `stat` and `statfs` report, and what `chmod` and its kin change.

use rkyv::{Archive, Deserialize, Serialize};

use crate::Ino;

/// The type of an inode.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    /// A FIFO, socket or device: a name here, and a kernel object on each node that uses it.
    Special,
}

impl Kind {
    /// The kind that the `S_IFMT` bits of `mode` name.
    pub fn of(mode: u32) -> Kind {
        match mode & libc::S_IFMT {
            libc::S_IFREG => Kind::File,
            libc::S_IFDIR => Kind::Directory,
            libc::S_IFLNK => Kind::Symlink,
            _ => Kind::Special,
        }
    }
}

/// An inode's attributes. Times count from the Unix epoch.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attr {
    pub ino: Ino,
    /// Type and permission bits, as in `st_mode`.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// Part of a `--dataset` tree: it never changes, so it may be cached without expiry.
    pub immutable: bool,
    pub size: u64,
    /// Bytes that are not holes; an upper bound once a file has been overwritten.
    pub allocated: u64,
    pub atime_ns: i64,
    pub mtime_ns: i64,
    pub ctime_ns: i64,
}

impl Attr {
    pub(crate) const WORDS: usize = 9;

    pub fn kind(&self) -> Kind {
        Kind::of(self.mode)
    }

    pub(crate) fn to_words(self) -> [u64; Self::WORDS] {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        [
            self.ino.0,
            pair(self.mode, self.links),
            pair(self.uid, self.gid),
            pair(self.device, self.immutable.into()),
            self.size,
            self.allocated,
            self.atime_ns as u64,
            self.mtime_ns as u64,
            self.ctime_ns as u64,
        ]
    }

    pub(crate) fn from_words(words: [u64; Self::WORDS]) -> Attr {
        let [ino, mode, owner, device, size, allocated, atime, mtime, ctime] = words;
        Attr {
            ino: Ino(ino),
            mode: (mode >> 32) as u32,
            links: mode as u32,
            uid: (owner >> 32) as u32,
            gid: owner as u32,
            device: (device >> 32) as u32,
            immutable: device & 1 != 0,
            size,
            allocated,
            atime_ns: atime as i64,
            mtime_ns: mtime as i64,
            ctime_ns: ctime as i64,
        }
    }
}

/// A new value for a timestamp.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetTime {
    Now,
    Nanoseconds(i64),
}

/// The attributes that one call changes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttrChange {
    /// Permission bits.
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
    /// The size changes through a descriptor that is open for writing, whatever the mode is now.
    pub through_descriptor: bool,
}

/// The space in the whole pool, or on one node.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub entries: u64,
}
