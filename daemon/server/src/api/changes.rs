//! Watching a server's changes, as write-back does.

use mayfly_base::clock::Stamp;
use mayfly_protocol::{Ino, Kind};
use mayfly_rpc::{Call, Effect};
use mayfly_storage::metadata::OpId;
use rkyv::{Archive, Deserialize, Serialize};

use super::files::Facts;
use super::inode::Name;
use super::names::Entry;
use super::source::Stub;

/// What a name leads to.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub ino: Ino,
    /// The type bits of the inode's mode.
    pub mode: u32,
    /// Tells the links of an inode apart, and is kept over renames.
    pub link: OpId,
    /// It got this name by a rename.
    pub renamed: bool,
    /// When it got this name.
    pub stamp: Stamp,
}

impl Binding {
    /// For what has been there from the start: the top of the mount, or a part of a dataset.
    pub fn fixed(ino: Ino, mode: u32) -> Binding {
        Binding { ino, mode, link: OpId::default(), renamed: false, stamp: 0 }
    }

    pub(crate) fn of(&Entry { ino, mode, link, moves, stamp, .. }: &Entry) -> Binding {
        Binding { ino, mode, link, renamed: moves > 0, stamp }
    }

    pub fn is_directory(&self) -> bool {
        Kind::of(self.mode) == Kind::Directory
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub enum Change {
    /// A name now leads to this, or to nothing.
    Name(Name, Option<Binding>),
    /// An inode's bytes or attributes have changed, and this is its size.
    Content(Ino, u64),
    Imported(Box<Imported>),
}

/// Says that a source had this inode's content. Write-back starts from these.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Imported {
    pub stub: Stub,
    pub binding: Binding,
    /// See [`Facts::version`].
    pub version: u64,
    pub rewrites: u32,
    pub stamp: Stamp,
}

impl Imported {
    pub(crate) fn new(stub: Stub, binding: Binding, facts: &Facts, stamp: Stamp) -> Imported {
        Imported {
            stub,
            binding,
            version: facts.version(),
            rewrites: facts.history.rewrites,
            stamp,
        }
    }
}

/// Starts or ends a watch. The reply is the server's time, from which on a new one has all.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct SetWatch {
    pub id: u64,
    pub watching: bool,
}

impl Call for SetWatch {
    type Reply = Stamp;
}

/// Asks for the server's time, which is later than all that has been finished there.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct GetTime;

impl Call for GetTime {
    type Reply = Stamp;
}

/// Asks for the first changes in `after < stamp <= until`, and lets go of those before them.
/// The server stamps nothing within that span afterwards.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct ReadChanges {
    pub id: u64,
    pub after: Stamp,
    pub until: Stamp,
}

#[derive(Archive, Serialize, Deserialize)]
pub struct ChangePage {
    pub changes: Vec<(Stamp, Change)>,
    /// The page has all changes up to here.
    pub through: Stamp,
    /// There are changes after `until`, for which no signal will come.
    pub later: bool,
}

impl Call for ReadChanges {
    /// `None` if changes have been lost.
    type Reply = Option<ChangePage>;
}

/// As [`ListShard`](super::ListShard), with all that a watcher needs of each name.
#[derive(Archive, Serialize, Deserialize)]
pub struct ListBindings {
    pub directory: Ino,
    pub cursor: u64,
    pub limit: u32,
}

impl Call for ListBindings {
    /// The names, and the cursor of the next page if there may be one.
    type Reply = (Vec<(Vec<u8>, Binding)>, Option<u64>);
    const EFFECT: Effect = Effect::Reads;
}

/// Sets or deletes rows of a write-back's ledger. The server does not look into them.
#[derive(Archive, Serialize, Deserialize)]
pub struct SaveLedger {
    pub id: u64,
    pub rows: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl Call for SaveLedger {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

#[derive(Archive, Serialize, Deserialize)]
pub struct ReadLedger {
    pub id: u64,
    pub cursor: u64,
}

impl Call for ReadLedger {
    /// Some rows, and the cursor of the next if there may be any.
    type Reply = (Vec<(Vec<u8>, Vec<u8>)>, Option<u64>);
    const EFFECT: Effect = Effect::Reads;
}
