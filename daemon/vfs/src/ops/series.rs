//! Reading ahead over names: a process that opens `7.jpg`, `8.jpg` and `9.jpg` finds the next ones
//! already here.
//!
//! The files are fetched a window at a time. The first name of each window is kept out of the
//! shared cache,
//! so that its open comes to the daemon and asks for the next window. A wrong guess costs one
//! lookup, and a series wastes no more of them than it has had opens.

use mayfly_protocol::Ino;

/// So many opens at even steps make a series.
const OPENS_MIN: u64 = 4;
const WINDOW_MAX: u64 = 16;
/// More digits might not fit a `u64`.
const DIGITS_MAX: usize = 18;

/// What one process has been opening.
#[derive(Default)]
pub struct Series {
    directory: Option<Ino>,
    /// The latest name.
    name: Vec<u8>,
    /// From one number to the next.
    step: u64,
    opens: u64,
    /// How many names after the latest one have been asked for.
    ahead: u64,
}

/// A name, split around one number in it.
struct Numbered<'a> {
    prefix: &'a [u8],
    number: u64,
    width: usize,
    suffix: &'a [u8],
}

impl<'a> Numbered<'a> {
    /// Splits `name` around the digits at or just before `place`.
    fn at(name: &'a [u8], place: usize) -> Option<Numbered<'a>> {
        let (before, after) = name.split_at(place);
        let start = place - before.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let end = place + after.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let digits =
            str::from_utf8(&name[start..end]).ok().filter(|text| text.len() <= DIGITS_MAX)?;
        let (prefix, suffix) = (&name[..start], &name[end..]);
        Some(Numbered { prefix, number: digits.parse().ok()?, width: digits.len(), suffix })
    }

    /// The later name and the distance to it, if the two differ in one number, which grows.
    fn after(earlier: &[u8], later: &'a [u8]) -> Option<(Numbered<'a>, u64)> {
        let place = earlier.iter().zip(later).take_while(|(left, right)| left == right).count();
        let (earlier, later) = (Numbered::at(earlier, place)?, Numbered::at(later, place)?);
        let distance = later.number.checked_sub(earlier.number).filter(|distance| *distance > 0)?;
        (earlier.suffix == later.suffix).then_some((later, distance))
    }

    fn plus(&self, distance: u64) -> Option<Vec<u8>> {
        let digits = format!("{:01$}", self.number.checked_add(distance)?, self.width);
        Some([self.prefix, digits.as_bytes(), self.suffix].concat())
    }
}

impl Series {
    /// Notes an open, and returns the names to fetch now.
    pub(super) fn note(&mut self, directory: Ino, name: &[u8]) -> Vec<Vec<u8>> {
        let same_directory = self.directory.replace(directory) == Some(directory);
        if same_directory && self.name == name {
            return Vec::new();
        }
        let next = Numbered::after(&self.name, name).filter(|_| same_directory);
        name.clone_into(&mut self.name);
        let (step, distance) = (self.step, next.as_ref().map_or(0, |(_, distance)| *distance));
        // The process has opened those in between without a word.
        let steps = distance.checked_div(step).filter(|steps| steps * step == distance);
        let steps = steps.filter(|steps| (1..=self.ahead + 1).contains(steps));
        let (Some(steps), Some((latest, _))) = (steps, next) else {
            (self.step, self.opens, self.ahead) = (distance, 2, 0);
            return Vec::new();
        };
        (self.opens, self.ahead) = (self.opens + steps, self.ahead.saturating_sub(steps));
        let window = (self.opens / 2).min(WINDOW_MAX);
        if self.opens < OPENS_MIN || self.ahead >= window {
            return Vec::new();
        }
        let wanted = self.ahead + 1..=self.ahead + window;
        self.ahead += window;
        wanted.map_while(|steps| latest.plus(steps.checked_mul(step)?)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Opens the names as the shim would. Returns how many had not been fetched, and what was
    /// fetched for nothing.
    fn read(names: impl Iterator<Item = String>) -> (u64, BTreeSet<Vec<u8>>) {
        let (mut series, mut misses) = (Series::default(), 0);
        let (mut fetched, mut withheld) = (BTreeSet::new(), BTreeSet::new());
        for name in names.map(String::into_bytes) {
            let present = fetched.remove(&name);
            misses += u64::from(!present);
            if !present || withheld.remove(&name) {
                let window = series.note(Ino::ROOT, &name);
                withheld.extend(window.first().cloned());
                fetched.extend(window);
            }
        }
        (misses, fetched)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(300))]

        #[test]
        fn only_the_first_of_a_series_are_waited_for(
            prefix in "([a-z0-9]{0,4}[._-])?",
            suffix in "([._-][a-z0-9]{0,4})?",
            width in 0..8usize,
            first in 0..1100u64,
            step in 1..20u64,
            count in 0..200u64,
        ) {
            let name = |index| format!("{prefix}{:0width$}{suffix}", first + index * step);
            let (misses, wasted) = read((0..count).map(name));
            prop_assert_eq!(misses, count.min(OPENS_MIN));
            prop_assert!(wasted.len() as u64 <= count.min(2 * WINDOW_MAX));
        }

        #[test]
        fn any_names_waste_no_more_than_their_number(
            names in proptest::collection::vec("[ab]?[0-9]{0,2}[xy]?|9{17,21}", 0..100),
        ) {
            let count = names.len();
            prop_assert!(read(names.into_iter()).1.len() <= count);
        }
    }

    #[test]
    fn a_shuffled_epoch_fetches_nothing_ahead() {
        let hash = |number: &u64| xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes());
        let mut order: Vec<u64> = (0..3000).collect();
        order.sort_by_key(hash);
        assert_eq!(read(order.iter().map(|number| format!("{number}.jpg"))), (3000, [].into()));
    }
}
