//! Names that a source did not have.
//!
//! A name may be away only for a moment: while it is replaced, or while the source is mounted
//! again. So a miss is believed for as long as the name has been missing already, up to a limit.
//! One that stays away costs the source few questions, and one that returns is soon seen.

use std::cell::RefCell;
use std::time::Duration;

use mayfly_protocol::Ino;
use rustc_hash::FxHashMap;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128_with_seed;

const BELIEF_MAX: Duration = Duration::from_secs(30);
/// When there are more, all are forgotten.
const NAMES_MAX: usize = 1 << 16;

/// When each name was first and last found missing.
#[derive(Default)]
pub(super) struct Misses(RefCell<FxHashMap<u128, (Instant, Instant)>>);

impl Misses {
    pub(super) fn is_missing(&self, dataset: Ino, path: &[u8]) -> bool {
        let misses = self.0.borrow();
        let miss = misses.get(&xxh3_128_with_seed(path, dataset.0));
        miss.is_some_and(|&(first, last)| last.elapsed() < BELIEF_MAX.min(last - first))
    }

    pub(crate) fn enter(&self, dataset: Ino, path: &[u8]) {
        let (mut misses, now) = (self.0.borrow_mut(), Instant::now());
        if misses.len() >= NAMES_MAX {
            misses.clear();
        }
        misses.entry(xxh3_128_with_seed(path, dataset.0)).or_insert((now, now)).1 = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_that_stays_away_is_seldom_asked_for_and_never_given_up() {
        let (misses, mut asked) = (Misses::default(), vec![]);
        for _ in 0..6000 {
            if !misses.is_missing(Ino::ROOT, b"name") {
                misses.enter(Ino::ROOT, b"name");
                asked.push(Instant::now());
            }
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        assert!(asked.len() < 32);
        for pair in asked[1..].windows(2) {
            assert!(pair[1] - pair[0] <= BELIEF_MAX.min(pair[0] - asked[0]));
        }
    }
}
