//! One node's Mayfly server.
//!
//! `docs/architecture.md` lists the modules from the top down. Each uses only those below it, and
//! declares as a trait whatever it needs from above.

pub mod activity;
mod blocks;
mod cache;
mod calls;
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
mod identity;
mod images;
mod node;
mod peer;
mod placement;
pub mod process;
pub mod process_table;
mod raw;
mod room;
#[cfg(test)]
mod simulation;
pub mod staging;
mod startup;
mod store;
mod task;
pub mod typed;
mod user;
mod wire;
mod yielding;
