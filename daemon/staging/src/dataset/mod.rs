//! Datasets: read-only views of a source, loaded as they are used.
//!
//! A dataset covers an empty directory or file, as a mount does. Below that, nothing is a record
//! of a server: whatever a daemon holds of a dataset is a cache, which needs no recall since the
//! dataset never changes. Each name, listing and chunk has an *owner*, by the hash of its path.
//! Only the owner asks the source, so the job asks once. If the owner is down, any daemon does.

mod attach;
mod catalog;
mod chunks;
mod item;
mod listing;
mod meter;
mod misses;
mod preload;
mod source;
mod throttle;
mod versions;

pub(crate) use self::attach::Datasets;
pub use self::chunks::ScrubDatasets;
pub(crate) use self::source::{Dataset, DatasetSpec};
