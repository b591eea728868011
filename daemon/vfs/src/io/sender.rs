//! How one batch of writes reaches its owners, and how what has been flushed is committed.
//!
//! What is flushed but not committed is journalled, so a kill loses neither. A write that cannot be
//! flushed is dropped with all that follow it: the size stays short of the gap, and the error sticks.

use std::rc::Rc;

use mayfly_base::clock::now_ns;
use mayfly_base::{Error, Result};
use mayfly_cluster::Layout;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank};
use mayfly_rpc::{Bulk, Call, Rpc, expelled};
use mayfly_server::api::{Commit, Committed, Discard, Loss, Stored, WriteBatch};
use mayfly_server::client::write_extents;
use mayfly_storage::chunks::{Content, Extent};
use mayfly_storage::metadata::{Batch, MetadataStore, Op};
use rkyv::{Archive, Deserialize, Serialize};

use super::placer::Placer;
use crate::buffers::Buffers;
use crate::cache::{ANYWHERE, BlockCache, Cache, CachedInode, Holds, State};

/// Has a file's mapper write for another node.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct WriteMapped {
    pub(super) ino: Ino,
    pub(super) batch: WriteBatch,
    pub(super) end: u64,
    /// Not for the patches of a scan, which ends with a commit for all of them.
    pub(super) commit: bool,
    /// The offsets count from the end of the file.
    pub(super) append: Option<Op>,
}

impl Call for WriteMapped {
    /// The end of the bytes, and the nodes that the caller has to refresh: one of them may have a
    /// page locked for a read that waits for this call.
    type Reply = (u64, Vec<Rank>);

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.batch.bytes)
    }
}

/// The nodes that a commit leaves to be refreshed, if there was a commit.
pub(super) type Exposed = Option<Vec<Rank>>;

pub(crate) struct Sender {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) blocks: Rc<BlockCache>,
    pub(crate) placer: Rc<Placer>,
    pub(crate) buffers: Rc<Buffers>,
}

impl Sender {
    /// Sends writes by whichever way the file allows now. Their commit may ride along.
    pub(super) async fn send(
        &self,
        file: &CachedInode,
        extents: &[Extent],
        commit: bool,
    ) -> Result<Exposed> {
        let mapped = &self.cache.chunks.mapped;
        let sent = match mapped.begin_writes(file.ino, extents).await {
            Ok(collided) => {
                file.state_mut().writes.collided |= collided;
                self.send_until_admitted(file, extents, commit).await
            }
            Err(error) => Err(error),
        };
        if self.cache.chunks.files.twin(file.ino).is_some() {
            file.state_mut().blocks.invalidations += 1;
            // The twin of a chunk that is stored here has got the writes as their owner.
            mapped
                .end_writes(file.ino, extents, |chunk| {
                    sent.is_ok() && !self.cache.is_stored_here(&file.state(), chunk)
                })
                .await?;
        }
        sent
    }

