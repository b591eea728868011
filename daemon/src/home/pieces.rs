//! Pieces: writes on their way to the chunk owners, and how an owner applies one.

use std::collections::BTreeMap;
use std::iter::once;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, FILE_BYTES_MAX, PAIR_BYTES};
use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::{Run, Sums};
use super::size::{Commit, Committed};
use super::tenant::Tenant;
use crate::blocks::{self, BLOCK, HOLE};
use crate::error::{Error, Result, ensure};
use crate::images;
use crate::images::{OpenPair, Patch};
use crate::node::Node;
use crate::peer::Mirrored;
use crate::peer::{Bulk, Call, Effect, Expiry};
use crate::store::{Batch, Side};

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) offset: u64,
    pub(crate) content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Data(Bytes),
    Summed(Rc<Summed>),
    /// Bytes that a mapping has already put in the writer's image.
    Mapped(Bytes),
    Patch(Patch),
    /// So many zeros, which become a hole.
    Zeros(u64),
}

/// Bytes in a client's arena, which the client has summed.
#[derive(Debug)]
pub(crate) struct Summed {
    pub(crate) bytes: Bytes,
    /// Of the whole blocks among them.
    pub(crate) sums: Vec<u32>,
}

impl Piece {
    pub(crate) fn range(&self) -> Range<u64> {
        let length = match &self.content {
            Content::Zeros(length) => *length,
            _ => self.bytes().map_or(0, Bytes::len) as u64,
        };
        self.offset..self.offset + length
    }

    pub(crate) fn bytes(&self) -> Option<&Bytes> {
        match &self.content {
            Content::Data(bytes) | Content::Mapped(bytes) => Some(bytes),
            Content::Summed(summed) => Some(&summed.bytes),
            Content::Patch(patch) => Some(&patch.new),
            Content::Zeros(_) => None,
        }
    }

    pub(crate) fn part(&self, part: &Range<u64>) -> Piece {
        let within = (part.start - self.offset) as usize..(part.end - self.offset) as usize;
        let content = match &self.content {
            Content::Data(bytes) => Content::Data(bytes.slice(within)),
            Content::Summed(_) if *part == self.range() => self.content.clone(),
            Content::Summed(summed) => Content::Data(summed.bytes.slice(within)),
            Content::Mapped(bytes) => Content::Mapped(bytes.slice(within)),
            Content::Patch(patch) => Content::Patch(patch.part(within)),
            Content::Zeros(_) => Content::Zeros(part.end - part.start),
        };
        Piece { offset: part.start, content }
    }

    /// Puts the piece into an image. Returns whether it is a patch that met another writer's change.
    pub(crate) fn write_to(&self, image: &std::fs::File) -> Result<bool> {
        match &self.content {
            Content::Data(bytes) => image.write_all_at(bytes, self.offset)?,
            Content::Summed(summed) => image.write_all_at(&summed.bytes, self.offset)?,
            // Writing them again would undo what the mapping has changed since.
            Content::Mapped(_) | Content::Patch(Patch { in_image: true, .. }) => {}
            Content::Patch(patch) => return patch.write_to(image, self.offset),
            Content::Zeros(_) => images::punch(image, &self.range())?,
        }
        Ok(false)
    }

    /// A checksum for the piece's part of each block that it touches.
    fn fragment_sums(&self) -> Vec<u32> {
        let mut known = match &self.content {
            Content::Summed(summed) => summed.sums.iter(),
            _ => [].iter(),
        };
        let sum = |part: Range<u64>| match self.bytes() {
            _ if part.end - part.start == BLOCK_BYTES
                && let Some(sum) = known.next() =>
            {
                *sum
            }
            Some(bytes) => blocks::checksum(
                &bytes[(part.start - self.offset) as usize..(part.end - self.offset) as usize],
            ),
            None => HOLE,
        };
        blocks::split(self.range(), BLOCK_BYTES).map(sum).collect()
    }
}

