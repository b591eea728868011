//! The timeline: samples of a node's sums, taken only while they move.
//!
//! When there are too many, they are thinned and later ones are taken less often, so a job of any
//! length costs the same memory. Between two samples, the sums are taken to grow evenly.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;

const SAMPLES_MAX: usize = 1024;
const INTERVAL_MIN: Duration = Duration::from_millis(50);

/// A node's sums at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub read_bytes: f64,
    pub written_bytes: f64,
    pub staged_bytes: f64,
    pub operations: f64,
    pub waited_seconds: f64,
    /// A level, not a sum.
    pub stored_bytes: f64,
}

impl Sample {
    /// Joins two samples, field by field.
    pub fn zip(self, other: Sample, join: impl Fn(f64, f64) -> f64) -> Sample {
        Sample {
            read_bytes: join(self.read_bytes, other.read_bytes),
            written_bytes: join(self.written_bytes, other.written_bytes),
            staged_bytes: join(self.staged_bytes, other.staged_bytes),
            operations: join(self.operations, other.operations),
            waited_seconds: join(self.waited_seconds, other.waited_seconds),
            stored_bytes: join(self.stored_bytes, other.stored_bytes),
        }
    }
}

#[derive(Default)]
pub(super) struct Timeline {
    /// By the daemon's age.
    samples: RefCell<Vec<(Duration, Sample)>>,
    interval: Cell<Duration>,
    parked: Cell<bool>,
    wake: Notify,
}

impl Timeline {
    pub(super) fn stir(&self) {
        if self.parked.replace(false) {
            self.wake.notify_one();
        }
    }

    /// Takes samples, each with the daemon's age, for as long as the daemon lives.
    pub(super) async fn follow(&self, take: impl Fn() -> (Duration, Sample)) {
        let push = |(age, sample)| self.push(age, sample);
        push(take());
        loop {
            self.parked.set(true);
            self.wake.notified().await;
            let (age, sample) = take();
            self.push_pause(age, sample);
            loop {
                sleep(self.interval.get().max(INTERVAL_MIN)).await;
                if !push(take()) {
                    break;
                }
            }
        }
    }

    /// Adds a sample, and returns whether it differs from the last.
    pub(super) fn push(&self, age: Duration, sample: Sample) -> bool {
        let mut samples = self.samples.borrow_mut();
        if samples.len() >= SAMPLES_MAX {
            // The first and the last of each interval stay, so that a pause keeps its edges.
            self.interval.set(INTERVAL_MIN.max(age / (SAMPLES_MAX as u32 / 4)));
            let slot = |age: Duration| age.as_nanos() / self.interval.get().as_nanos();
            let groups = samples.chunk_by(|one, next| slot(one.0) == slot(next.0));
            *samples = groups.flat_map(|group| [group[0], group[group.len() - 1]]).collect();
        }
        let moved = samples.last().is_none_or(|(_, last)| *last != sample);
        samples.push((age, sample));
        moved
    }

    /// Ends a pause. What woke the daemon has happened just now; only reads, which the shim can
    /// serve alone, may have gone on all the while.
    fn push_pause(&self, age: Duration, now: Sample) {
        let before = self.at(age);
        self.push(age, Sample { read_bytes: now.read_bytes, ..before });
    }

    pub(super) fn at(&self, age: Duration) -> Sample {
        let samples = self.samples.borrow();
        let (before, after) = samples.split_at(samples.partition_point(|(taken, _)| *taken <= age));
        match (before.last(), after.first()) {
            (Some(&(from, first)), Some(&(to, second))) => {
                let share = (age - from).div_duration_f64(to - from);
                first.zip(second, |first, second| first + (second - first) * share)
            }
            (one, other) => one.or(other).map(|(_, sample)| *sample).unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(written_bytes: u64) -> Sample {
        Sample { written_bytes: written_bytes as f64, ..Sample::default() }
    }

    #[test]
    fn a_long_job_stays_small_and_keeps_its_pauses() {
        let timeline = Timeline::default();
        // It writes a byte a second, but for a pause from 1,000 s to 50,000 s.
        for second in (0..=1000).chain(50_000..=100_000) {
            let bytes = if second <= 1000 { second } else { second - 49_000 };
            timeline.push(Duration::from_secs(second), written(bytes));
            assert!(timeline.samples.borrow().len() <= SAMPLES_MAX);
        }
        for (second, bytes) in [(500, 500), (1500, 1000), (49_999, 1000), (200_000, 51_000)] {
            let found = timeline.at(Duration::from_secs(second)).written_bytes;
            assert_eq!(found.round(), f64::from(bytes), "at {second} s");
        }
    }
}
