//! One node's Mayfly server.
//!
//! The fronts (`client` for the shim, `fuse`) and staging call `fs`, the one file-system API. Below
//! it, `cache` acts for this node's programs, and `home` for the names, inodes and chunks that hash
//! to this node. `peer` carries calls between daemons, and `store` and `images` keep the state.

pub mod activity;
mod blocks;
mod cache;
mod client;
mod clock;
pub mod control;
mod counters;
mod dataset;
mod error;
mod fs;
mod fuse;
mod gate;
mod home;
mod images;
mod node;
mod peer;
mod placement;
pub mod process;
mod process_table;
mod raw;
mod room;
#[cfg(test)]
mod simulation;
pub mod staging;
mod store;
mod task;
pub mod typed;
mod wire;
