//! Staging: copies between the file system and sources or destinations, spread over all daemons.
//!
//! The `pub` items need no daemon, so the command can refuse a mistake before it starts one.

pub(crate) mod external;
mod handles;
mod instance_paths;
pub(crate) mod job;
mod location;
mod mount;
pub(crate) mod paths;
mod preflight;
mod report;
pub(crate) mod saved;
mod service;
mod settings;
mod stage_in;
mod wiring;
mod writeback;

pub use self::instance_paths::InstancePaths;
pub(crate) use self::job::{EndJob, PollJob};
pub(crate) use self::location::is_key_segment;
pub use self::location::{Location, Options};
pub use self::preflight::{Unreachable, check_destination, check_source};
pub use self::report::{
    DrainStatus, Failure, Outcome, Progress, Status, Totals, human_bytes, printable,
};
pub(crate) use self::service::Staging;
pub(crate) use self::stage_in::{FillChunks, StageDir, StageFiles, StageLinkedFile};
pub(crate) use self::wiring::{of, start, status};
pub(crate) use self::writeback::{
    ExportFile, FinishDrain, PollDrain, StartDrain, WaitForDrains, WriteRange, check_conflicts,
};
