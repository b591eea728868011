//! A count that parts can share.

use std::cell::Cell;

#[derive(Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.update(|count| count + amount);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.update(|count| count.saturating_sub(amount));
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }

    /// Counts one up, and returns the new value.
    pub fn next(&self) -> u64 {
        self.add(1);
        self.get()
    }
}
