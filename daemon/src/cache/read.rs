//! Reading: what to fetch for a read, how far ahead, and whether to keep it.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino, Kind};

use super::file::File;
use crate::error::{Result, ensure};
use crate::home::Run;
use crate::node::Node;
use crate::store::Side;
use crate::{blocks, raw, task};

/// Reads of at least this size, in files larger than the next, bypass the image.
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
pub(crate) enum Readable {
    /// So many bytes, in the image; none at the end of the file.
    InImage(u64),
    Fetched(Bytes),
}

impl Node {
    /// The file, current, with this node's own writes at their owners.
    async fn for_reading(&self, ino: Ino) -> Result<Rc<File>> {
        if let Some(file) = self.file(ino) {
            self.absorb_growth(&file).await?;
            self.flush(&file, false).await?;
        }
        let file = self.current(ino).await?;
        let kind = file.attr().kind();
        ensure(
            kind == Kind::File,
            if kind == Kind::Directory { Errno::EISDIR } else { Errno::EINVAL },
        )?;
        Ok(file)
    }

    /// Repeats `read` if a truncation or a deletion may have overtaken it: an owner answers for
    /// bytes that are gone as it does for a hole. It is given the range, cut to the file's size.
    async fn read_uncut<T>(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
        read: impl AsyncFn(&Rc<File>, Range<u64>) -> Result<T>,
    ) -> Result<T> {
        let end = offset.saturating_add(length);
        loop {
            let file = self.for_reading(ino).await?;
            file.state().check_not_lost(&(offset..end))?;
            let cuts = || (file.state().blocks.cuts, file.state().inode.epoch);
            let before = cuts();
            let range = offset..end.min(file.state().shipped_size());
            let result = read(&file, range).await?;
            self.current(ino).await?;
            if cuts() == before {
                return Ok(result);
            }
        }
    }

    /// Makes the start of a range readable for a client, and shows that on the board.
    pub(crate) async fn prepare_read(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
    ) -> Result<Readable> {
        self.collect_pages(ino, offset..offset.saturating_add(length)).await?;
        self.read_uncut(ino, offset, length, async |file, range| {
            self.prepare_range(file, range, length).await
        })
        .await
    }

    async fn prepare_range(
        &self,
        file: &Rc<File>,
        range: Range<u64>,
        asked_bytes: u64,
    ) -> Result<Readable> {
        let offset = range.start;
        let Some(first) = blocks::split(range.clone(), CHUNK_BYTES).next() else {
            self.publish(file);
            return Ok(Readable::InImage(0));
        };
        if let Some(bytes) = self.obtain(file, &first, asked_bytes).await? {
            return Ok(Readable::Fetched(bytes));
        }
        self.fit_image(file)?;
        let mut end = offset;
        for part in
            blocks::split(range, CHUNK_BYTES).take_while(|part| self.missing(file, part).is_empty())
        {
            let (state, chunk) = (file.state(), part.start / CHUNK_BYTES);
            self.shared_cache().publish_block_mask(
                state.blocks.edition,
                chunk,
                self.present(&state, chunk).0,
            );
            end = part.end;
        }
        self.publish(file);
        Ok(Readable::InImage(end - offset))
    }

    /// Makes a small file wholly readable, so that the read which follows its open is native.
    pub(crate) async fn prefetch(&self, file: &File, reading: bool) {
        let attr = file.attr();
        if !reading || Run::of_small_file(&attr).is_none() || file.state().writes.is_queued() {
            return self.publish(file);
        }
        let size = attr.size;
        // The read itself reports a failure.
        if self.missing(file, &(0..size)).is_empty() || self.fill(file, 0..size).await.is_ok() {
            _ = self.fit_image(file);
        }
        self.publish(file);
    }

    /// Reads through the cache. The result is short only at the end of the file.
    pub(crate) async fn read(&self, ino: Ino, offset: u64, length: u64) -> Result<Bytes> {
        self.read_uncut(ino, offset, length, async |file, range| {
            self.read_range(file, range, length).await
        })
        .await
    }

    async fn read_range(
        &self,
        file: &Rc<File>,
        range: Range<u64>,
        asked_bytes: u64,
    ) -> Result<Bytes> {
        let ino = file.ino;
        let mut parts = Vec::new();
        for part in blocks::split(range, CHUNK_BYTES) {
            parts.push(match self.obtain(file, &part, asked_bytes).await? {
                Some(bytes) => bytes,
                None if self.is_stored_here(ino, part.start / CHUNK_BYTES)
                    && self.images.twin(ino).is_none() =>
                {
                    self.fetch_part(ino, &part).await?
                }
                None => raw::read_padded(
                    &*self.images.open(Side::Own, ino)?,
                    part.start,
                    (part.end - part.start) as usize,
                )?
                .into(),
            });
        }
        Ok(concatenate(parts))
    }

    /// As [`Node::read`], but from the owners, with every block checked and none cached.
    pub(crate) async fn read_verified(&self, ino: Ino, offset: u64, length: u64) -> Result<Bytes> {
        self.read_uncut(ino, offset, length, async |_, range| {
            let parts = blocks::split(range, CHUNK_BYTES)
                .map(|part| async move { self.fetch_part(ino, &part).await });
            Ok(concatenate(futures::future::try_join_all(parts).await?))
        })
        .await
    }

