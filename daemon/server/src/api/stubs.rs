//! Stubs: inodes of a buffer that stand for something at its source.
//!
//! A file's stub has the attributes and the bytes of the source's file, and no chunks. Whoever is
//! about to change it has it *loaded*, which ends the stub. *Eviction* makes a stub of a file that
//! is safe at the source. A directory is a stub for as long as the source may add names to it.

use mayfly_protocol::Ino;
use mayfly_rpc::{Call, Effect};
use mayfly_storage::chunks::BlockRange;
use mayfly_storage::metadata::Position;
use rkyv::{Archive, Deserialize, Serialize};

use super::changes::Imported;
use super::chunks::Blocks;
use super::inode::{Inode, Name};
use super::source::{Stat, Stub};

/// To a name's owner: gives the name to a stub, unless it is *settled*. It is from the moment that
/// it first has an entry, so the source cannot bring back what the job has removed.
#[derive(Archive, Serialize, Deserialize)]
pub struct Import {
    pub name: Name,
    pub inode: Inode,
}

impl Call for Import {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// To a name's owner: settles the top of a buffer, before write-back makes a source for it.
#[derive(Archive, Serialize, Deserialize)]
pub struct Settle(pub Name);

impl Call for Settle {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// To the owner of some names: which of them are not settled?
#[derive(Archive, Serialize, Deserialize)]
pub struct FindUnsettled {
    pub directory: Ino,
    pub names: Vec<Vec<u8>>,
}

impl Call for FindUnsettled {
    type Reply = Vec<Vec<u8>>;
    const EFFECT: Effect = Effect::Reads;
}

/// Asks for a page of a partition's imports. The reply says where the next one starts.
#[derive(Archive, Serialize, Deserialize)]
pub struct ListImported(pub Position);

impl Call for ListImported {
    type Reply = (Vec<Imported>, Option<Position>);
    const EFFECT: Effect = Effect::Reads;
}

/// To this node's own staging: the bytes that a stub stands for. They need no further check.
#[derive(Archive, Serialize, Deserialize)]
pub struct ReadStub {
    pub stub: Stub,
    pub range: BlockRange,
}

impl Call for ReadStub {
    type Reply = Blocks;
}

/// To an inode's owner: copies a stub's bytes into the pool.
#[derive(Archive, Serialize, Deserialize)]
pub struct Load(pub Ino);

impl Call for Load {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// Frees a file's bytes, if it still has this version and no node uses it.
#[derive(Archive, Serialize, Deserialize)]
pub struct Evict {
    pub ino: Ino,
    pub version: u64,
    pub stub: Stub,
}

impl Call for Evict {
    /// Whether it has none now.
    type Reply = bool;
    const EFFECT: Effect = Effect::Changes;
}

/// Changes an inode's stub, if that is still `old`.
#[derive(Archive, Serialize, Deserialize)]
pub struct ChangeStub {
    pub ino: Ino,
    pub old: Stub,
    pub change: StubChange,
}

#[derive(Archive, Serialize, Deserialize)]
pub enum StubChange {
    /// The same bytes are here too, and are about to leave their old place.
    Moved(Stub),
    /// Somebody else has changed the source's file. It shows unless a node has the old one in use.
    Rewritten(Stat),
    /// A directory has all of the source's names, and takes no more.
    Complete,
}

impl Call for ChangeStub {
    /// Whether it was made.
    type Reply = bool;
    const EFFECT: Effect = Effect::Changes;
}
