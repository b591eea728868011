//! Loops that time their operations, and the order of the random ones.

use std::time::Instant;

use anyhow::Result;

/// Reading the clock costs a tenth of a stat on tmpfs, so only some operations are timed.
const TIMED_EVERY: u64 = 16;

pub(crate) fn scramble(number: u64) -> u64 {
    let number = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (number ^ number >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

pub(super) fn repeat(count: u64, mut operation: impl FnMut(u64) -> Result<()>) -> Result<Vec<f64>> {
    let mut latencies_us = Vec::new();
    for index in 0..count {
        let began = (index % TIMED_EVERY == 0 || count < 1024).then(Instant::now);
        operation(index)?;
        latencies_us.extend(began.map(|began| began.elapsed().as_secs_f64() * 1e6));
    }
    Ok(latencies_us)
}
