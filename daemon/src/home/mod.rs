//! The home: what a daemon does for the names, inodes and chunks that hash to it.
//!
//! A change is journalled, then recalled from the nodes that cache what it outdates, then copied
//! to the mirror, and only then acknowledged.

mod attributes;
mod audit;
mod chunks;
mod directory;
mod entries;
mod holders;
mod inode;
mod intents;
mod locks;
mod mirror;
mod pieces;
mod recovery;
mod relays;
mod rename;
mod size;

pub(crate) use attributes::{GetXattrs, SetAttr, SetXattr};
pub(crate) use audit::{Audit, FindRot, Fingerprints, Part};
pub(crate) use chunks::{Blocks, Cut, CutCached, Discard, Fetch, FindBlock, GetSpace, Repair, Run};
pub(crate) use directory::{Enlist, ListShare, Listed, Members, PollShare};
pub(crate) use entries::{Create, Found, Link, Lookup, Name, Unlink};
pub(crate) use holders::Release;
pub(crate) use inode::{ChangeLink, Describe, Described, Hold, Inode, InodeLink};
pub(crate) use locks::{Lock, LockOwner, SetLock, TestLock};
pub(crate) use mirror::Mirror;
pub(crate) use pieces::{Content, Parcel, Piece, StorePieces, Summed};
pub(crate) use recovery::{Identity, Rejoin};
pub(crate) use relays::{FetchOrRefer, PassOn};
pub(crate) use rename::{CountMoves, Install, MoveDirectory, Rename};
pub(crate) use size::{Append, Commit, Committed, SetMapper};

use mayfly_protocol::Ino;

use crate::gate::Gates;
use crate::node::Node;
use crate::store::OpId;

/// What a home keeps in memory. All of it can be rebuilt after a kill.
#[derive(Default)]
pub(crate) struct Home {
    /// Held while a name changes; lookups wait too.
    names: Gates<(Ino, u64)>,
    /// Held while an inode changes in several steps; new holders of a file wait too.
    inodes: Gates<Ino>,
    /// Held while a step of a rename is served.
    attempts: Gates<OpId>,
    /// Held while an audit reads a chunk.
    auditing: tokio::sync::Mutex<()>,
    /// Set while a timer runs for another look at the orphans.
    orphans_watched: std::cell::Cell<bool>,
    holders: holders::Holders,
    shares: directory::Shares,
    intents: intents::Intents,
    locks: locks::Waiters,
    mirror: mirror::Backlog,
    relays: relays::Relays,
}

impl Node {
    /// Retries what a silent peer has held up. Returns whether anything is left.
    pub(crate) fn do_home_chores(&self) -> bool {
        self.retry_intents() | self.retry_mirroring()
    }
}
