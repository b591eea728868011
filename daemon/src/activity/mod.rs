//! Activity: what this node's programs and transfers have done, for `status`, `top` and reports.
//!
//! All that is kept has a fixed size, and an idle daemon is never woken for it. What cannot be
//! counted goes into the [`log`].

mod latency;
pub mod log;
mod recorder;
mod sampler;
mod sums;
mod timeline;
mod transfers;

pub use latency::{Latency, Operation};
pub(crate) use recorder::Recorder;
pub(crate) use sampler::Sampler;
pub use sums::Activity;
pub use timeline::Sample;
pub use transfers::{TransferKind, TransferState, TransferStatus};
