//! To an inode's owner: its size, its attributes, and what write-back needs to know of it.

use mayfly_base::clock::Stamp;
use mayfly_cluster::Layout;
use mayfly_protocol::limits::BLOCK_BYTES;
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Call, Effect};
use mayfly_storage::metadata::{Op, Record, Table};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::history::History;
use super::inode::{Inode, Loss};
use super::source::Stub;

/// What a node has written since its last commit. It keeps this record until the owner has it.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub struct Commit {
    pub ino: u64,
    pub truncate_seq: u32,
    /// The lowest offset written.
    pub start: Option<u64>,
    /// When a program on that node last opened the file for writing.
    pub opened: Stamp,
    /// The file has at least this size.
    pub end: u64,
    /// See [`Inode::high_water`].
    pub high_water: u64,
    /// An upper bound on the growth of the allocated bytes.
    pub allocated: i64,
    pub written_ns: i64,
    pub failed: Option<Loss>,
}

impl Record for Commit {
    const TABLE: Table = Table::Uncommitted;
}

impl Call for Commit {
    type Reply = Committed;
    const EFFECT: Effect = Effect::Changes;
}

impl Commit {
    /// Adds a write to the sum. One with no data is a hole, or only extends the file.
    pub fn add(&mut self, range: std::ops::Range<u64>, has_data: bool) {
        self.start = Some(self.start.map_or(range.start, |start| start.min(range.start)));
        self.end = self.end.max(range.end);
        if has_data {
            self.high_water = self.high_water.max(range.end);
            self.allocated += (range.end.next_multiple_of(BLOCK_BYTES)
                - range.start / BLOCK_BYTES * BLOCK_BYTES) as i64;
        }
    }

    /// Shows these writes in `attr`.
    pub fn show(&self, attr: &mut Attr) {
        attr.size = attr.size.max(self.end);
        attr.allocated = attr
            .allocated
            .saturating_add_signed(self.allocated)
            .min(attr.size.next_multiple_of(BLOCK_BYTES));
        attr.mtime_ns = self.written_ns;
        attr.ctime_ns = attr.ctime_ns.max(self.written_ns);
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub struct Committed {
    pub inode: Inode,
    /// The nodes that the caller has to refresh.
    pub exposed: Vec<Rank>,
}

/// Writes bytes at the end of a file and commits them. The owner puts appends in order.
#[derive(Archive, Serialize, Deserialize)]
pub struct Append {
    pub op: Op,
    pub ino: Ino,
    pub digest: u64,
    #[rkyv(with = Skip)]
    pub bytes: Bulk,
}

impl Call for Append {
    /// The end of the bytes; `None` if the file has a mapper, which must append them.
    type Reply = (Committed, Option<u64>);
    const EFFECT: Effect = Effect::Changes;

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.bytes)
    }
}

/// Places more of a file's chunks, as far as its layout still allows. The reply is that layout.
#[derive(Archive, Serialize, Deserialize)]
pub struct PlaceChunks {
    pub ino: Ino,
    pub placing: Placing,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub enum Placing {
    /// The caller keeps the chunks before this one.
    Here { until: u64 },
    /// The rest is hashed, because the caller holds this many chunks more than other nodes.
    Full { lead: u64 },
    /// The rest is hashed, because several nodes write the file.
    Shared,
}

impl Call for PlaceChunks {
    type Reply = Layout;
    const EFFECT: Effect = Effect::Changes;
}

/// Makes the caller the file's mapper, or ends that. A reply names another node that is.
#[derive(Archive, Serialize, Deserialize)]
pub struct SetMapper {
    pub ino: Ino,
    pub mapped: bool,
}

impl Call for SetMapper {
    type Reply = Option<Rank>;
    const EFFECT: Effect = Effect::Changes;
}

/// Applies a change whose permissions the caller has checked.
#[derive(Archive, Serialize, Deserialize)]
pub struct SetAttr {
    pub op: Op,
    pub ino: Ino,
    pub change: AttrChange,
}

impl Call for SetAttr {
    type Reply = Committed;
    const EFFECT: Effect = Effect::Changes;
}

/// Asks for one attribute's value, or with no name for all names, each followed by a zero.
#[derive(Archive, Serialize, Deserialize)]
pub struct GetXattrs {
    pub ino: Ino,
    pub name: Option<Vec<u8>>,
}

impl Call for GetXattrs {
    type Reply = Vec<u8>;
    const EFFECT: Effect = Effect::Reads;
}

/// As `setxattr`, or with no value as `removexattr`.
#[derive(Archive, Serialize, Deserialize)]
pub struct SetXattr {
    pub op: Op,
    pub ino: Ino,
    pub name: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub flags: i32,
}

impl Call for SetXattr {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// A writer that was at work at `at` has been killed with the file open.
#[derive(Archive, Serialize, Deserialize)]
pub struct Abandon {
    pub ino: Ino,
    pub at: Stamp,
}

impl Call for Abandon {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// A file has stayed open for writing on the caller's node, or with no `run` is closed again.
#[derive(Archive, Serialize, Deserialize)]
pub struct AnnounceWriter {
    pub ino: Ino,
    pub at: Stamp,
    pub run: Option<u32>,
}

impl Call for AnnounceWriter {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// What write-back needs of an inode.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Facts {
    pub attr: Attr,
    pub history: History,
    pub layout: Layout,
    /// Why a write that had returned was lost.
    pub failed: Option<Errno>,
    pub stub: Option<Box<Stub>>,
    /// It takes space in the pool.
    pub has_bytes: bool,
}

impl Facts {
    /// For a file of a dataset.
    pub fn unwritten(attr: Attr) -> Facts {
        let (history, layout) = (History::default(), Layout::Hashed);
        Facts { attr, history, layout, failed: None, stub: None, has_bytes: false }
    }

    pub(crate) fn of(inode: Inode) -> Facts {
        let Inode { attr, history, layout, failed, stub, high_water, .. } = inode;
        let failed = failed.map(|loss| loss.errno);
        Facts { attr, history, layout, failed, stub, has_bytes: high_water > 0 }
    }

    /// Differs whenever a copy of the file would.
    pub fn version(&self) -> u64 {
        let Attr { ino, size, mtime_ns, mode, .. } = self.attr;
        let History { began, rewrites, .. } = self.history;
        let numbers = [ino.0, size, mtime_ns as u64, mode.into(), began, rewrites.into()];
        xxhash_rust::xxh3::xxh3_64(numbers.map(u64::to_le_bytes).as_flattened())
    }
}

/// Asks for the facts of inodes of one partition; `None` for one that is gone.
#[derive(Archive, Serialize, Deserialize)]
pub struct GetFacts(pub Vec<Ino>);

impl Call for GetFacts {
    type Reply = Vec<Option<Facts>>;
    const EFFECT: Effect = Effect::Reads;
}
