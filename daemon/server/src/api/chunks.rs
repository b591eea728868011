//! To a chunk's owner.

use bytes::Bytes;
use mayfly_base::ThreadPool;
use mayfly_cluster::Layout;
use mayfly_protocol::{Ino, Partition, Space};
use mayfly_rpc::{Bulk, Call, Effect, Expiry};
use mayfly_storage::chunks::{BlockRange, Checksummed};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::files::{Commit, Committed};
use super::write_batch::WriteBatch;

/// [`Checksummed`] blocks as they travel.
#[derive(Archive, Serialize, Deserialize, Clone, Default)]
pub struct Blocks {
    sums: Vec<u32>,
    #[rkyv(with = Skip)]
    pub bytes: Bulk,
}

impl From<Checksummed> for Blocks {
    fn from(Checksummed { sums, bytes }: Checksummed) -> Blocks {
        Blocks { sums, bytes: Bulk::of(bytes) }
    }
}

impl Blocks {
    pub fn unverified(mut self) -> Checksummed {
        Checksummed { bytes: self.bytes.take_all().unwrap_or_default(), sums: self.sums }
    }

    /// The bytes, if they match their checksums.
    pub async fn verify(self, workers: &ThreadPool) -> Option<Bytes> {
        self.unverified().verify(workers).await
    }
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Fetch(pub BlockRange);

impl Call for Fetch {
    type Reply = Blocks;
    const EFFECT: Effect = Effect::Reads;

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
}

/// As [`Fetch`], from a reader that can ask a relay.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FetchOrRefer(pub(crate) BlockRange);

impl Call for FetchOrRefer {
    type Reply = Offer;
    const EFFECT: Effect = Effect::Reads;

    fn reply_bulk(reply: &mut Offer) -> Option<&mut Bulk> {
        reply.bulk()
    }
}

/// An owner's answer to a reader.
#[derive(Archive, Serialize, Deserialize)]
pub enum Offer {
    Blocks(Blocks),
    Referral { generation: u64 },
}

impl Offer {
    pub fn bulk(&mut self) -> Option<&mut Bulk> {
        match self {
            Offer::Blocks(blocks) => Some(&mut blocks.bytes),
            Offer::Referral { .. } => None,
        }
    }
}

/// To a relay: the range, as it was in this generation or later.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FetchFromRelay {
    pub(crate) owner: Partition,
    pub(crate) range: BlockRange,
    pub(crate) generation: u64,
}

impl Call for FetchFromRelay {
    type Reply = Blocks;

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
}

/// A small file's bytes and its commit go to its inode's owner in one message.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct WriteExtents {
    pub(crate) ino: Ino,
    pub(crate) truncate_seq: u32,
    pub(crate) batch: WriteBatch,
    pub(crate) commit: Option<Commit>,
    #[rkyv(with = Skip)]
    pub(crate) expiry: Expiry,
}

#[derive(Archive, Serialize, Deserialize, Default)]
pub struct Stored {
    pub freed_bytes: u64,
    pub committed: Option<Committed>,
    /// A patch has changed a byte that another writer had changed too.
    pub collided: bool,
}

impl Call for WriteExtents {
    type Reply = Stored;
    const EFFECT: Effect = Effect::Changes;

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.batch.bytes)
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// Nothing of the file lies past `size` any more.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Truncate {
    pub(crate) ino: Ino,
    pub(crate) size: u64,
    pub(crate) truncate_seq: u32,
}

impl Call for Truncate {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// As [`Truncate`], to a holder that owns none of those chunks, and so can do without its replica.
/// An error would cost it its lease.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct TruncateCached(pub(crate) Truncate, #[rkyv(with = Skip)] pub(crate) Expiry);

impl Call for TruncateCached {
    type Reply = ();

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.1)
    }
}

/// The file is gone.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Discard {
    pub ino: Ino,
}

impl Call for Discard {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;
}

/// From a chunk's owner to the inodes': these files have a block at these offsets. The reply names
/// those that are gone.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct NoteBlocks(pub(crate) Vec<(Ino, u64)>);

impl Call for NoteBlocks {
    type Reply = Vec<Ino>;
    const EFFECT: Effect = Effect::Changes;
}

/// Asks for the first hole, or the first data, among the owner's chunks in `offset..end`.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct FindBlock {
    pub ino: Ino,
    pub layout: Layout,
    pub offset: u64,
    pub end: u64,
    pub hole: bool,
}

impl Call for FindBlock {
    type Reply = Option<u64>;
    const EFFECT: Effect = Effect::Reads;
}

/// Has the corrupt blocks of a range mended from the second copy.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Repair(pub(crate) BlockRange);

impl Call for Repair {
    type Reply = ();
}

/// From a mapper on the owner's node, which could not commit what had been stored to this chunk.
#[derive(Archive, Serialize, Deserialize)]
pub struct Reconcile {
    pub ino: Ino,
    pub chunk: u64,
}

impl Call for Reconcile {
    type Reply = ();
}

/// Asks a node for its part of the pool.
#[derive(Archive, Serialize, Deserialize)]
pub struct GetSpace;

impl Call for GetSpace {
    type Reply = Space;
}
