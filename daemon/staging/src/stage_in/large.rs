//! The stage-in of a large file: each chunk is read by the daemon that will own it.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_base::{Error, Result};
use mayfly_cluster::ChunkMap;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::Call;
use rkyv::{Archive, Deserialize, Serialize};

use crate::external::{Dir, Stat, failure, locate};
use crate::job::{Job, JobSpec};
use crate::mount::Mount;

const FILL_CHUNKS: usize = 32;
const FILLS_PER_NODE: usize = 2;
/// Chunks that are read ahead in one call. More would only push each other out of the CPU's cache.
const FILL_READS: usize = 8;

type Fill<'a> = futures::future::LocalBoxFuture<'a, Result<()>>;

/// Copies chunks of a large file. The reply's inner error is the file's, not this daemon's.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct FillChunks {
    pub(crate) spec: JobSpec,
    pub(crate) dir: Vec<u8>,
    pub(crate) name: Vec<u8>,
    pub(crate) origin: Option<Vec<u8>>,
    pub(crate) stat: Stat,
    pub(crate) ino: Ino,
    pub(crate) chunks: Vec<u64>,
}

impl Call for FillChunks {
    type Reply = Result<()>;
}

impl FillChunks {
    /// Sends this call to the owners of the chunks with data. `source` is the file's directory.
    pub(crate) async fn distribute(&self, job: &Job, source: &Dir, owners: ChunkMap) -> Result<()> {
        let mut fills = FuturesUnordered::new();
        let sent = self.send(job, source, owners, &mut fills).await;
        // Nothing may still be writing when the file is given up.
        let filled: Result<()> = fills.collect::<Vec<_>>().await.into_iter().collect();
        sent.and(filled)
    }

    async fn send<'a>(
        &self,
        job: &'a Job,
        source: &Dir,
        owners: ChunkMap,
        fills: &mut FuturesUnordered<Fill<'a>>,
    ) -> Result<()> {
        let (stat, origin) = (&self.stat, self.origin.as_deref());
        let (source, source_name) = locate(source, &self.name, origin).await.map_err(failure)?;
        let fills_max = FILLS_PER_NODE * usize::from(job.rpc.map().nodes());
        let mut send = async |rank: Rank, chunks: Vec<u64>| {
            if fills.len() >= fills_max {
                fills.next().await.transpose()?;
            }
            let call = FillChunks { chunks, ..self.clone() };
            fills.push(Box::pin(async move { job.delegate(rank, call).await? }));
            Ok::<_, Error>(())
        };
        let mut gathered: BTreeMap<Rank, Vec<u64>> = BTreeMap::new();
        let (mut next_chunk, mut data_chunks) = (0, 0);
        while let Some(data) =
            source.next_data(source_name, stat, next_chunk * CHUNK_BYTES).await.map_err(failure)?
        {
            next_chunk = data.end.div_ceil(CHUNK_BYTES);
            for chunk in data.start / CHUNK_BYTES..next_chunk {
                let rank = job.rpc.map().primary(owners.owner(chunk));
                let chunks = gathered.entry(rank).or_default();
                chunks.push(chunk);
                data_chunks += 1;
                if chunks.len() == FILL_CHUNKS {
                    send(rank, std::mem::take(chunks)).await?;
                }
            }
        }
        for (rank, chunks) in gathered.into_iter().filter(|(_, chunks)| !chunks.is_empty()) {
            send(rank, chunks).await?;
        }
        job.count(|counts| {
            counts.done.bytes += stat.size.saturating_sub(data_chunks * CHUNK_BYTES)
        });
        Ok(())
    }

    pub(crate) async fn run(&self, mount: &Mount, job: &Job) -> Result<Result<()>> {
        let dir = job.top().await?.descend(&self.dir).await.map_err(failure)?;
        let (dir, name) =
            locate(&dir, &self.name, self.origin.as_deref()).await.map_err(failure)?;
        let fill = async |chunks: &[u64]| {
            for chunk in chunks {
                let range: Range<u64> =
                    chunk * CHUNK_BYTES..self.stat.size.min((chunk + 1) * CHUNK_BYTES);
                let _permit = job.io.reserve(CHUNK_BYTES).await;
                job.check()?;
                let extents = dir.read(name, &self.stat, range.clone()).await.map_err(failure)?;
                mount.queue(self.ino, extents).await?;
                mount.vfs.writer.flush(self.ino).await?;
                mount.vfs.writer.check(self.ino)?;
                job.count(|counts| counts.done.bytes += range.end - range.start);
            }
            Ok(())
        };
        // Each request to S3 waits far longer than it works.
        let reads = if matches!(dir, Dir::S3(..)) { FILL_CHUNKS } else { FILL_READS };
        let shares = self.chunks.chunks(self.chunks.len().div_ceil(reads).max(1));
        let filled = try_join_all(shares.map(fill)).await;
        // Only once: a commit goes to the file's owner, which recalls every daemon that fills it.
        Ok(filled.and(mount.vfs.writer.commit(self.ino).await))
    }
}
