//! The replica's side: stores what the primary sends.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures::future::{OptionFuture, join_all, join3};
use mayfly_base::{Error, KeyedLock, Result, ensure};
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Router, Rpc};
use mayfly_storage::blocks::{self, BLOCK};
use mayfly_storage::chunks::{BlockRange, Checksummed, ChunkStore};
use mayfly_storage::metadata::{Batch, MetadataStore, Side};

use super::message::{Replicate, digest};

pub(crate) struct Replica {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) store: Rc<ChunkStore>,
    /// Held by a message with records.
    pub(crate) recording: KeyedLock<()>,
}

impl Replica {
    pub(crate) fn serve(self, router: &Router) {
        router.add(&Rc::new(self), async |this, call, from| this.receive(call, from).await);
    }

    async fn receive(&self, message: Replicate, from: Rank) -> Result<Option<Vec<(Ino, Errno)>>> {
        let map = self.rpc.map();
        ensure(
            map.replicated_on(self.rpc.rank()).is_some_and(|it| map.primary(it) == from),
            Errno::EINVAL,
        )?;
        let Replicate { ranges, records, digest, bytes } = message;
        let files = BTreeSet::from_iter(ranges.iter().map(|(range, _)| range.ino));
        // It joins all its queues at once. So one that its sender has given up on is never overtaken.
        let (locks, _recording, contents) = join3(
            join_all(files.into_iter().map(|ino| self.store.files.lock(Side::Replica, ino))),
            OptionFuture::from((!records.is_empty()).then(|| self.recording.lock(()))),
            self.rpc.workers().run_on(bytes.len(), move || verify(ranges, digest, bytes)),
        )
        .await;
        let Some(contents) = contents? else { return Ok(None) };
        let mut failed = Vec::new();
        for lock in locks {
            for (range, content) in contents.iter().filter(|(range, _)| range.ino == lock.key().1) {
                let written = self.store.stored.write_replica(&lock, range, content).await;
                failed.extend(written.err().map(|error| (range.ino, error.errno)));
            }
        }
        let records = records.into_iter().map(|(key, value)| (key.on(Side::Replica), value));
        self.metadata.commit(Batch::of(records.collect())).map(|()| Some(failed))
    }
}

/// `None` if a block does not match its checksum, and no digest vouches for it.
fn verify(
    ranges: Vec<(BlockRange, Vec<u32>)>,
    sent_digest: Option<u64>,
    mut bulk: Bulk,
) -> Result<Option<Vec<(BlockRange, Checksummed)>>> {
    if sent_digest.is_some_and(|sent| digest(&bulk) != sent) {
        return Err(Error::garbled("bytes for the second copy"));
    }
    let mut contents = Vec::new();
    for (range, sums) in ranges {
        let bytes = bulk.take(sums.len() * BLOCK)?;
        if sent_digest.is_none() && !blocks::all_match(&bytes, &sums) {
            return Ok(None);
        }
        contents.push((range, Checksummed { sums, bytes }));
    }
    Ok(Some(contents))
}
