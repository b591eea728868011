//! What staging needs to know of its daemon.

use std::path::PathBuf;

pub struct Settings {
    /// This node's own directory, for ledgers and for what must outlive a restart.
    pub scratch: PathBuf,
    /// The job's secret, under which S3 credentials are sealed.
    pub secret: [u8; 32],
    /// The same over this daemon's restarts, and different in another job.
    pub store_id: u64,
    /// The job is over, and only what it has left in the pool is of interest.
    pub is_rescue: bool,
}
