//! Staging: copies between the file system and the world outside, spread over all daemons.
//!
//! The `pub` items need no daemon, so the command can refuse a mistake before it starts one.

mod credentials;
mod location;
mod outside;
mod preflight;
mod report;

pub use location::{Location, Options};
pub use preflight::{check_destination, check_source};
pub use report::{DrainStatus, Failure, Outcome, Progress, Status, Totals, human_bytes};

mod absent;
pub(crate) use absent::*;