/// The pair of chunks that the first of `pieces` fill, one after the other, if they do.
fn filled_pair<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> Option<Range<u64>> {
    let mut ranges = pieces.into_iter().map_while(|piece| piece.bytes().map(|_| piece.range()));
    let mut filled = ranges.next().filter(|first| first.start.is_multiple_of(PAIR_BYTES))?;
    while filled.end - filled.start < PAIR_BYTES {
        filled.end = ranges.next().filter(|next| next.start == filled.end)?.end;
    }
    Some(filled)
}

/// Guards a piece on the wire, at no second pass over the bytes for its owner.
fn digest(fragment_sums: &[u32]) -> u64 {
    fragment_sums.iter().fold(0, |digest, sum| {
        (digest ^ u64::from(*sum)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
    })
}

fn patch_digests(patch: &Patch) -> [u64; 2] {
    [&patch.new, &patch.old].map(|bytes| xxhash_rust::xxh3::xxh3_64(bytes))
}

/// Pieces as they travel. Each lies within one chunk.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct Parcel {
    labels: Vec<Label>,
    #[rkyv(with = Skip)]
    pub(crate) bytes: Bulk,
}

#[derive(Archive, Serialize, Deserialize)]
struct Label {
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

impl Parcel {
    pub(crate) fn add(&mut self, piece: Piece, remote: bool) {
        let form = match piece.content {
            Content::Zeros(_) => Form::Zeros,
            Content::Patch(ref patch) => Form::Patch { digests: patch_digests(patch) },
            _ if remote => Form::Sent { digest: digest(&piece.fragment_sums()) },
            Content::Data(_) => Form::Local,
            Content::Summed(_) => Form::LocalSummed { fragment_sums: piece.fragment_sums() },
            Content::Mapped(_) => Form::LocalMapped,
        };
        self.labels.push(Label {
            offset: piece.offset,
            length: (piece.range().end - piece.offset) as u32,
            form,
        });
        if let Some(bytes) = piece.bytes() {
            self.bytes.push(bytes.clone());
        }
        if let Content::Patch(patch) = piece.content {
            self.bytes.push(patch.old);
        }
    }

    /// The pieces; with their fragments' checksums if those are known.
    pub(crate) fn unpack(mut self) -> Result<Vec<(Piece, Option<Vec<u32>>)>> {
        let unpack = |Label { offset, length, form }| {
            let fits =
                offset < FILE_BYTES_MAX && offset % CHUNK_BYTES + u64::from(length) <= CHUNK_BYTES;
            ensure(fits && length > 0, Errno::EINVAL)?;
            let content = match form {
                Form::Zeros => Content::Zeros(length.into()),
                Form::LocalMapped => Content::Mapped(self.bytes.take(length as usize)?),
                Form::Patch { digests } => {
                    let new = self.bytes.take(length as usize)?;
                    let patch =
                        Patch { new, old: self.bytes.take(length as usize)?, in_image: false };
                    if patch_digests(&patch) != digests {
                        return Err(Error::garbled("written bytes"));
                    }
                    Content::Patch(patch)
                }
                _ => Content::Data(self.bytes.take(length as usize)?),
            };
            let piece = Piece { offset, content };
            let sums = match form {
                Form::Sent { digest: sent } => Some(piece.fragment_sums())
                    .filter(|sums| digest(sums) == sent)
                    .ok_or_else(|| Error::garbled("written bytes"))?,
                Form::LocalSummed { fragment_sums } => fragment_sums,
                _ => return Ok((piece, None)),
            };
            ensure(sums.len() == blocks::locate(&piece.range()).1.len(), Errno::EINVAL)?;
            Ok((piece, Some(sums)))
        };
        self.labels.into_iter().map(unpack).collect()
    }
}

/// To a chunk owner. A small file's bytes and its commit go to its home in one message.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct StorePieces {
    ino: Ino,
    epoch: u32,
    parcel: Parcel,
    commit: Option<Commit>,
    #[rkyv(with = Skip)]
    expiry: Expiry,
}

