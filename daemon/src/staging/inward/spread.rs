//! The stage-in of a large file: each chunk is read by the daemon that will hold it.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::{Arrival, Incoming, locate, stamp};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;
use crate::staging::inside::{self, caller};
use crate::staging::job::{Job, Plan};
use crate::staging::outside::{Folder, Stat, failure};

const FILL_CHUNKS: usize = 32;
const FILLS_PER_NODE: usize = 2;
/// Chunks that are read ahead in one call. More would only push each other out of the CPU's cache.
const FILL_READS: usize = 8;

type Fill<'a> = futures::future::LocalBoxFuture<'a, Result<()>>;

impl Incoming<'_> {
    pub(super) async fn spread(&self) -> Result<Arrival> {
        let node = &self.job.node;
        if self.is_present().await? {
            return Ok(Arrival::Unchanged);
        }
        let file = node.create_unnamed(&caller(node), self.branch.ino, 0o600).await?;
        let ino = file.attr.ino;
        let size = AttrChange {
            size: Some(self.stat.size),
            through_descriptor: true,
            ..AttrChange::default()
        };
        node.set_attr(&caller(node), ino, size).await?;
        let mut fills = FuturesUnordered::new();
        let sent = self.send_fills(ino, &mut fills).await;
        // Nothing may still be writing when the file is given up.
        let filled: Result<()> = fills.collect::<Vec<_>>().await.into_iter().collect();
        sent.and(filled)?;
        stamp(node, ino, self.stat).await?;
        self.link(ino).await?;
        Ok(Arrival::Spread)
    }

    async fn send_fills<'a>(
        &'a self,
        ino: Ino,
        fills: &mut FuturesUnordered<Fill<'a>>,
    ) -> Result<()> {
        let Incoming { job, stat, .. } = self;
        let name = job.plan.outside_name(self.name);
        let (source, source_name) = locate(self.folder, name, self.origin).await?;
        let fills_max = FILLS_PER_NODE * usize::from(job.node.settings.nodes);
        let mut send = async |rank: Rank, chunks: Vec<u64>| {
            if fills.len() >= fills_max {
                fills.next().await.transpose()?;
            }
            let (folder, name) = (self.branch.path.clone(), name.to_vec());
            let call = FillChunks {
                plan: job.plan.clone(),
                folder,
                name,
                origin: self.origin.map(<[u8]>::to_vec),
                stat: (*stat).clone(),
                ino,
                chunks,
            };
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
                let rank = job.node.placement.chunk(ino, chunk);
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
        job.count(|tally| tally.done.bytes += stat.size.saturating_sub(data_chunks * CHUNK_BYTES));
        Ok(())
    }
}

/// Copies chunks of a large file. The inner error is the file's, not this daemon's.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct FillChunks {
    plan: Plan,
    folder: Vec<u8>,
    name: Vec<u8>,
    origin: Option<Vec<u8>>,
    stat: Stat,
    ino: Ino,
    chunks: Vec<u64>,
}

impl Call for FillChunks {
    type Reply = Result<()>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Result<()>> {
        let job = Job::join(node, self.plan.clone());
        let folder = job.top().await?.descend(&self.folder).await.map_err(failure)?;
        let (folder, name) = locate(&folder, &self.name, self.origin.as_deref()).await?;
        let fill = async |chunks: &[u64]| {
            for chunk in chunks {
                let range: Range<u64> =
                    chunk * CHUNK_BYTES..self.stat.size.min((chunk + 1) * CHUNK_BYTES);
                let _lane = node.staging.lanes.take(CHUNK_BYTES).await;
                job.check()?;
                let extents =
                    folder.read(name, &self.stat, range.clone()).await.map_err(failure)?;
                inside::queue(node, self.ino, extents).await?;
                node.ship(self.ino).await?;
                node.check_writes(self.ino)?;
                job.count(|tally| tally.done.bytes += range.end - range.start);
            }
            Ok(())
        };
        // Each request to S3 waits far longer than it works.
        let reads = if matches!(folder, Folder::S3(..)) { FILL_CHUNKS } else { FILL_READS };
        let shares = self.chunks.chunks(self.chunks.len().div_ceil(reads).max(1));
        let filled = try_join_all(shares.map(fill)).await;
        // Only once: a commit goes to the file's home, which recalls every daemon that fills it.
        Ok(filled.and(node.commit(self.ino).await))
    }
}
