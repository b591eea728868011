//! The site's limit on what this process reads from folders.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// A small file costs its servers about as much as this many bytes of a large one.
const FILE_BYTES_MIN: u64 = 16 << 10;

struct Pace {
    bytes_per_second: u64,
    /// When all that has been read is paid for.
    paid: Mutex<Instant>,
}

static PACE: OnceLock<Pace> = OnceLock::new();

pub fn limit_source_rate(bytes_per_second: u64) {
    _ = PACE.set(Pace { bytes_per_second, paid: Instant::now().into() });
}

/// Waits until reads of these sizes fit the limit.
pub(super) async fn pay(reads: impl IntoIterator<Item = u64>) {
    let Some(pace) = PACE.get() else { return };
    let bytes: u64 = reads.into_iter().map(|bytes| bytes.max(FILE_BYTES_MIN)).sum();
    let until = {
        let mut paid = pace.paid.lock().unwrap_or_else(PoisonError::into_inner);
        *paid = Instant::now().max(*paid)
            + Duration::from_secs_f64(bytes as f64 / pace.bytes_per_second as f64);
        *paid
    };
    sleep_until(until).await;
}