#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct Stored {
    pub(crate) freed_bytes: u64,
    pub(crate) committed: Option<Committed>,
    /// A patch has changed a byte that another writer had changed too.
    pub(crate) collided: bool,
}

impl Call for StorePieces {
    type Reply = Stored;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, from: Rank) -> Result<Stored> {
        let StorePieces { ino, epoch, parcel, commit, expiry } = self;
        node.raise_fence(ino, epoch)?;
        let (mut stored, mut open) = (Stored::default(), None);
        let mut pieces = parcel.unpack()?.into_iter();
        while let Some((piece, sums)) = pieces.next() {
            let rest = pieces.as_slice().iter().map(|(piece, _)| piece);
            if let Some(pair) = filled_pair(once(&piece).chain(rest)) {
                open = node.prepare_pair(ino, &pair)?;
            }
            if let Content::Patch(patch) = &piece.content {
                open = None;
                stored.collided |= node.store_patch(ino, piece.offset, patch, &expiry).await?;
            } else {
                stored.freed_bytes +=
                    node.store_piece(ino, &piece, sums, &mut open, &expiry).await?;
            }
        }
        drop(open);
        if let Some(mut commit) = commit {
            node.mirror_changes().await?;
            commit.allocated -= stored.freed_bytes as i64;
            // A writer that is still waiting commits by itself otherwise.
            if expiry.check().is_ok() {
                stored.committed =
                    Some(node.commit_here(commit, Batch::default(), Some(from)).await?);
            }
        }
        Ok(stored)
    }

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.parcel.bytes)
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

impl Node {
    /// Sends pieces to their owners, in order for each. `commit` rides along if all go to the home.
    pub(crate) async fn scatter(
        &self,
        ino: Ino,
        epoch: u32,
        pieces: Vec<Piece>,
        commit: Option<Commit>,
    ) -> Result<Stored> {
        let mut parcels = BTreeMap::<Rank, Parcel>::new();
        for piece in pieces {
            for part in blocks::split(piece.range(), CHUNK_BYTES) {
                let owner = self.placement.chunk(ino, part.start / CHUNK_BYTES);
                parcels.entry(owner).or_default().add(piece.part(&part), owner != self.rank());
            }
        }
        let commit = commit.filter(|_| parcels.keys().all(|owner| *owner == ino.owner()));
        let calls = parcels.into_iter().map(|(owner, parcel)| async move {
            if owner == self.rank() && parcel.bytes.len() as u64 >= CHUNK_BYTES / 2 {
                // The other owners get their bytes first, and work while this one does.
                tokio::task::yield_now().await;
            }
            self.call(owner, StorePieces { ino, epoch, parcel, commit, expiry: Expiry::default() })
                .await
        });
        let mut all = Stored::default();
        for stored in join_all(calls).await {
            let Stored { freed_bytes, committed, collided } = stored?;
            let (freed_bytes, collided) = (all.freed_bytes + freed_bytes, all.collided || collided);
            all = Stored { freed_bytes, committed, collided };
        }
        Ok(all)
    }

    /// Lets a pair of chunks that is about to be filled have a huge page, if it is new and has room.
    /// Not under a writable mapping, where the image's length counts as the program's doing.
    fn prepare_pair(&self, ino: Ino, pair: &Range<u64>) -> Result<Option<OpenPair>> {
        let is_new = |chunk| self.sums(Side::Own, ino, chunk).is_ok_and(|sums| sums.0.is_empty());
        if (pair.start / CHUNK_BYTES..pair.end / CHUNK_BYTES).all(is_new)
            && !self.is_mapped_for_writing(ino)
            && self.make_room_to_store(PAIR_BYTES).is_ok()
        {
            self.note_stored(ino, pair);
            return self.images.prepare_pair(ino, pair.start);
        }
        Ok(None)
    }

