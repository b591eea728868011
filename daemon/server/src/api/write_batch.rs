//! Extents as they travel.

use mayfly_base::{Error, Result, ThreadPool, ensure};
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_rpc::Bulk;
use mayfly_storage::blocks;
use mayfly_storage::chunks::{Content, Extent, Patch};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

/// Each of its extents lies within one chunk.
#[derive(Archive, Serialize, Deserialize, Default)]
pub struct WriteBatch {
    headers: Vec<Header>,
    #[rkyv(with = Skip)]
    pub bytes: Bulk,
}

#[derive(Archive, Serialize, Deserialize)]
struct Header {
    offset: u64,
    length: u32,
    form: Form,
}

#[derive(Archive, Serialize, Deserialize)]
enum Form {
    Sent {
        digest: u64,
    },
    Local,
    LocalSummed {
        fragment_sums: Vec<u32>,
    },
    LocalMapped,
    /// The new bytes, and then the old ones.
    Patch {
        digests: [u64; 2],
    },
    Zeros,
}

/// Guards an extent on the wire, at no second pass over the bytes for its owner.
fn digest(fragment_sums: &[u32]) -> u64 {
    fragment_sums.iter().fold(0, |digest, sum| {
        (digest ^ u64::from(*sum)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
    })
}

fn patch_digests(patch: &Patch) -> [u64; 2] {
    [&patch.new, &patch.old].map(|bytes| xxhash_rust::xxh3::xxh3_64(bytes))
}

impl WriteBatch {
    /// A batch for another node, of extents of any length.
    pub async fn remote(workers: &ThreadPool, extents: &[Extent]) -> WriteBatch {
        let parts = extents.iter().flat_map(|extent| extent.split(CHUNK_BYTES));
        WriteBatch::pack(workers, parts.collect(), true).await
    }

    pub(crate) async fn pack(workers: &ThreadPool, parts: Vec<Extent>, remote: bool) -> WriteBatch {
        let bytes = if remote { parts.iter().map(Extent::unsummed_bytes).sum() } else { 0 };
        let pack = move || {
            let mut batch = WriteBatch::default();
            parts.into_iter().for_each(|part| batch.add(part, remote));
            batch
        };
        workers.run_on(bytes, pack).await
    }

    fn add(&mut self, extent: Extent, remote: bool) {
        let form = match extent.content {
            Content::Zeros(_) => Form::Zeros,
            Content::Patch(ref patch) => Form::Patch { digests: patch_digests(patch) },
            _ if remote => Form::Sent { digest: digest(&extent.fragment_sums()) },
            Content::Data(_) => Form::Local,
            Content::Summed(_) => Form::LocalSummed { fragment_sums: extent.fragment_sums() },
            Content::Mapped(_) => Form::LocalMapped,
        };
        let length = (extent.range().end - extent.offset) as u32;
        self.headers.push(Header { offset: extent.offset, length, form });
        if let Some(bytes) = extent.bytes() {
            self.bytes.push(bytes.clone());
        }
        if let Content::Patch(patch) = extent.content {
            self.bytes.push(patch.old);
        }
    }

    /// The extents, each with its fragments' checksums.
    pub async fn unpack(self, workers: &ThreadPool) -> Result<Vec<(Extent, Vec<u32>)>> {
        let unsummed = |header: &Header| match header.form {
            Form::LocalSummed { .. } | Form::Zeros => 0,
            _ => header.length as usize,
        };
        workers.run_on(self.headers.iter().map(unsummed).sum(), || self.unpack_now()).await
    }

    fn unpack_now(mut self) -> Result<Vec<(Extent, Vec<u32>)>> {
        let unpack = |Header { offset, length, form }| {
            let fits =
                offset < FILE_BYTES_MAX && offset % CHUNK_BYTES + u64::from(length) <= CHUNK_BYTES;
            ensure(fits && length > 0, Errno::EINVAL)?;
            let mut take = || self.bytes.take(length as usize);
            let content = match form {
                Form::Zeros => Content::Zeros(length.into()),
                Form::LocalMapped => Content::Mapped(take()?),
                Form::Patch { digests } => {
                    let patch = Patch { new: take()?, old: take()?, is_applied_here: false };
                    if patch_digests(&patch) != digests {
                        return Err(Error::garbled("written bytes"));
                    }
                    Content::Patch(patch)
                }
                _ => Content::Data(take()?),
            };
            let extent = Extent { offset, content };
            let sums = match form {
                Form::Sent { digest: sent } => Some(extent.fragment_sums())
                    .filter(|sums| digest(sums) == sent)
                    .ok_or_else(|| Error::garbled("written bytes"))?,
                Form::LocalSummed { fragment_sums } => fragment_sums,
                _ => extent.fragment_sums(),
            };
            ensure(sums.len() == blocks::locate(&extent.range()).1.len(), Errno::EINVAL)?;
            Ok((extent, sums))
        };
        self.headers.into_iter().map(unpack).collect()
    }
}
