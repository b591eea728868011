//! Reading: what to fetch for a read, how far ahead, and whether to keep it.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures::future::try_join_all;
use mayfly_base::{Result, ensure, task};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_storage::blocks::{self, slice_padded};
use mayfly_storage::chunks::{BlockRange, ChunkStore};

use super::flusher::Flusher;
use super::mappings::Mappings;
use super::verifier::Verifier;
use crate::cache::{BlockCache, Cache, CachedInode, Holds};

/// Reads of at least this size, in files larger than the next, bypass the backing file.
const STREAMED_READ_BYTES_MIN: u64 = 128 << 10;
const STREAMED_FILE_BYTES_MIN: u64 = 4 << 20;
/// What the first random read in a chunk fetches. A second one fetches the whole chunk.
const FIRST_FETCH_BYTES: u64 = 32 << 10;
const CHUNKS_AHEAD: usize = 3;
/// How many sequential readers of one file a node can follow.
const READERS_MAX: usize = 16;
/// How far to look for the next chunks that need fetching.
const LOOK_AHEAD_CHUNKS: u64 = 16;

/// Where the start of a read is to be found.
pub enum Readable {
    /// So many bytes, in the backing file; none at the end of the file.
    InBackingFile(u64),
    Fetched(Bytes),
}

pub struct Reader {
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) blocks: Rc<BlockCache>,
    pub(crate) flusher: Rc<Flusher>,
    pub(crate) mappings: Rc<Mappings>,
    pub(crate) verifier: Rc<Verifier>,
}

impl Reader {
    /// File data from other daemons, for this node's programs.
    pub fn fetched_bytes(&self) -> u64 {
        self.blocks.fetched_bytes.get()
    }

    /// Makes the start of a range readable for a client, and shows that in the shared cache.
    pub async fn prepare(&self, ino: Ino, offset: u64, length: u64) -> Result<Readable> {
        self.cache.fronts.collect_pages(ino, offset..offset.saturating_add(length)).await?;
        self.flush(ino).await?;
        self.read_stable(ino, offset, length, async |file, range| {
            self.prepare_range(file, range, length).await
        })
        .await
    }

    /// Reads through the cache. The result is short only at the end of the file.
    pub async fn read(&self, ino: Ino, offset: u64, length: u64) -> Result<Bytes> {
        self.flush(ino).await?;
        self.read_stable(ino, offset, length, async |file, range| {
            self.read_range(file, range, length).await
        })
        .await
    }

    /// As [`Reader::read`], but from the owners, with every block checked and none cached.
    /// It leaves out the writes that are still queued, which may be waiting for its caller.
    pub async fn read_verified(&self, ino: Ino, offset: u64, length: u64) -> Result<Bytes> {
        let read = async |file: &Rc<CachedInode>, range| {
            let parts = blocks::split(range, CHUNK_BYTES).map(|part| self.fetch_part(file, part));
            Ok(concatenate(try_join_all(parts).await?))
        };
        self.read_stable(ino, offset, length, read).await
    }

    /// Makes a small file wholly readable, so that the read which follows its open is native.
    pub(crate) async fn prefetch(&self, file: &CachedInode) {
        let (attr, whole) = (file.attr(), 0..file.attr().size);
        if BlockRange::of_small_file(&attr).is_some() && !file.state().writes.is_queued() {
            // The read itself reports a failure.
            if self.cache.has_all(file, &whole) || self.blocks.fill(file, whole).await.is_ok() {
                _ = self.blocks.fit_backing_file(file, &self.blocks.hold_still(file).await).await;
                _ = self.verifier.publish_stored(file, 0, false).await;
            }
        }
        self.cache.publish(file);
    }

    /// Lets a read see this node's own writes.
    async fn flush(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.cache.get(ino) else { return Ok(()) };
        self.mappings.follow_length(&file).await?;
        self.flusher.flush(&file).await
    }

    /// Repeats `read` if a truncation or a deletion may have overtaken it: an owner answers for
    /// bytes that are gone as it does for a hole. It is given the range, within the file's size.
    async fn read_stable<T>(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
        read: impl AsyncFn(&Rc<CachedInode>, Range<u64>) -> Result<T>,
    ) -> Result<T> {
        let end = offset.saturating_add(length);
        loop {
            let file = self.holds.current(ino).await?;
            let kind = file.attr().kind();
            ensure(
                kind == Kind::File,
                if kind == Kind::Directory { Errno::EISDIR } else { Errno::EINVAL },
            )?;
            file.state().check_not_lost(&(offset..end))?;
            let truncations = || (file.state().blocks.truncations, file.state().inode.truncate_seq);
            let (before, size) = (truncations(), file.state().flushed_size());
            let result = read(&file, offset..end.min(size)).await?;
            self.holds.current(ino).await?;
            if truncations() == before {
                return Ok(result);
            }
        }
    }