    /// Gets a part of one chunk: its bytes, or `None` if the image has them now.
    async fn obtain(
        &self,
        file: &Rc<File>,
        part: &Range<u64>,
        asked_bytes: u64,
    ) -> Result<Option<Bytes>> {
        let (ino, chunk) = (file.ino, part.start / CHUNK_BYTES);
        let size = file.state().shipped_size();
        let arrival = self.stream(ino, chunk);
        let sequential = self.note_read(file, part) || arrival.is_some();
        let streamed = asked_bytes >= STREAMED_READ_BYTES_MIN
            && size >= STREAMED_FILE_BYTES_MIN
            && file.state().pins.is_none();
        let present = self.missing(file, part).is_empty();
        if streamed && sequential && !present && arrival.is_none() {
            self.begin_stream(ino, chunk);
        }
        // One small read at the start is more often a header than the first of many.
        if sequential && (streamed || part.start > 0) {
            self.read_ahead(file, chunk + 1, size, streamed);
        }
        // Reading ahead may have evicted it.
        if self.missing(file, part).is_empty() {
            return Ok(None);
        }
        if let Some(arrival) = arrival.or_else(|| self.stream(ino, chunk)) {
            let bytes = arrival.await;
            if bytes.is_err() || part.end == size.min((chunk + 1) * CHUNK_BYTES) {
                self.end_stream(ino, chunk);
            }
            self.count_fetched(file, part.start, part.end - part.start);
            return Ok(Some(slice_padded(&bytes?, chunk * CHUNK_BYTES, part)));
        }
        // Only the image has what a mapping here has changed.
        if self.images.twin(ino).is_some_and(|twin| !twin.ranges().within(part.clone()).is_empty())
        {
            let lacking = || part.start..part.end.min(file.state().shipped_size());
            while !lacking().is_empty() && !self.missing(file, &lacking()).is_empty() {
                self.fill(file, lacking()).await?;
            }
            return Ok(None);
        }
        if !streamed {
            let touched = file.state().blocks.chunks.contains_key(&chunk);
            let unit = if sequential || touched { CHUNK_BYTES } else { FIRST_FETCH_BYTES };
            match self
                .fill(file, part.start / unit * unit..part.end.next_multiple_of(unit).min(size))
                .await
            {
                Ok(()) if self.missing(file, part).is_empty() => return Ok(None),
                // No room, or a rotten block nearby: the bytes that were asked for may still be had.
                Ok(()) | Err(_) => {}
            }
        }
        self.count_fetched(file, part.start, part.end - part.start);
        self.fetch_part(ino, part).await.map(Some)
    }

    /// Returns whether this read goes on where an earlier one ended.
    fn note_read(&self, file: &File, part: &Range<u64>) -> bool {
        let mut state = file.state_mut();
        // A client reads what is present without a word, so its next request starts further on.
        let follows = |end: &u64| {
            let skipped = blocks::split(*end..part.start / BLOCK_BYTES * BLOCK_BYTES, CHUNK_BYTES);
            *end <= part.start
                && part.start - end <= LOOK_AHEAD_CHUNKS * CHUNK_BYTES
                && skipped.map(|part| blocks::locate(&part)).all(|(chunk, blocks)| {
                    blocks::BlockSet::of(blocks).without(self.present(&state, chunk)).is_empty()
                })
        };
        let reader = state.blocks.read_ends.iter().position(follows);
        let ends = &mut state.blocks.read_ends;
        if let Some(done) = reader.or((ends.len() == READERS_MAX).then_some(0)) {
            ends.remove(done);
        }
        ends.push(part.end);
        reader.is_some() || part.start == 0
    }

    fn read_ahead(&self, file: &Rc<File>, first_chunk: u64, size: u64, streamed: bool) {
        let ahead =
            first_chunk * CHUNK_BYTES..size.min((first_chunk + LOOK_AHEAD_CHUNKS) * CHUNK_BYTES);
        for part in blocks::split(ahead, CHUNK_BYTES)
            .filter(|part| !self.missing(file, part).is_empty())
            .take(CHUNKS_AHEAD)
        {
            let chunk = part.start / CHUNK_BYTES;
            if streamed {
                self.begin_stream(file.ino, chunk);
            } else if self.cache.fills.try_enter((file.ino, chunk)).is_some() {
                let (node, file) = (self.clone(), file.clone());
                task::start(async move { _ = node.fill(&file, part).await });
            }
        }
    }

    async fn fetch_part(&self, ino: Ino, part: &Range<u64>) -> Result<Bytes> {
        let (chunk, blocks) = blocks::locate(part);
        let run = Run { ino, chunk, blocks };
        Ok(slice_padded(&self.fetch(&run).await?, run.bytes().start, part))
    }
}

/// `part` of a file, out of `bytes`, which start at `start` and are followed by a hole.
fn slice_padded(bytes: &Bytes, start: u64, part: &Range<u64>) -> Bytes {
    let within = (part.start - start) as usize..(part.end - start) as usize;
    if within.end <= bytes.len() {
        return bytes.slice(within);
    }
    let mut padded = BytesMut::from(bytes.get(within.start..).unwrap_or_default());
    padded.resize(within.len(), 0);
    padded.freeze()
}

fn concatenate(mut parts: Vec<Bytes>) -> Bytes {
    if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() }
}
