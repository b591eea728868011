//! How a chunk's owner applies a patch: to whole blocks that it has checked, which get new checksums.

use mayfly_protocol::Ino;

use super::chunks::Run;
use super::tenant::Tenant;
use crate::blocks::{self, BLOCK};
use crate::error::Result;
use crate::images::Patch;
use crate::node::Node;
use crate::peer::Expiry;
use crate::store::Side;

impl Node {
    /// Returns whether another writer had changed one of the patch's bytes.
    pub(super) async fn store_patch(
        &self,
        ino: Ino,
        offset: u64,
        patch: &Patch,
        expiry: &Expiry,
    ) -> Result<bool> {
        let range = offset..offset + patch.new.len() as u64;
        let (chunk, blocks) = blocks::locate(&range);
        let run = Run { ino, chunk, blocks };
        let read = || self.read_blocks(Side::Own, &run).map(|blocks| blocks.verified());
        let mut sound = read()?;
        if sound.is_none() {
            self.repair(&run).await?;
            expiry.check()?;
            sound = read()?;
        }
        let Some(sound) = sound else { return Err(self.report_rot(&run).await) };
        let mut bytes = Vec::from(sound);
        bytes.resize(run.blocks.len() * BLOCK, 0);
        let start = (offset - run.bytes().start) as usize;
        let place = start..start + patch.new.len();
        let collided = patch.apply(&mut bytes[place.clone()]);
        let sums: Vec<u32> = bytes.chunks(BLOCK).map(blocks::checksum).collect();
        self.note_stored(ino, &range);
        let write = |image: &std::fs::File| match self.is_mapper(ino) {
            true => patch.write_to(image, offset).map(drop),
            false => self.images.write_stored(ino, offset, &bytes[place]),
        };
        self.change_blocks(Side::Own, &run, self.sums(Side::Own, ino, chunk)?, &sums, write)?;
        Ok(collided)
    }
}
