//! The ids that name nodes, partitions, inodes and errors.

use rkyv::{Archive, Deserialize, Serialize};

/// A daemon's place in the job's node list, from 0.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord,
)]
pub struct Rank(pub u16);

impl Rank {
    /// The rank as an index into a table with one row per node.
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

impl core::fmt::Display for Rank {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.0.fmt(f)
    }
}

/// A share of all names, inodes and chunks. The cluster map says which nodes hold it.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord,
)]
pub struct Partition(pub u16);

impl Partition {
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// An inode's id and number. The top 16 bits name its partition; ids are never reused.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord,
)]
pub struct Ino(pub u64);

impl Ino {
    /// The top directory of the mount.
    pub const ROOT: Ino = Ino(1);
    /// Set in the id of all that is in a dataset.
    pub const DATASET_MARK: u64 = 1 << 47;
    /// Set in the id of what a buffer has had from its source. No server makes 2^46 inodes.
    pub const IMPORTED_MARK: u64 = 1 << 46;

    /// Whether the inode has come from the source of a dataset or a buffer.
    pub fn is_from_source(self) -> bool {
        self.0 & (Ino::DATASET_MARK | Ino::IMPORTED_MARK) != 0
    }

    /// The id of the `serial`th inode made in `partition`.
    pub fn new(partition: Partition, serial: u64) -> Ino {
        Ino(u64::from(partition.0) << 48 | serial)
    }

    pub fn partition(self) -> Partition {
        Partition((self.0 >> 48) as u16)
    }
}

impl core::fmt::Display for Ino {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The error that a program sees: a positive Linux errno.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(pub const $name: Errno = Errno(libc::$name);)*
        }
    };
}

errnos!(
    E2BIG EACCES EAGAIN EBADF EBUSY EEXIST EFAULT EFBIG EINTR EINVAL EIO EISDIR ELOOP EMFILE EMLINK
    ENAMETOOLONG ENFILE ENODATA ENODEV ENOENT ENOLCK ENOMEM ENOSPC ENOTDIR ENOTEMPTY ENXIO
    EOPNOTSUPP EOVERFLOW EPERM ERANGE EROFS ESTALE EXDEV
    ECONNREFUSED ENOEXEC ENOSYS ENOTTY ESPIPE ETXTBSY
);
