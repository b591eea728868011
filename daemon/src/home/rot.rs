//! Rot: stored blocks that no longer match their checksums, and their repair from the second copy.

use super::chunks::{Fetch, Run};
use crate::blocks::{self, BLOCK, BlockSet};
use crate::error::Error;
use crate::error::Result;
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::Side;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK};
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use std::ops::Range;

impl Node {
    /// Takes from the second copy each block that is rotten here and matches its checksum there.
    pub(super) async fn repair(&self, run: &Run) -> Result<()> {
        if !self.has_mirror() {
            return Ok(());
        }
        let mut copy = self.call_mirror(self.rank(), Fetch(run.clone())).await?;
        let copy = copy.bytes.take_all()?;
        let mut mine = self.read_blocks(Side::Own, run)?;
        let bytes = mine.bytes.take_all()?;
        let image = self.images.open(Side::Own, run.ino)?;
        let length = image.metadata()?.len();
        for (index, (block, sum)) in bytes.chunks(BLOCK).zip(mine.sums).enumerate() {
            let good = copy.chunks(BLOCK).nth(index).unwrap_or(&[0; BLOCK]);
            if !blocks::matches(block, sum) && blocks::matches(good, sum) {
                let offset = run.bytes().start + (index * BLOCK) as u64;
                // The image must not outgrow the file for the sake of a last block's padding.
                let used = good.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                let kept = used.max(length.saturating_sub(offset).min(BLOCK_BYTES) as usize);
                self.images.write_stored(run.ino, offset, &good[..kept])?;
                tracing::warn!(
                    "repaired the block at {offset} of inode {} from its second copy",
                    run.ino
                );
            }
        }
        Ok(())
    }

    /// Logs that a run is rotten beyond repair, and returns the error for the program.
    pub(crate) async fn report_rot(&self, run: &Run) -> Error {
        let path = Box::pin(self.path_for_people(run.ino)).await;
        let Range { start, end } = run.bytes();
        let owner = self.placement.chunk(run.ino, run.chunk);
        let error = Error::io(format!(
            "{path:?}: bytes {start}..{end} on node {owner} do not match their checksums"
        ));
        tracing::error!("{error}");
        error
    }

    /// The blocks of a chunk that do not match their checksums, or cannot be read.
    pub(super) fn rotten_blocks(&self, side: Side, ino: Ino, chunk: u64) -> Result<BlockSet> {
        let sums = self.sums(side, ino, chunk)?;
        let run = Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK };
        let Ok(mut read) = self.read_blocks(side, &run) else { return Ok(sums.data()) };
        let bytes = read.bytes.take_all()?;
        let blocks = bytes.chunks(BLOCK).zip(read.sums).enumerate();
        Ok(blocks
            .filter(|(_, (block, sum))| !blocks::matches(block, *sum))
            .map(|(at, _)| at)
            .collect())
    }
}

/// Asks an owner to mend the rotten blocks of a run from the second copy.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Repair(pub(crate) Run);

impl Call for Repair {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        node.repair(&self.0).await
    }
}

/// Asks for the rotten blocks of a chunk.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FindRot {
    pub(super) ino: Ino,
    pub(super) chunk: u64,
}

impl Call for FindRot {
    type Reply = BlockSet;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<BlockSet> {
        node.rotten_blocks(Side::Own, self.ino, self.chunk)
    }

    fn serve_mirror(self, node: &Node) -> Result<BlockSet> {
        node.rotten_blocks(Side::Mirror, self.ino, self.chunk)
    }
}