    async fn send_until_admitted(
        &self,
        file: &CachedInode,
        extents: &[Extent],
        commit: bool,
    ) -> Result<Exposed> {
        loop {
            if !file.state().hold.may_write {
                self.holds.revalidate(file.ino).await?;
                self.rpc.check(file.ino.partition())?;
            }
            let traffic = file.traffic.write().await;
            if !file.state().hold.may_write {
                continue;
            }
            check_may_flush(&mut file.state_mut())?;
            let (mapper, extents) =
                (file.state().inode.mapper, clip_mapped(&file.state(), extents));
            if let Some(mapper) = mapper.filter(|mapper| *mapper != self.rpc.rank()) {
                drop(traffic);
                if self.send_to_mapper(file, mapper, &extents).await? {
                    return Ok(None);
                }
                file.state_mut().hold.may_write = false;
                continue;
            }
            let sum = sum_with(&file.state(), &extents);
            match self.store(file, sum.truncate_seq, &extents, commit.then_some(sum)).await {
                Ok(stored) => return self.note_stored(file, &extents, sum, stored).await,
                Err(error)
                    if error.errno == Errno::EAGAIN && file.state().writes.flushed.is_none() =>
                {
                    file.state_mut().hold.may_write = false
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) async fn store(
        &self,
        file: &CachedInode,
        truncate_seq: u32,
        extents: &[Extent],
        commit: Option<Commit>,
    ) -> Result<Stored> {
        self.placer.place_writes(file, extents).await?;
        let layout = file.state().inode.layout;
        let write = async || {
            check_not_expelled(&file.state())?;
            write_extents(&self.rpc, (file.ino, layout), truncate_seq, extents, commit).await
        };
        self.buffers.with_space(write).await
    }

    /// Returns false if the mapper has been lost.
    async fn send_to_mapper(
        &self,
        file: &CachedInode,
        mapper: Rank,
        extents: &[Extent],
    ) -> Result<bool> {
        let end = extents.iter().map(|extent| extent.range().end).max().unwrap_or(0);
        let is_scanned = |extent: &Extent| matches!(&extent.content, Content::Patch(patch) if patch.is_applied_here);
        let commit = !extents.iter().all(is_scanned);
        let call = WriteMapped {
            ino: file.ino,
            batch: WriteBatch::remote(self.rpc.workers(), extents).await,
            end,
            commit,
            append: None,
        };
        let Some((_, exposed)) = self.rpc.call_unless_lost(mapper, call).await? else {
            return Ok(false);
        };
        if commit {
            file.state_mut().writes.note_unrefreshed(exposed.into_iter().chain([mapper]));
        }
        Ok(true)
    }

    /// Notes that the owners have `extents`, with which `sum` is what there is to commit. The caller
    /// holds the file's `traffic`.
    pub(super) async fn note_stored(
        &self,
        file: &CachedInode,
        extents: &[Extent],
        sum: Commit,
        stored: Stored,
    ) -> Result<Exposed> {
        if self.blocks.write_through(file, extents).await.is_err() {
            self.cache.invalidate_blocks(&mut file.state_mut());
        }
        self.journalled(async { self.note_flushed(file, sum, stored) }).await
    }

    async fn journalled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (result, written) = self.metadata.journal().cover(work).await;
        written.and(result)
    }

    fn note_flushed(&self, file: &CachedInode, mut sum: Commit, stored: Stored) -> Result<Exposed> {
        file.state_mut().writes.collided |= stored.collided;
        sum.allocated -= stored.freed_bytes as i64;
        if sum.end > file.state().flushed_size() {
            self.cache.begin_generation(&mut file.state_mut());
        }
        if let Some(committed) = stored.committed {
            return self.note_committed(file, committed).map(Some);
        }
        self.metadata.commit(Batch::default().put(sum.ino, 0, &sum))?;
        file.state_mut().writes.flushed = Some(sum);
        Ok(None)
    }

    pub(super) async fn note_lost(&self, file: &CachedInode, extents: &[Extent], error: Error) {
        self.mark_lost(file, extents, error);
        _ = self.metadata.journal().catch_up().await;
    }

    fn mark_lost(&self, file: &CachedInode, extents: &[Extent], error: Error) {
        if file.state().writes.error.is_none() {
            tracing::warn!("a write to inode {} is lost: {error}", file.ino);
        }
        let error = if matches!(error.errno, Errno::EAGAIN) { Error::io(error) } else { error };
        let mut state = file.state_mut();
        let mut sum = next_commit(&state);
        sum.high_water =
            extents.iter().map(|extent| extent.range().end).fold(sum.high_water, u64::max);
        let starts = extents.iter().filter(|it| it.range().end > 0).map(|it| it.offset);
        let start = starts.min().unwrap_or(ANYWHERE.end);
        sum.failed = Some(Loss { errno: error.errno, start }.after(sum.failed));
        // An earlier error may be all that marks a mapping as one from before this node was out.
        state.writes.error.get_or_insert(error);
        // If even these fail, the commit that follows still tells the owner.
        _ = self.cache.save_failure(file.ino, &state.writes, start);
        _ = self.metadata.commit(Batch::default().put(sum.ino, 0, &sum));
        (state.writes.flushed, state.hold.fresh) = (Some(sum), false);
        self.cache.invalidate_blocks(&mut state);
    }

    /// Commits what has been flushed, once no other write or fetch of the file is in flight.
    pub(super) async fn commit_flushed(&self, file: &CachedInode) -> Result<Exposed> {
        let _traffic = file.traffic.write().await;
        // A commit that came back after a kill could undo a truncation.
        self.journalled(self.commit_now(file)).await
    }

    async fn commit_now(&self, file: &CachedInode) -> Result<Exposed> {
        let Some(flushed) = file.state().writes.flushed else { return Ok(None) };
        let error = match self.rpc.call(file.ino.partition(), flushed).await {
            Ok(committed) => return self.note_committed(file, committed).map(Some),
            Err(error) => error,
        };
        file.state_mut().hold.fresh = false;
        self.cache.publish(file);
        match error.errno {
            // Deleted while this node was cut off: its owner does not know of these bytes.
            Errno::ESTALE => {
                let placement = self.rpc.placement();
                // A restart has forgotten the layout.
                let owners = if file.state().is_described() || flushed.high_water <= CHUNK_BYTES {
                    file.state().inode.chunks(placement).owners(0..flushed.high_water)
                } else {
                    placement.chunks(file.ino, Layout::Hashed).all_owners().collect()
                };
                self.rpc.call_each(owners, Discard { ino: file.ino }).await?;
            }
            Errno::EAGAIN => {}
            _ => return Err(error),
        }
        let mut state = file.state_mut();
        state.writes.error.get_or_insert(Error::io(error));
        state.writes.note_lost([ANYWHERE]);
        self.cache.invalidate_blocks(&mut state);
        self.cache.save_failure(file.ino, &state.writes, 0)?;
        self.metadata.commit(Batch::default().delete::<Commit>(flushed.ino, 0))?;
        (state.writes.flushed, state.hold.may_write) = (None, false);
        Ok(None)
    }

    fn note_committed(
        &self,
        file: &CachedInode,
        Committed { inode, exposed }: Committed,
    ) -> Result<Vec<Rank>> {
        if file.state().writes.flushed.is_some() {
            self.metadata.commit(Batch::default().delete::<Commit>(file.ino.0, 0))?;
        }
        let mut state = file.state_mut();
        state.writes.flushed = None;
        state.writes.last_exposed.clone_from(&exposed);
        if inode.version > state.inode.version {
            let alone = inode.version == state.inode.version + 1;
            self.cache.replace_inode(&mut state, inode);
            if !alone {
                state.hold.fresh = false;
                self.cache.invalidate_blocks(&mut state);
            }
        }
        drop(state);
        self.cache.publish(file);
        Ok(exposed)
    }
}

/// Fails if the file is not a regular one that may change.
pub(crate) fn check_writable(attr: &Attr) -> Result<()> {
    match attr.kind() {
        Kind::File if attr.immutable => Err(Errno::EROFS.into()),
        Kind::File => Ok(()),
        Kind::Directory => Err(Errno::EISDIR.into()),
        _ => Err(Errno::EINVAL.into()),
    }
}

/// Writes that have waited while this node was out rest on a lock or a mapping that has ended, or
/// have been made again by the node that they came from.
fn check_not_expelled(state: &State) -> Result<()> {
    state.writes.error.clone().filter(|error| *error == expelled()).map_or(Ok(()), Err)
}

pub(super) fn check_may_flush(state: &mut State) -> Result<()> {
    check_not_expelled(state)?;
    check_writable(&state.inode.attr)?;
    state.inode.check_loaded()?;
    if state.inode.is_truncating {
        state.hold.may_write = false;
        return Err(Error::io("a truncation of the file is waiting for a node that is down"));
    }
    Ok(())
}

/// What there is to commit once `extents` have been flushed too.
pub(super) fn sum_with(state: &State, extents: &[Extent]) -> Commit {
    let written_ns = state.writes.queued.map_or_else(now_ns, |queued| queued.written_ns);
    let mut sum = Commit { written_ns, opened: state.writes.opened, ..next_commit(state) };
    extents.iter().for_each(|extent| sum.add(extent.range(), extent.bytes().is_some()));
    sum
}

fn next_commit(state: &State) -> Commit {
    let (ino, truncate_seq) = (state.inode.attr.ino.0, state.inode.truncate_seq);
    state.writes.flushed.unwrap_or(Commit {
        ino,
        truncate_seq,
        written_ns: now_ns(),
        ..Commit::default()
    })
}

/// The extents without the mapped bytes that a truncation has taken since their scan.
fn clip_mapped(state: &State, extents: &[Extent]) -> Vec<Extent> {
    let clip = |extent: &Extent| {
        let length = match (&extent.content, state.mapping()) {
            (Content::Mapped(_), Some(mapping)) => mapping.length,
            (Content::Patch(patch), _) if patch.is_applied_here => state.flushed_size(),
            _ => return Some(extent.clone()),
        };
        let kept = extent.offset..extent.range().end.min(length);
        (!kept.is_empty()).then(|| extent.part(&kept))
    };
    extents.iter().filter_map(clip).collect()
}
