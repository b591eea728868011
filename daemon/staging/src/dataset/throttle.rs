//! Keeps the background load out of the job's way on one daemon.

use tokio::sync::{Mutex, Semaphore};

/// These leave most of the threads that wait on sources to the job.
const FILES_AT_ONCE: usize = 16;
const SOURCE_READS_AT_ONCE: usize = 16;

pub(super) struct Throttle {
    pub files: Semaphore,
    pub source_reads: Semaphore,
    turnstile: Mutex<()>,
}

impl Default for Throttle {
    fn default() -> Throttle {
        let [files, source_reads] = [FILES_AT_ONCE, SOURCE_READS_AT_ONCE].map(Semaphore::new);
        Throttle { files, source_reads, turnstile: Mutex::default() }
    }
}

impl Throttle {
    /// Lets one step through for each round of the daemon's scheduler, so that a call of the job
    /// waits for one step and not for all that are ready.
    pub(super) async fn give_way(&self) {
        let _turn = self.turnstile.lock().await;
        tokio::task::yield_now().await;
    }
}
