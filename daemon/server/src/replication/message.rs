//! What a primary sends to its followers.

use mayfly_cluster::CopyId;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::{Bulk, Call, Effect};
use mayfly_storage::chunks::BlockRange;
use mayfly_storage::metadata::Change;
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

/// The reply names the files whose blocks the replica could not store, or is `None` if it has
/// refused the message.
#[derive(Archive, Serialize, Deserialize, Clone, Default)]
pub(super) struct Replicate {
    /// A late message must not reach a later copy on the same node.
    pub(super) copy: Option<CopyId>,
    pub(super) ranges: Vec<(BlockRange, Vec<u32>)>,
    pub(super) records: Vec<Change>,
    /// Without it, the replica refuses blocks that do not match their checksums. With it, it takes
    /// those that were corrupt at the primary already.
    pub(super) digest: Option<u64>,
    #[rkyv(with = Skip)]
    pub(super) bytes: Bulk,
}

impl Call for Replicate {
    type Reply = Option<Vec<(Ino, Errno)>>;
    const EFFECT: Effect = Effect::Urgent;

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.bytes)
    }
}

pub(super) fn digest(bytes: &Bulk) -> u64 {
    let mut hasher = Xxh3::new();
    bytes.parts().iter().for_each(|part| hasher.update(part));
    hasher.digest()
}
