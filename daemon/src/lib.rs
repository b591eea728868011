//! One node's Mayfly daemon: its parts put together, its two fronts, and its life as a process.
//!
//! | Module | Job |
//! |---|---|
//! | [`process`] | The daemon as a process, and its supervisor |
//! | [`control`] | Serves the command's requests on a Unix socket |
//! | `client`, `fuse` | The fronts for the shim and for FUSE. They only translate |
//! | [`activity`] | Counts what programs and transfers do |
//! | `node` | Builds the parts of the crates below |

pub mod activity;
mod client;
pub mod control;
mod fuse;
mod node;
pub mod process;
#[cfg(test)]
mod simulation;