    async fn prepare_range(
        &self,
        file: &Rc<CachedInode>,
        range: Range<u64>,
        asked_bytes: u64,
    ) -> Result<Readable> {
        let (offset, mut end) = (range.start, range.start);
        while let Some(first) = blocks::split(range.clone(), CHUNK_BYTES).next() {
            if let Some(bytes) = self.obtain(file, &first, asked_bytes).await? {
                return Ok(Readable::Fetched(bytes));
            }
            self.blocks.fit_backing_file(file, &self.blocks.hold_still(file).await).await?;
            let is_long = asked_bytes >= STREAMED_READ_BYTES_MIN;
            self.verifier.publish_stored(file, offset, is_long).await?;
            if self.cache.has_all(file, &first) {
                break;
            }
        }
        for part in
            blocks::split(range, CHUNK_BYTES).take_while(|part| self.cache.has_all(file, part))
        {
            let (state, chunk) = (file.state(), part.start / CHUNK_BYTES);
            self.cache.shared.publish_block_mask(
                state.blocks.generation,
                chunk,
                self.cache.present(&state, chunk).0,
            );
            end = part.end;
        }
        self.cache.publish(file);
        Ok(Readable::InBackingFile(end - offset))
    }

    async fn read_range(
        &self,
        file: &Rc<CachedInode>,
        range: Range<u64>,
        asked_bytes: u64,
    ) -> Result<Bytes> {
        // What is stored here has checksums, unless a mapping with a twin is changing it.
        let has_sums = |part: &Range<u64>| {
            self.cache.is_stored_here(&file.state(), part.start / CHUNK_BYTES)
                && self.chunks.files.twin(file.ino).is_none()
        };
        let mut parts = Vec::new();
        let in_run = file.state().blocks.read_ends.contains(&range.start);
        for part in blocks::split(range, CHUNK_BYTES) {
            parts.push(match self.obtain(file, &part, asked_bytes).await? {
                Some(bytes) => bytes,
                None if !has_sums(&part) => self.verifier.read(file, part).await?,
                None if in_run && is_streamed(file, asked_bytes) => {
                    self.stream_stored(file, part).await?
                }
                None => self.fetch_part(file, part).await?,
            });
        }
        Ok(concatenate(parts))
    }

    /// Serves a run of reads from whole chunks, which other threads read and verify ahead of it.
    /// FUSE asks for too little at a time to be worth handing over.
    async fn stream_stored(&self, file: &CachedInode, part: Range<u64>) -> Result<Bytes> {
        let (chunk, size) = (part.start / CHUNK_BYTES, file.state().flushed_size());
        for next in (chunk..size.div_ceil(CHUNK_BYTES)).take(1 + CHUNKS_AHEAD) {
            if self.cache.is_stored_here(&file.state(), next) {
                self.blocks.begin_stream(file, next);
            }
        }
        // With a corrupt block nearby, the bytes that were asked for may still be had.
        match self.read_stream(file, &part).await {
            Some(Ok(bytes)) => Ok(bytes),
            _ => self.fetch_part(file, part).await,
        }
    }

    /// A part of a chunk, if that is being streamed. The stream ends with its last part.
    async fn read_stream(&self, file: &CachedInode, part: &Range<u64>) -> Option<Result<Bytes>> {
        let (chunk, size) = (part.start / CHUNK_BYTES, file.state().flushed_size());
        let bytes = self.cache.streams.get(file.ino, chunk)?.await;
        if bytes.is_err() || part.end == size.min((chunk + 1) * CHUNK_BYTES) {
            self.cache.streams.end(file.ino, chunk);
        }
        self.blocks.count_fetched(file, part.start, part.end - part.start);
        Some(bytes.map(|bytes| slice_padded(&bytes, chunk * CHUNK_BYTES, part)))
    }

