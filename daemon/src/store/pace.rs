//! The pace of the store's background threads.
//!
//! One that shares a processor with the daemon would keep it for milliseconds at a time, and every
//! node that calls would wait. So it yields often, unless that only feeds a thread that computes.

use crate::yielding::Yielding;

/// A few dozen microseconds of work.
const RECORDS_PER_TURN: usize = 16;

pub(super) fn giving_way<T>(records: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let yielding = Yielding::new();
    records.into_iter().zip(1usize..).map(move |(record, count)| {
        if count.is_multiple_of(RECORDS_PER_TURN) {
            yielding.yield_if_it_pays(yielding.now());
        }
        record
    })
}
