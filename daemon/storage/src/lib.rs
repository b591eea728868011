//! What one daemon keeps in scratch: records in the [`MetadataStore`](metadata::MetadataStore), and
//! the bytes of files in the [`ChunkStore`](chunks::ChunkStore), on a [`Device`](device::Device).

pub mod blocks;
pub mod chunks;
pub mod device;
pub mod metadata;
