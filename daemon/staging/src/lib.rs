//! Staging: copies between the file system and sources or destinations, spread over all daemons.
//!
//! [`Staging`] puts the parts together: `stage_in`, `unpack`, `writeback`, `dataset`, and `buffer`,
//! which is made of the last two. A copy runs as a `job` on all daemons, and reaches the file system through `mount`, and a POSIX tree or S3
//! through `external`. Locations and the checks of `preflight` need no daemon, so the command can
//! refuse a mistake before it starts one.

mod buffer;
mod catch_up;
mod dataset;
mod external;
mod instance_paths;
mod job;
mod location;
mod mount;
mod paths;
mod preflight;
mod report;
mod saved;
mod service;
mod settings;
mod stage_in;
#[cfg(test)]
mod tests;
mod unpack;
mod writeback;

pub use self::dataset::ScrubDatasets;
pub use self::external::{
    PosixDir, blocking, limit_source_rate, print_keys, run_blocking_calls_inline,
};
pub use self::instance_paths::InstancePaths;
pub use self::location::{Location, Options};
pub use self::preflight::{Unreachable, check_destination, check_source};
pub use self::report::{
    Checkpoint, DrainStatus, Failure, Outcome, Progress, Status, Totals, human_bytes, printable,
    shown,
};
pub use self::service::Staging;
pub use self::settings::Settings;
