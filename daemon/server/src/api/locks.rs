//! File locks, which live at the inode's owner.

use mayfly_cluster::Epoch;
use mayfly_protocol::{Ino, LockMode, LockRange, Rank};
use mayfly_rpc::{Call, Effect, Expiry};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

/// A lock's holder on its node.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockOwner {
    /// A process on the shim. The start time tells it from a later one with the same id.
    Process { pid: i32, started: u64 },
    /// An open description on the shim, known by the byte that it has locked in the kernel.
    Description { token: i64, flock: bool },
    /// An owner in FUSE, which reports its own releases.
    Front { id: u64, flock: bool },
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    pub rank: Rank,
    /// Set by the server: the lock ends with the tenure of its node that began then.
    pub since: Epoch,
    /// For an owner in FUSE: the life of the daemon, with which its locks end.
    pub incarnation: u32,
    pub owner: LockOwner,
    pub mode: LockMode,
    pub range: LockRange,
    pub pid: i32,
    /// Set by the server: the holder's front uses the file as shared memory.
    pub guards_memory: bool,
}

/// Takes, changes or releases a lock; `EAGAIN` if another is in the way.
#[derive(Archive, Serialize, Deserialize)]
pub struct SetLock {
    pub ino: Ino,
    pub lock: Lock,
    pub wait: bool,
    /// A mapping on the caller's node has changed the file since a reply last said "first".
    pub stored: bool,
    #[rkyv(with = Skip)]
    pub expiry: Expiry,
}

impl Call for SetLock {
    /// Whether it is an `fcntl` or OFD lock, and the first that the caller's front holds on the file.
    type Reply = bool;
    const EFFECT: Effect = Effect::Changes;

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// Asks for a lock that is in the way of this one.
#[derive(Archive, Serialize, Deserialize)]
pub struct TestLock {
    pub ino: Ino,
    pub lock: Lock,
}

impl Call for TestLock {
    type Reply = Option<Lock>;
}

/// Asks a node whether a lock's holder lives. If not, its writes are committed first.
#[derive(Archive, Serialize, Deserialize)]
pub struct ProbeLock {
    pub ino: Ino,
    pub lock: Lock,
}

impl Call for ProbeLock {
    type Reply = bool;
}
