//! Names that a source did not have.
//!
//! A name may be away only for a moment: while it is replaced, or while the source is mounted
//! again. So a miss is believed for as long as the name has been missing already, up to a limit.
//! One that has been missing for minutes is no part of the dataset, and is not asked for again.

use std::cell::RefCell;
use std::time::Duration;

use mayfly_protocol::Ino;
use rustc_hash::FxHashMap;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128_with_seed;

const BELIEF_MAX: Duration = Duration::from_secs(30);
const SETTLED_AFTER: Duration = Duration::from_secs(600);
/// Longer than any job.
const FOR_GOOD: Duration = Duration::from_secs(1 << 30);
/// When there are more, all are forgotten.
const NAMES_MAX: usize = 1 << 16;

struct Miss {
    first: Instant,
    believed_until: Instant,
}

#[derive(Default)]
pub(super) struct Misses(RefCell<FxHashMap<u128, Miss>>);

impl Misses {
    /// How much longer the name counts as missing, if it does.
    pub(super) fn belief(&self, dataset: Ino, path: &[u8]) -> Option<Duration> {
        let until = self.0.borrow().get(&xxh3_128_with_seed(path, dataset.0))?.believed_until;
        Some(until - Instant::now()).filter(|left| !left.is_zero())
    }

    /// Enters what the source has just said, and returns how long that is believed. `unchanged`
    /// is the time since the name's folder last changed, if the source has folders.
    pub(super) fn enter(&self, dataset: Ino, path: &[u8], unchanged: Option<Duration>) -> Duration {
        self.update(dataset, path, |asked_for| match unchanged.unwrap_or(asked_for) {
            missing if missing >= SETTLED_AFTER => FOR_GOOD,
            missing => missing.max(asked_for).min(BELIEF_MAX),
        })
    }

    /// Enters what the name's owner has said.
    pub(super) fn believe(&self, dataset: Ino, path: &[u8], belief: Duration) {
        self.update(dataset, path, |_| belief);
    }

    fn update(&self, dataset: Ino, path: &[u8], belief: impl Fn(Duration) -> Duration) -> Duration {
        let (mut misses, now) = (self.0.borrow_mut(), Instant::now());
        if misses.len() >= NAMES_MAX {
            misses.clear();
        }
        let new = Miss { first: now, believed_until: now };
        let miss = misses.entry(xxh3_128_with_seed(path, dataset.0)).or_insert(new);
        let belief = belief(now - miss.first);
        miss.believed_until = now + belief;
        belief
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When the source is asked, if a program looks ten times a second for twenty minutes.
    async fn questions(unchanged: Option<Duration>) -> Vec<Duration> {
        let (misses, start, mut asked) = (Misses::default(), Instant::now(), vec![]);
        for _ in 0..12_000 {
            if misses.belief(Ino::ROOT, b"name").is_none() {
                misses.enter(Ino::ROOT, b"name", unchanged);
                asked.push(start.elapsed());
            }
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        asked
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_in_a_folder_that_keeps_changing_is_seldom_asked_for_and_never_given_up() {
        let asked = questions(Some(Duration::ZERO)).await;
        assert!((40..52).contains(&asked.len()));
        for pair in asked[1..].windows(2) {
            assert!(pair[1] - pair[0] <= BELIEF_MAX.min(pair[0]));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_that_has_long_been_missing_is_not_asked_for_again() {
        assert_eq!(questions(Some(SETTLED_AFTER)).await, [Duration::ZERO]);
        let last = *questions(None).await.last().unwrap();
        assert!((SETTLED_AFTER..=SETTLED_AFTER + BELIEF_MAX).contains(&last));
    }
}
