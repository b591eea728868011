//! What staging needs to know of its daemon's configuration.

use std::path::PathBuf;
use std::time::Duration;

pub(crate) struct Settings {
    /// This node's own directory, for ledgers and for what must outlive a restart.
    pub scratch: PathBuf,
    /// The job's secret, under which S3 credentials are sealed.
    pub secret: [u8; 32],
    pub memory_bytes: u64,
    /// The longest that a call waits for a silent daemon.
    pub deadline: Duration,
    /// The same over this daemon's restarts, and different in another job.
    pub store_id: u64,
}
