//! A follower's side: stores what the primary sends.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures::future::{OptionFuture, join_all, join3};
use mayfly_base::{Error, KeyedLock, Result};
use mayfly_cluster::PartitionCopy;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Router, Rpc};
use mayfly_storage::blocks::{self, BLOCK};
use mayfly_storage::chunks::{BlockRange, Checksummed, StoredChunks};
use mayfly_storage::metadata::Batch;

use super::message::{Replicate, digest};
use super::room::Room;

pub(crate) struct Follower {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) copy: PartitionCopy,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) room: Rc<Room>,
    /// Held by a message with records.
    pub(crate) recording: KeyedLock<()>,
}

impl Follower {
    pub(crate) fn serve(self, router: &Router) {
        router.add(&Rc::new(self), async |this, call, from| this.receive(call, from).await);
    }

    async fn receive(&self, message: Replicate, from: Rank) -> Result<Option<Vec<(Ino, Errno)>>> {
        let Replicate { copy, ranges, records, digest, bytes } = message;
        let (files, length) =
            (BTreeSet::from_iter(ranges.iter().map(|(range, _)| range.ino)), bytes.len());
        // It joins all its queues at once. So one that its sender has given up on is never overtaken.
        let (locks, recording, contents) = join3(
            join_all(files.into_iter().map(|ino| self.stored.lock(ino))),
            OptionFuture::from((!records.is_empty()).then(|| self.recording.lock(()))),
            self.rpc.workers().run_on(length, move || verify(ranges, digest, bytes)),
        )
        .await;
        let Some(contents) = contents? else { return Ok(None) };
        self.room.make(length as u64).await;
        if (copy, from) != (Some(self.copy.id), self.rpc.map().primary(self.rpc.partition())) {
            return Err(Error::moved());
        }
        // First, so that no file loses its bytes while it has a name.
        self.stored.metadata.commit(Batch::of(records))?;
        drop(recording);
        let mut failed = Vec::new();
        for lock in locks {
            for (range, content) in contents.iter().filter(|(range, _)| range.ino == lock.key().1) {
                let written = self.stored.write_replica(&lock, range, content).await;
                failed.extend(written.err().map(|error| (range.ino, error.errno)));
            }
        }
        self.stored.metadata.journal().catch_up().await.map(|()| Some(failed))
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