    /// Applies a piece of a chunk that this node owns, through `open` if that holds it. Returns the
    /// bytes freed.
    pub(super) async fn store_piece(
        &self,
        ino: Ino,
        piece: &Piece,
        fragment_sums: Option<Vec<u32>>,
        open: &mut Option<OpenPair>,
        expiry: &Expiry,
    ) -> Result<u64> {
        let (chunk, blocks) = blocks::locate(&piece.range());
        let run = Run { ino, chunk, blocks };
        let mut sums = fragment_sums.unwrap_or_else(|| piece.fragment_sums());
        let mut old = self.sums(Side::Own, ino, chunk)?;
        if !self.merge_edges(&run, piece, &old, &mut sums)? {
            // The image may be cut meanwhile.
            *open = None;
            self.repair(&run).await?;
            expiry.check()?;
            old = self.sums(Side::Own, ino, chunk)?;
            if !self.merge_edges(&run, piece, &old, &mut sums)? {
                return Err(self.report_rot(&run).await);
            }
        }
        self.note_stored(ino, &piece.range());
        let write = |image: &std::fs::File| match (&piece.content, &open) {
            (Content::Data(bytes), Some(pair)) if pair.write(image, piece.offset, bytes) => Ok(()),
            (Content::Data(bytes), _) => self.images.write_stored(ino, piece.offset, bytes),
            (Content::Zeros(_), _) => self.images.punch_stored(ino, piece.range()),
            _ => piece.write_to(image).map(drop),
        };
        let freed = self.change_blocks(Side::Own, &run, old, &sums, write)?;
        if piece.bytes().is_none() {
            // A store to a hole would have no way to report that the scratch is full.
            *open = None;
            self.drop_unused_image(ino)?;
        }
        Ok(freed)
    }

    /// Turns the checksums of the blocks that `piece` covers in part into those of whole blocks.
    /// Returns false if what they held is rotten: a new checksum must not make it look sound.
    fn merge_edges(&self, run: &Run, piece: &Piece, old: &Sums, sums: &mut [u32]) -> Result<bool> {
        let range = piece.range();
        let mapped = self.is_mapper(run.ino);
        let edges = [run.blocks.start, run.blocks.end - 1];
        for block in edges.into_iter().take(run.blocks.len()) {
            let whole = blocks::byte_range(run.chunk, &(block..block + 1));
            let part = whole.start.max(range.start)..whole.end.min(range.end);
            if part == whole
                || (old.get(block) == HOLE
                    && !mapped
                    && (part.start == whole.start || piece.bytes().is_none()))
            {
                continue;
            }
            let mut bytes = if old.get(block) == HOLE && !mapped {
                vec![0; BLOCK]
            } else {
                self.images.read_stored(Side::Own, run.ino, whole.clone())?
            };
            if !mapped && !blocks::matches(&bytes, old.get(block)) {
                return Ok(false);
            }
            let place =
                &mut bytes[(part.start - whole.start) as usize..(part.end - whole.start) as usize];
            match piece.part(&part).bytes() {
                Some(new) => place.copy_from_slice(new),
                None => place.fill(0),
            }
            // No commit announces a block that only zeros were written to, so it must stay a hole.
            let is_hole = piece.bytes().is_none()
                && (old.get(block) == HOLE || blocks::matches(&bytes, HOLE));
            sums[block - run.blocks.start] = if is_hole { HOLE } else { blocks::checksum(&bytes) };
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_without_a_gap_fill_a_pair() {
        let data = |Range { start, end }: Range<u64>| Piece {
            offset: start << 10,
            content: Content::Data(vec![1; (end - start) as usize * 1024].into()),
        };
        let zeros = Piece { offset: CHUNK_BYTES, content: Content::Zeros(CHUNK_BYTES) };
        let filled = [2048..2051, 2051..3072, 3072..4096, 4096..5120].map(data);
        assert_eq!(filled_pair(&filled), Some(PAIR_BYTES..2 * PAIR_BYTES));
        assert_eq!(filled_pair(&filled[..2]), None);
        assert_eq!(filled_pair(&filled[2..]), None);
        assert_eq!(filled_pair(&[0..1024, 1025..2048, 2048..3072].map(data)), None);
        assert_eq!(filled_pair(&[data(0..1024), zeros]), None);
    }
}
