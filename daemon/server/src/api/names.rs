//! To a name's owner: lookups, changes of one name, and listings.

use mayfly_base::Error;
use mayfly_base::clock::Stamp;
use mayfly_cluster::Tenure;
use mayfly_protocol::{Ino, Kind, Partition};
use mayfly_rpc::{Bulk, Call, Effect, Expiry};
use mayfly_storage::metadata::{Op, OpId};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::Blocks;
use super::inode::{CountMoves, Described, Hold, Inode, InodeLink, Name};

/// A directory entry, which is the truth about its name.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) name: Vec<u8>,
    pub(crate) ino: Ino,
    /// The type bits of the inode's mode.
    pub(crate) mode: u32,
    /// See [`InodeLink`].
    pub(crate) link: OpId,
    pub(crate) moves: u32,
    /// When the entry was saved under this name.
    pub(crate) stamp: Stamp,
}

impl Entry {
    pub(crate) fn new(name: &Name, ino: Ino, mode: u32, link: OpId) -> Entry {
        Entry { name: name.bytes.clone(), ino, mode: mode & libc::S_IFMT, link, moves: 0, stamp: 0 }
    }

    pub(crate) fn is_directory(&self) -> bool {
        Kind::of(self.mode) == Kind::Directory
    }

    pub(crate) fn as_link(&self, directory: Ino) -> InodeLink {
        InodeLink { id: self.link, moves: self.moves, name: Name::new(directory, &self.name) }
    }

    pub(crate) fn count_moves(&self) -> CountMoves {
        CountMoves { ino: self.ino, link: self.link }
    }
}

/// Where a name leads.
#[derive(Archive, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly every reply is the large one")]
pub enum Found {
    Here(Described),
    /// The inode has to be asked for at its own owner.
    Elsewhere(Ino),
}

#[derive(Archive, Serialize, Deserialize)]
pub struct Lookup {
    pub name: Name,
    pub hold: Hold,
}

impl Call for Lookup {
    /// With [`Hold::ForReading`], perhaps all blocks of a small file.
    type Reply = (Found, Option<Blocks>);
    const EFFECT: Effect = Effect::Reads;

    fn reply_bulk((_, blocks): &mut Self::Reply) -> Option<&mut Bulk> {
        blocks.as_mut().map(|blocks| &mut blocks.bytes)
    }
}

/// Makes an inode, unless the name exists. The reply says whether it did.
#[derive(Archive, Serialize, Deserialize)]
pub struct Create {
    pub op: Op,
    pub name: Option<Name>,
    pub inode: Inode,
    pub hold: Hold,
}

impl Call for Create {
    type Reply = (Found, bool);
    const EFFECT: Effect = Effect::Changes;
}

/// Gives an inode another name.
#[derive(Archive, Serialize, Deserialize)]
pub struct Link {
    pub op: Op,
    pub name: Name,
    pub ino: Ino,
    pub mode: u32,
}

impl Call for Link {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// As `unlink` or `rmdir`.
#[derive(Archive, Serialize, Deserialize)]
pub struct Unlink {
    pub op: Op,
    pub name: Name,
    pub directory: bool,
}

impl Call for Unlink {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// To the owner of `from`. A reply names a directory that has to go through [`MoveDirectory`].
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Rename {
    pub(crate) op: Op,
    /// Of the program's node, as the first server has found it. A step can wait for that very
    /// node's loss, and must not follow it.
    pub(crate) caller: Option<Tenure>,
    pub(crate) from: Name,
    pub(crate) to: Name,
    pub(crate) replace: bool,
    /// The directory that has been cleared for this move.
    pub(crate) cleared: Option<Ino>,
    /// Only settles an earlier attempt.
    pub(crate) resume: bool,
    #[rkyv(with = Skip)]
    pub(crate) expiry: Expiry,
}

impl Call for Rename {
    type Reply = Option<Ino>;
    const EFFECT: Effect = Effect::Changes;

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// To the top directory's owner: renames `ino`, a directory, unless it would come to lie inside itself.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct MoveDirectory {
    pub(crate) rename: Rename,
    pub(crate) ino: Ino,
}

impl Call for MoveDirectory {
    type Reply = Option<Ino>;

    fn expiry(&mut self) -> Option<&mut Expiry> {
        self.rename.expiry()
    }
}

/// From the old name's owner to the new one's. An error leaves the outcome open.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Install {
    pub(crate) op: Op,
    pub(crate) caller: Tenure,
    /// Names the intent at the old name's owner, and the saved reply at the new one's.
    pub(crate) attempt: Op,
    pub(crate) name: Name,
    pub(crate) entry: Entry,
    pub(crate) replace: bool,
    pub(crate) wait: bool,
    /// The program may have been told that the rename failed, and have gone on. The saved reply may
    /// be gone, and whatever has the new name now may be newer, so it is not replaced.
    pub(crate) resumed: bool,
    pub(crate) is_from_inodes_partition: bool,
    #[rkyv(with = Skip)]
    pub(crate) expiry: Expiry,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum Installed {
    Done,
    /// Both names are links of one inode, and both stay.
    SameInode,
    Busy,
    Refused(Error),
}

impl Call for Install {
    type Reply = Installed;
    const EFFECT: Effect = Effect::Changes;

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// To a directory's owner: these members have changed their shards, or are about to.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) directory: Ino,
    pub(crate) members: Vec<Partition>,
    /// The change is only an import, which leaves the times alone.
    pub(crate) is_import: bool,
}

impl Call for Join {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// From a directory's owner to a member. To be dismissed, the member's shard has to be empty, and it
/// has to join again before it stores an entry.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct PollShard {
    pub(crate) directory: Ino,
    pub(crate) dismiss: bool,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Polled {
    pub(crate) subdirectories: u32,
    pub(crate) changed_ns: i64,
}

impl Call for PollShard {
    type Reply = Polled;
}

/// Asks a directory's owner which partitions, from `first` on, hold a shard of it.
#[derive(Archive, Serialize, Deserialize)]
pub struct ListMembers {
    pub directory: Ino,
    pub first: Partition,
    pub limit: u16,
}

impl Call for ListMembers {
    type Reply = Vec<Partition>;
    const EFFECT: Effect = Effect::Reads;
}

/// One name in a listing.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Listed {
    pub name: Vec<u8>,
    pub ino: Ino,
    /// The type bits of the mode.
    pub mode: u32,
    /// Where the listing goes on after this name.
    pub cursor: u64,
}

/// Asks for a page of a member's shard. The reply says whether the shard ends there.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct ListShard {
    pub directory: Ino,
    pub cursor: u64,
    pub limit: u32,
}

impl Call for ListShard {
    type Reply = (Vec<Listed>, bool);
    const EFFECT: Effect = Effect::Reads;
}
