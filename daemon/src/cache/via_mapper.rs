//! How other nodes ask a file's mapper to commit, and write through its image.

use bytes::Bytes;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::file::File;
use super::write::Origin;
use crate::blocks;
use crate::error::Result;
use crate::home::{Content, Parcel, Piece};
use crate::node::Node;
use crate::peer::{Bulk, Call};
use crate::store::{Batch, Op};

impl Node {
    /// Has a file's mapper commit what is finished. Returns whether to look at the file again.
    pub(super) async fn consult_mapper(&self, file: &File) -> bool {
        let mapper = file.state().inode.mapper;
        match mapper {
            Some(mapper) => self.ask_mapper(file.ino, mapper).await,
            None => false,
        }
    }

    pub(super) async fn ask_mapper(&self, ino: Ino, mapper: Rank) -> bool {
        self.call(mapper, CheckMapping { ino }).await.is_ok()
    }

    pub(super) async fn write_via_mapper(
        &self,
        file: &File,
        mapper: Rank,
        pieces: Vec<Piece>,
    ) -> Result<()> {
        let mut parcel = Parcel::default();
        let end = pieces.iter().map(|piece| piece.range().end).max().unwrap_or(0);
        let is_scanned =
            |piece: &Piece| matches!(&piece.content, Content::Patch(patch) if patch.in_image);
        let commit = !pieces.iter().all(is_scanned);
        for piece in pieces {
            blocks::split(piece.range(), CHUNK_BYTES)
                .for_each(|part| parcel.add(piece.part(&part), true));
        }
        let write = WriteMapped { ino: file.ino, parcel, end, commit, append: None };
        let (_, exposed) = self.call(mapper, write).await?;
        if commit {
            file.state_mut().writes.note_unrefreshed(exposed.into_iter().chain([mapper]));
        }
        Ok(())
    }

    async fn commit_without_refresh(&self, file: &File) -> Result<()> {
        let _turn = file.shipping.lock().await;
        let _traffic = file.traffic.write().await;
        // Writes of this node's own may be among them.
        if let Some(exposed) = self.commit_shipped(file).await? {
            file.state_mut().writes.note_unrefreshed(exposed);
        }
        Ok(())
    }

    pub(super) async fn append_via_mapper(
        &self,
        op: Op,
        ino: Ino,
        mapper: Rank,
        bytes: Bytes,
    ) -> Result<u64> {
        let mut parcel = Parcel::default();
        let piece = Piece { offset: 0, content: Content::Data(bytes) };
        blocks::split(piece.range(), CHUNK_BYTES)
            .for_each(|part| parcel.add(piece.part(&part), true));
        Box::pin(self.call(
            mapper,
            WriteMapped { ino, parcel, end: piece.range().end, commit: true, append: Some(op) },
        ))
        .await
        .map(|(end, _)| end)
    }
}

/// Asks a mapper to commit the file's length, and to end the mapping if no writer is left.
/// The reply says whether the mapping goes on.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct CheckMapping {
    pub(super) ino: Ino,
}

impl Call for CheckMapping {
    type Reply = bool;

    async fn serve(self, node: &Node, _from: Rank) -> Result<bool> {
        let file = node.current(self.ino).await?;
        let mapped = node.check_mapping(&file).await?;
        node.flush(&file, true).await?;
        Ok(mapped)
    }
}

/// Has the mapper write for another node. The reply is the end of the bytes, and the nodes that the
/// caller has to refresh: one of them may have a page locked for a read that waits for this call.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct WriteMapped {
    ino: Ino,
    parcel: Parcel,
    end: u64,
    /// Not for the patches of a scan, which ends with a commit for all of them.
    commit: bool,
    /// The offsets count from the end of the file.
    append: Option<Op>,
}

impl Call for WriteMapped {
    type Reply = (u64, Vec<Rank>);

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let WriteMapped { ino, parcel, end, commit, append } = self;
        let pieces: Vec<Piece> = parcel.unpack()?.into_iter().map(|(piece, _)| piece).collect();
        let file = node.current(ino).await?;
        let gate = node.cache.mappings.enter(ino).await;
        let mut base = 0;
        if let Some(op) = append {
            if file.state().mapping().is_none() {
                node.end_mapping(&file).await?;
                drop(gate);
                let bytes: Vec<Bytes> = pieces.iter().filter_map(Piece::bytes).cloned().collect();
                return Ok((node.append_once(op, ino, bytes.concat().into()).await?, Vec::new()));
            }
            if let Some(end) = node.store.receipt(op)? {
                return Ok((end, Vec::new()));
            }
            node.follow_length(&file).await?;
            base = file.attr().size;
        }
        file.state_mut().writes.behind_page_cache = true;
        for piece in pieces.into_iter().chain([Piece { offset: end, content: Content::Zeros(0) }]) {
            node.queue_write(ino, Piece { offset: base + piece.offset, ..piece }, Origin::Daemon);
        }
        // A mapping that has just ended may send these on to the next mapper.
        let _gate = append.map(|_| gate);
        node.flush(&file, append.is_some()).await?;
        if commit && append.is_none() {
            node.commit_without_refresh(&file).await?;
        }
        node.check_writes(ino)?;
        if let Some(op) = append {
            node.store.commit(Batch::default().receipt(op, base + end))?;
        }
        // Another commit may have taken the bytes, or they may have gone on to the next mapper.
        let writes = &file.state().writes;
        let exposed = writes.last_exposed.iter().chain(writes.unrefreshed.iter().flatten());
        Ok((base + end, exposed.copied().collect()))
    }

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.parcel.bytes)
    }
}
