//! The pace of the store's background threads.
//!
//! One that shares a processor with the daemon would keep it for milliseconds at a time, and every
//! node that calls would wait. So it yields often, unless that only feeds a thread that computes.

use std::time::Instant;

use mayfly_protocol::Polling;

/// A few dozen microseconds of work.
const RECORDS_PER_TURN: usize = 16;
const SLOW_YIELD_US: u64 = 700;

pub(super) fn giving_way<T>(records: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let (polling, began) = (Polling::<SLOW_YIELD_US>::default(), Instant::now());
    records.into_iter().zip(1usize..).map(move |(record, count)| {
        if count.is_multiple_of(RECORDS_PER_TURN)
            && let now = began.elapsed()
            && polling.pays(now)
        {
            std::thread::yield_now();
            polling.note_yield(now, began.elapsed());
        }
        record
    })
}
