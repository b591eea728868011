//! Between an inode's owner and its *holders*: the nodes that have cached or opened it.

use mayfly_protocol::{Ino, Partition};
use mayfly_rpc::{Call, Effect};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outdated {
    /// The attributes, and the data if the version turns out to have moved.
    Attributes,
    /// Those, and the names.
    Names,
    /// The file is to be evicted: the holder lets go unless it has it open.
    Hold,
    /// The last name is gone: the holder lets go unless it has the file open.
    Existence,
}

/// What a node still does with an inode after a recall.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    None,
    Cached,
    /// Its bytes show in a mapping or the kernel's page cache, which need a refresh.
    Exposed,
}

/// To a holder, which answers without waiting on a peer or a program.
#[derive(Archive, Serialize, Deserialize)]
pub struct Recall {
    pub ino: Ino,
    pub ticket: u64,
    pub outdated: Outdated,
}

impl Call for Recall {
    type Reply = Use;
    const EFFECT: Effect = Effect::Urgent;
}

/// As a recall, and the node also commits what it has flushed and flushes no more until it has
/// asked the owner again. Writes that are still queued count as later than the owner's change.
#[derive(Archive, Serialize, Deserialize)]
pub struct Quiesce {
    pub ino: Ino,
    pub ticket: u64,
}

impl Call for Quiesce {
    type Reply = Use;
}

/// From a primary that does not know the holders of these partitions, to every node. The reply names
/// their inodes that are in use there.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Rejoin(pub(crate) Vec<Partition>);

impl Call for Rejoin {
    type Reply = Vec<Ino>;
    const EFFECT: Effect = Effect::Urgent;
}

/// To this node's own cache: a partition's primary does not know its holders. The
/// reply names its inodes that are in use here, and must outlive their last name.
#[derive(Archive, Serialize, Deserialize)]
pub struct RecallAll(pub Partition);

impl Call for RecallAll {
    type Reply = Vec<Ino>;
    const EFFECT: Effect = Effect::Urgent;
}

/// The caller no longer holds these inodes, which it held under these tickets.
#[derive(Archive, Serialize, Deserialize)]
pub struct Release(pub Vec<(Ino, u64)>);

impl Call for Release {
    type Reply = ();
}

/// What is being done to a file, from the least to the most telling.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Writer {
    None,
    Open,
    /// It is open, and has been synced since it began.
    Synced,
}

/// To the owner of some files: who is writing each? `None` if a node that may be does not answer.
#[derive(Archive, Serialize, Deserialize)]
pub struct FindWriters(pub Vec<Ino>);

impl Call for FindWriters {
    type Reply = Vec<Option<Writer>>;
}

/// From an owner to a holder of these files.
#[derive(Archive, Serialize, Deserialize)]
pub struct FindOwnWriters(pub Vec<Ino>);

impl Call for FindOwnWriters {
    type Reply = Vec<Writer>;
}
