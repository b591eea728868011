//! The home: what a daemon does for the names, inodes and chunks that hash to it.
//!
//! A change is journalled, then recalled from the nodes that cache what it outdates, then copied
//! to the mirror, and only then acknowledged.

mod attributes;
mod audit;
mod changes;
mod chunks;
mod directory;
mod enlisting;
mod entries;
mod findings;
mod freeing;
mod history;
mod holders;
mod inode;
mod intents;
mod locks;
mod mirror;
mod patches;
mod paths;
mod pieces;
mod recovery;
mod relays;
mod rename;
mod rot;
mod size;
mod slots;
mod tenant;

pub(crate) use attributes::{GetXattrs, SetAttr, SetXattr};
pub(crate) use audit::{Audit, Fingerprints, Part, Position};
pub(crate) use changes::{
    Binding, Change, GetTime, ListBindings, ReadChanges, SetWatch, SignalChanges,
};
pub(crate) use chunks::{Blocks, Fetch, FindBlock, GetSpace, Run};
pub(crate) use directory::{Enlist, ListShare, Listed, Members, PollShare};
pub(crate) use enlisting::EnlistThrough;
pub(crate) use entries::{Create, Found, Link, Lookup, Name, Unlink};
pub use findings::{Finding, Report};
pub(crate) use freeing::{Cut, CutCached, Discard};
pub(crate) use history::{Abandon, AnnounceWriter, Facts, GetFacts, History};
pub(crate) use holders::{Outdated, Quiesce, Recall, Release, Use};
pub(crate) use inode::{ChangeLink, Describe, Described, Hold, Inode, InodeLink};
pub(crate) use locks::{Lock, LockOwner, ProbeLock, SetLock, TestLock};
pub(crate) use mirror::Mirror;
pub(crate) use paths::trace_path;
pub(crate) use pieces::{Content, Parcel, Piece, StorePieces, Stored, Summed};
pub(crate) use recovery::Rejoin;
pub(crate) use relays::{FetchOrRefer, Offer, PassOn};
pub(crate) use rename::{CountMoves, Install, MoveDirectory, Rename};
pub(crate) use rot::{FindRot, Repair};
pub(crate) use size::{Append, Commit, Committed, SetMapper};
pub(crate) use slots::OpGuard;
pub(crate) use tenant::Tenant;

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
    changes: changes::ChangeLog,
    holders: holders::Holders,
    shares: directory::Shares,
    enlisting: enlisting::Enlisting,
    intents: intents::Intents,
    locks: locks::Waiters,
    mirror: mirror::Backlog,
    relays: relays::Relays,
    slots: slots::Slots,
}

impl Node {
    /// Retries what a silent peer has held up. Returns whether anything is left.
    pub(crate) fn do_home_chores(&self) -> bool {
        self.retry_intents() | self.retry_mirroring()
    }
}
