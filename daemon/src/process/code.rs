//! Puts a busy daemon's code in huge pages.
//!
//! A call runs a little of many functions, which lie on hundreds of small pages. After each turn of
//! another process the processor has to look those up again, which takes a tenth of a small call.

use std::time::Duration;

use crate::{clock, raw};

/// The copy takes milliseconds and memory, which a daemon with little to do should not spend.
const WORK_BEFORE_COPY: Duration = Duration::from_millis(250);

/// Returns whether it has begun the copy. Call it on the thread that serves.
pub(super) fn speed_up_if_busy() -> bool {
    if clock::thread_time() < WORK_BEFORE_COPY {
        return false;
    }
    // The parts that have not run yet may have to come from a slow file system.
    _ = std::thread::Builder::new().name("code".into()).spawn(|| {
        if let Err(error) = raw::move_code_to_huge_pages() {
            tracing::debug!("the code stays in small pages: {error}");
        }
    });
    true
}