    /// Gets a part of one chunk: its bytes, or `None` if the backing file has them now.
    async fn obtain(
        &self,
        file: &Rc<CachedInode>,
        part: &Range<u64>,
        asked_bytes: u64,
    ) -> Result<Option<Bytes>> {
        let (ino, chunk, size) = (file.ino, part.start / CHUNK_BYTES, file.state().flushed_size());
        let has_stream = self.cache.streams.get(ino, chunk).is_some();
        let sequential = self.note_read(file, part) || has_stream;
        let streamed = is_streamed(file, asked_bytes);
        if streamed && sequential && !self.cache.has_all(file, part) && !has_stream {
            self.blocks.begin_stream(file, chunk);
        }
        // One small read at the start is more often a header than the first of many.
        if sequential && (streamed || part.start > 0) {
            self.read_ahead(file, chunk + 1, size, streamed);
        }
        // Only now: reading ahead may have evicted it.
        if self.cache.has_all(file, part) {
            return Ok(None);
        }
        if let Some(bytes) = self.read_stream(file, part).await {
            return bytes.map(Some);
        }
        // Only the backing file has what a mapping here has changed.
        if self
            .chunks
            .files
            .twin(ino)
            .is_some_and(|twin| !twin.ranges().within(part.clone()).is_empty())
        {
            let wanted = || part.start..part.end.min(file.state().flushed_size());
            while !wanted().is_empty() && !self.cache.has_all(file, &wanted()) {
                self.blocks.fill(file, wanted()).await?;
            }
            return Ok(None);
        }
        if !streamed {
            let unit = if sequential || self.chunks.cached.has_chunk(ino, chunk) {
                CHUNK_BYTES
            } else {
                FIRST_FETCH_BYTES
            };
            let filled = self
                .blocks
                .fill(file, part.start / unit * unit..part.end.next_multiple_of(unit).min(size))
                .await;
            // With no space, or a corrupt block nearby, the bytes that were asked for may still be had.
            if filled.is_ok() && self.cache.has_all(file, part) {
                return Ok(None);
            }
        }
        self.blocks.count_fetched(file, part.start, part.end - part.start);
        self.fetch_part(file, part.clone()).await.map(Some)
    }

    /// Returns whether this read goes on where an earlier one ended.
    fn note_read(&self, file: &CachedInode, part: &Range<u64>) -> bool {
        // A client reads what is present without a word, so its next request starts further on.
        let follows = |end: &u64| {
            let mut skipped =
                blocks::split(*end..part.start / BLOCK_BYTES * BLOCK_BYTES, CHUNK_BYTES);
            *end <= part.start
                && part.start - end <= LOOK_AHEAD_CHUNKS * CHUNK_BYTES
                && skipped.all(|part| self.cache.has_all(file, &part))
        };
        let reader = file.state().blocks.read_ends.iter().position(follows);
        let ends = &mut file.state_mut().blocks.read_ends;
        if let Some(done) = reader.or((ends.len() == READERS_MAX).then_some(0)) {
            ends.remove(done);
        }
        ends.push(part.end);
        reader.is_some() || part.start == 0
    }

    fn read_ahead(&self, file: &Rc<CachedInode>, first_chunk: u64, size: u64, streamed: bool) {
        let ahead =
            first_chunk * CHUNK_BYTES..size.min((first_chunk + LOOK_AHEAD_CHUNKS) * CHUNK_BYTES);
        for part in blocks::split(ahead, CHUNK_BYTES)
            .filter(|part| !self.cache.has_all(file, part))
            .take(CHUNKS_AHEAD)
        {
            let chunk = part.start / CHUNK_BYTES;
            if streamed {
                self.blocks.begin_stream(file, chunk);
            } else if self.blocks.fills.try_lock((file.ino, chunk)).is_some() {
                let (blocks, file) = (self.blocks.clone(), file.clone());
                task::start(async move { _ = blocks.fill(&file, part).await });
            }
        }
    }

    async fn fetch_part(&self, file: &CachedInode, part: Range<u64>) -> Result<Bytes> {
        let range = BlockRange::around(file.ino, &part);
        Ok(slice_padded(&self.blocks.fetch(file, &range).await?, range.bytes().start, &part))
    }
}

fn is_streamed(file: &CachedInode, asked_bytes: u64) -> bool {
    asked_bytes >= STREAMED_READ_BYTES_MIN
        && file.state().flushed_size() >= STREAMED_FILE_BYTES_MIN
        && !file.is_pinned()
}

fn concatenate(mut parts: Vec<Bytes>) -> Bytes {
    if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() }
}
