//! How long operations take, in buckets whose bounds double.

use std::time::Duration;

use mayfly_base::Counter;
use serde::{Deserialize, Serialize};

/// The first bucket ends at 1 µs. The last begins at 33 s, and has no end.
const BUCKETS: usize = 27;
const FIRST_BOUND_SECONDS: f64 = 1e-6;

/// What programs ask of a daemon, in the kinds that reports tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Open,
    Stat,
    Read,
    Write,
    /// Closing or syncing a written file.
    Commit,
    List,
    /// Of a name or of attributes.
    Change,
    Lock,
    Other,
}

impl Operation {
    pub(super) const ALL: [Operation; 9] = {
        use Operation::*;
        [Open, Stat, Read, Write, Commit, List, Change, Lock, Other]
    };

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Default)]
pub(super) struct Histogram {
    buckets: [Counter; BUCKETS],
    total_ns: Counter,
}

impl Histogram {
    pub(super) fn add(&self, took: Duration, weight: u64) {
        let took_ns = took.as_nanos() as u64;
        let bucket = u64::BITS - (took_ns.saturating_sub(1) / 1000).leading_zeros();
        self.buckets[(bucket as usize).min(BUCKETS - 1)].add(weight);
        self.total_ns.add(took_ns * weight);
    }

    pub(super) fn latency(&self, count: u64) -> Latency {
        let total = Duration::from_nanos(self.total_ns.get());
        Latency::new(count, total.as_secs_f64(), self.buckets.iter().map(Counter::get).collect())
    }
}

/// The operations of one kind. The field names are a promise to users.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// It includes operations that had nothing to wait for, which the other fields leave out.
    pub count: u64,
    pub total_seconds: f64,
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<u64>,
}

impl Latency {
    fn new(count: u64, total_seconds: f64, mut buckets: Vec<u64>) -> Latency {
        while buckets.pop_if(|last| *last == 0).is_some() {}
        let [p50_seconds, p99_seconds] = [0.5, 0.99].map(|share| quantile(&buckets, share));
        Latency { count, total_seconds, p50_seconds, p99_seconds, buckets }
    }

    /// Each bucket's upper bound in seconds, with its count.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bound = |index| if index == BUCKETS - 1 { f64::INFINITY } else { bound_seconds(index) };
        (0..BUCKETS).map(move |index| (bound(index), self.bucket(index)))
    }

    /// Leaves only the figures that users are shown.
    pub fn forget_buckets(&mut self) {
        self.buckets.clear();
    }

    pub(super) fn plus(&self, other: &Latency) -> Latency {
        self.combine(other, u64::saturating_add, 1.0)
    }

    pub(super) fn combine(&self, other: &Latency, join: fn(u64, u64) -> u64, sign: f64) -> Latency {
        let buckets = (0..BUCKETS).map(|index| join(self.bucket(index), other.bucket(index)));
        let total_seconds = (self.total_seconds + sign * other.total_seconds).max(0.0);
        Latency::new(join(self.count, other.count), total_seconds, buckets.collect())
    }

    fn bucket(&self, index: usize) -> u64 {
        self.buckets.get(index).copied().unwrap_or(0)
    }
}

fn bound_seconds(index: usize) -> f64 {
    FIRST_BOUND_SECONDS * (1u64 << index) as f64
}

/// Takes the times within a bucket to be evenly spread.
fn quantile(buckets: &[u64], share: f64) -> Option<f64> {
    let mut rank = buckets.iter().sum::<u64>() as f64 * share;
    for (index, &count) in buckets.iter().enumerate().filter(|(_, count)| **count > 0) {
        if rank <= count as f64 {
            return Some(bound_seconds(index) / 2.0 * (1.0 + rank / count as f64));
        }
        rank -= count as f64;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_within_a_factor_of_two() {
        for micros in [1, 2, 3, 100, 1024, 1025, 7_000_000] {
            let histogram = Histogram::default();
            histogram.add(Duration::from_micros(micros), 98);
            histogram.add(Duration::from_secs(3600), 2);
            let latency = histogram.latency(100);
            let ratio = latency.p50_seconds.unwrap() / (micros as f64 * 1e-6);
            assert!((0.5..=2.0).contains(&ratio), "{micros} µs: {latency:?}");
            assert!(latency.p99_seconds.unwrap() > 30.0);
        }
    }

    #[test]
    fn a_difference_has_the_quantiles_of_what_was_added() {
        let histogram = Histogram::default();
        histogram.add(Duration::from_micros(2), 1000);
        let earlier = histogram.latency(1000);
        assert_eq!(earlier.combine(&earlier, u64::saturating_sub, -1.0).p50_seconds, None);
        histogram.add(Duration::from_millis(1), 10);
        let added = histogram.latency(1010).combine(&earlier, u64::saturating_sub, -1.0);
        assert_eq!(added.count, 10);
        assert!(added.p50_seconds.unwrap() > 0.0005);
    }
}
