//! Inodes and their names.
//!
//! An inode stays in the partition where it was created. It lists its links rather than counting
//! them, so adding or dropping one twice is harmless. One that has lost its last link is an
//! *orphan*, and lives on while any node has it open.

use mayfly_base::clock::now_ns;
use mayfly_base::{Error, Result};
use mayfly_cluster::{ChunkMap, Epoch, Layout, Placement, name_hash};
use mayfly_protocol::{Attr, Errno, Ino, Kind, Partition, Rank};
use mayfly_rpc::{Call, Effect, expelled};
use mayfly_storage::metadata::{OpId, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use super::history::History;
use super::source::Stub;

/// A description carries no more links than this. A node caches only the names among them.
const LINKS_DESCRIBED: usize = 4;

/// A name in a directory.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub directory: Ino,
    pub bytes: Vec<u8>,
}

impl Name {
    pub fn new(directory: Ino, bytes: &[u8]) -> Name {
        Name { directory, bytes: bytes.to_vec() }
    }

    pub fn key(&self) -> (Ino, u64) {
        (self.directory, name_hash(self.directory, &self.bytes))
    }

    pub fn owner(&self, placement: Placement) -> Partition {
        placement.name(self.directory, &self.bytes)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Inode {
    pub attr: Attr,
    pub links: Vec<InodeLink>,
    /// What a symbolic link points to.
    pub target: Vec<u8>,
    pub layout: Layout,
    /// Moves with every change of the data.
    pub version: u64,
    /// Moves with a truncation that a writer may have missed. Older writes are refused.
    pub truncate_seq: u32,
    /// No chunk owner has bytes past this offset, which may lie past the size.
    pub high_water: u64,
    /// A truncation has not reached every chunk owner yet, so the file must not grow.
    pub is_truncating: bool,
    /// The first node with a writable mapping. Other nodes write through it.
    pub mapper: Option<Rank>,
    /// It is the mapper for as long as the tenure lasts that began then.
    pub mapper_since: Epoch,
    /// Writes that had returned, and were lost.
    pub failed: Option<Loss>,
    pub history: History,
    /// Present while a buffer's source has its bytes, or may have more of its names.
    pub stub: Option<Box<Stub>>,
}

impl Record for Inode {
    const TABLE: Table = Table::Inode;
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct InodeLink {
    /// Shared with the directory entry, and kept over renames.
    pub id: OpId,
    /// How often the entry has been renamed.
    pub moves: u32,
    pub name: Name,
}

impl Inode {
    /// An inode with no link yet, whose id its owner fills in.
    pub fn new(mode: u32, uid: u32, gid: u32, target: Vec<u8>) -> Inode {
        let now = now_ns();
        let attr = Attr {
            ino: Ino(0),
            mode,
            links: if Kind::of(mode) == Kind::Directory { 2 } else { 1 },
            uid,
            gid,
            device: 0,
            immutable: false,
            size: target.len() as u64,
            allocated: 0,
            atime_ns: now,
            mtime_ns: now,
            ctime_ns: now,
        };
        Inode {
            attr,
            links: Vec::new(),
            target,
            layout: Layout::Hashed,
            version: 0,
            truncate_seq: 0,
            high_water: 0,
            is_truncating: false,
            mapper: None,
            mapper_since: Epoch::FIRST,
            failed: None,
            history: History::default(),
            stub: None,
        }
    }

    pub fn is_orphan(&self) -> bool {
        self.attr.links == 0
    }

    pub fn has_name(&self, name: &Name) -> bool {
        self.links.iter().any(|link| link.name == *name)
    }

    pub fn chunks(&self, placement: Placement) -> ChunkMap {
        placement.chunks(self.attr.ino, self.layout)
    }

    /// Makes the inode stand for what the source has now.
    pub fn take_stub(&mut self, stub: Stub) {
        let (attr, stat) = (&mut self.attr, &stub.stat);
        (attr.mode, attr.ctime_ns) = (stat.mode, stat.ctime_ns);
        (attr.atime_ns, attr.mtime_ns) = (stat.mtime_ns, stat.mtime_ns);
        if stat.kind() == Kind::File {
            (attr.size, attr.allocated) = (stat.size, stat.allocated);
        }
        self.stub = Some(Box::new(stub));
    }

    /// Fails for a writer whose file has been evicted, which happens only while its node is out.
    pub fn check_loaded(&self) -> Result<()> {
        if self.stub.is_some() { Err(expelled()) } else { Ok(()) }
    }

    /// How far chunk owners may keep its bytes after a truncation.
    pub(crate) fn kept_bytes(&self) -> u64 {
        if self.stub.is_some() { 0 } else { self.attr.size }
    }

    /// The inode as other nodes get it.
    pub(crate) fn abridged(mut self) -> Inode {
        self.links.truncate(LINKS_DESCRIBED);
        self
    }
}

/// Whether the caller wants to become a holder of the inode that it asks for.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Never,
    /// Only of a directory or symbolic link, through which paths lead.
    ForPaths,
    Always,
    /// Always, and a small file's bytes are welcome too.
    ForReading,
}

/// An inode as it was at one moment.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Described {
    pub inode: Inode,
    /// Present if the caller is now a holder, and may cache the inode until it is recalled.
    pub ticket: Option<u64>,
}

/// Asks for an inode; `ESTALE` if it is gone.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Describe {
    pub ino: Ino,
    pub hold: Hold,
    /// Brings a directory's times and link count up to date first.
    pub poll: bool,
}

impl Call for Describe {
    type Reply = Described;
    const EFFECT: Effect = Effect::Reads;
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) enum LinkChange {
    Add(InodeLink),
    Move(InodeLink),
    /// As `Move`, if the old name is in the inode's partition, whose intent has the move made again.
    MoveAway(InodeLink),
    Drop(OpId),
    /// Drops a directory's link, if the directory is empty.
    DropIfEmpty(OpId),
}

/// From a name's owner to the inode's. The inner error is a refusal: nothing was changed.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct ChangeLink {
    pub(crate) ino: Ino,
    pub(crate) change: LinkChange,
}

impl Call for ChangeLink {
    type Reply = Result<(), Error>;
    const EFFECT: Effect = Effect::Changes;
}

/// Asks an inode how often one of its links has moved; `None` if the link is gone.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct CountMoves {
    pub(crate) ino: Ino,
    pub(crate) link: OpId,
}

impl Call for CountMoves {
    type Reply = Option<u32>;
}

/// Writes to a file that could not be stored.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    /// Why the first was not.
    pub errno: Errno,
    /// The lowest offset among them. Only a truncation to no more than this makes the file sound.
    pub start: u64,
}

impl Loss {
    pub fn after(self, earlier: Option<Loss>) -> Loss {
        earlier.map_or(self, |earlier| Loss { start: earlier.start.min(self.start), ..earlier })
    }
}
