//! Devices: where file bytes lie, and the plain operations that move them.

mod file;
mod huge_pages;
mod interface;
mod local;

pub use file::{BackingFile, Operation};
pub use interface::{Chore, Device, DiskUsage, is_limit};
pub use local::LocalDevice;
