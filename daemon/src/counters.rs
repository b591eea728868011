//! What this daemon has done since it started.

use std::cell::Cell;

#[derive(Default)]
pub(crate) struct Counter(Cell<u64>);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.update(|count| count + amount);
    }

    pub(crate) fn subtract(&self, amount: u64) {
        self.0.update(|count| count.saturating_sub(amount));
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.get()
    }

    /// Counts one up, and returns the new value.
    pub(crate) fn next(&self) -> u64 {
        self.add(1);
        self.get()
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    /// Calls on other daemons.
    pub(crate) calls_sent: Counter,
    /// Calls from other daemons.
    pub(crate) calls_served: Counter,
    /// File data in replies to other daemons.
    pub(crate) bulk_bytes_served: Counter,
    /// File data from other daemons, for this node's programs.
    pub(crate) fetched_bytes: Counter,
    /// Read from the sources of datasets.
    pub(crate) source_bytes: Counter,
}
