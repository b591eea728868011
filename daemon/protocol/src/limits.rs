//! Sizes and limits that both sides enforce.

/// The unit of placement: each chunk of a file lives on one daemon.
pub const CHUNK_BYTES: u64 = 1 << 20;
/// Neighbouring chunks that live on the same daemon, so that they can share a huge page.
pub const PAIR_BYTES: u64 = 2 * CHUNK_BYTES;
/// The unit of checksums, caching and holes.
pub const BLOCK_BYTES: u64 = 4096;
pub const BLOCKS_PER_CHUNK: usize = (CHUNK_BYTES / BLOCK_BYTES) as usize;
/// A file up to this size travels with the reply to its lookup.
pub const SMALL_FILE_BYTES_MAX: u64 = 256 << 10;

pub const NAME_BYTES_MAX: usize = 255;
/// The longest path or symbolic link target, without its terminating zero.
pub const PATH_BYTES_MAX: usize = 4095;
/// The largest file: what a backing file can be on ext4.
pub const FILE_BYTES_MAX: u64 = (1 << 44) - CHUNK_BYTES;
pub const XATTR_BYTES_MAX: usize = 1 << 16;
pub const SYMLINK_DEPTH_MAX: usize = 40;

pub const NODES_MAX: usize = 8192;
/// Processes that can use one daemon through the shim at a time.
pub const SESSIONS_MAX: usize = 4096;
