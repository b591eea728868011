//! Reading and writing chunks at their owners.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use mayfly_base::{Error, Result, task};
use mayfly_cluster::Layout;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Partition};
use mayfly_rpc::{Expiry, Rpc, Target};
use mayfly_storage::chunks::{BlockRange, Extent};

use super::paths::{display_path, fetch_inode};
use super::relays::accept_offer;
use crate::api::{
    Commit, Fetch, FetchFromRelay, FetchOrRefer, ReadStub, Repair, Stored, Stub, WriteBatch,
    WriteExtents,
};

/// A range's bytes, verified, without the holes at their end.
pub async fn fetch(rpc: &Rc<Rpc>, owner: Partition, range: &BlockRange) -> Result<Bytes> {
    let first = async {
        let offer = rpc.call(owner, FetchOrRefer(range.clone())).await?;
        let to_relay = |generation| FetchFromRelay { owner, range: range.clone(), generation };
        match accept_offer(rpc, owner, offer, to_relay).await {
            Some(blocks) => Ok(blocks.verify(rpc.workers()).await),
            None => Ok(None),
        }
    };
    match first.await {
        Ok(Some(bytes)) => Ok(bytes),
        failed => Box::pin(fetch_again(rpc, owner, range, failed.err())).await,
    }
}

/// After bytes that did not match their checksums, or a `failure` such as that of the owner's disk.
async fn fetch_again(
    rpc: &Rc<Rpc>,
    owner: Partition,
    range: &BlockRange,
    failure: Option<Error>,
) -> Result<Bytes> {
    let fetch_from = async |target: Target| {
        let blocks = rpc.call(target, Fetch(range.clone())).await?;
        Ok::<_, Error>(blocks.verify(rpc.workers()).await)
    };
    // Damage on the wire does not strike twice.
    for _ in (0..2).filter(|_| failure.is_none()) {
        if let Some(bytes) = fetch_from(owner.into()).await? {
            return Ok(bytes);
        }
    }
    if rpc.map().replica(owner).is_some()
        && rpc.check(owner).is_ok()
        && let Some(bytes) = fetch_from(Target::Replica(owner)).await?
    {
        let (rpc, range) = (rpc.clone(), range.clone());
        task::start(async move { _ = rpc.call(owner, Repair(range)).await });
        return Ok(bytes);
    }
    match failure {
        Some(error) => Err(error),
        None => Err(report_corruption(rpc, owner, range).await),
    }
}

/// As [`fetch`], for a file that was last known as this stub.
pub async fn fetch_stub(rpc: &Rc<Rpc>, mut stub: Stub, range: &BlockRange) -> Result<Bytes> {
    loop {
        let call = ReadStub { stub: stub.clone(), range: range.clone() };
        let error = match rpc.call(rpc.rank(), call).await {
            Err(error) if error.errno == Errno::ESTALE => error,
            read => return Ok(read?.unverified().bytes),
        };
        // Write-back may have moved the bytes, or had them loaded to make way.
        let Some(inode) = fetch_inode(rpc, range.ino).await? else { return Err(error) };
        match inode.stub {
            None => {
                return fetch(rpc, inode.chunks(rpc.placement()).owner(range.chunk), range).await;
            }
            Some(now) if *now == stub => return Err(error),
            Some(now) => stub = *now,
        }
    }
}

/// Makes a range of this node's own sound, from the second copy if need be.
pub async fn repair(rpc: &Rpc, range: &BlockRange) -> Result<()> {
    let here = rpc.placement().for_file(range.ino, rpc.rank());
    for has_repaired in [false, true] {
        if rpc.call(here, Fetch(range.clone())).await?.verify(rpc.workers()).await.is_some() {
            return Ok(());
        } else if !has_repaired {
            rpc.call(here, Repair(range.clone())).await?;
        }
    }
    Err(report_corruption(rpc, here, range).await)
}

/// Logs that a range is corrupt beyond repair, and returns the error for the program.
pub(crate) async fn report_corruption(rpc: &Rpc, owner: Partition, range: &BlockRange) -> Error {
    let path = Box::pin(display_path(rpc, range.ino)).await;
    let (Range { start, end }, node) = (range.bytes(), rpc.map().primary(owner));
    let error = Error::io(format!(
        "{path:?}: bytes {start}..{end} on node {node} do not match their checksums"
    ));
    tracing::error!("{error}");
    error
}

/// Sends extents to their owners, in order for each. `commit` rides along if all go to the inode's.
pub async fn write_extents(
    rpc: &Rpc,
    (ino, layout): (Ino, Layout),
    truncate_seq: u32,
    extents: &[Extent],
    commit: Option<Commit>,
) -> Result<Stored> {
    let (chunks, mut batches) =
        (rpc.placement().chunks(ino, layout), BTreeMap::<Partition, Vec<Extent>>::new());
    for part in extents.iter().flat_map(|extent| extent.split(CHUNK_BYTES)) {
        let owner = chunks.owner(part.offset / CHUNK_BYTES);
        batches.entry(owner).or_default().push(part);
    }
    let commit = commit.filter(|_| batches.keys().all(|owner| *owner == ino.partition()));
    let calls = batches.into_iter().map(|(owner, parts)| async move {
        let target = if rpc.is_native(owner) { Target::Native(owner) } else { owner.into() };
        let batch = WriteBatch::pack(rpc.workers(), parts, target != Target::Native(owner)).await;
        rpc.call(
            target,
            WriteExtents { ino, truncate_seq, batch, commit, expiry: Expiry::default() },
        )
        .await
    });
    let mut all = Stored::default();
    for stored in join_all(calls).await {
        let Stored { freed_bytes, committed, collided } = stored?;
        all = Stored {
            freed_bytes: all.freed_bytes + freed_bytes,
            committed,
            collided: all.collided || collided,
        };
    }
    Ok(all)
}
