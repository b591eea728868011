//! Groups the files that arrive into checkpoints, and times each.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mayfly_base::clock::Stamp;

use crate::paths::components;
use crate::report::{Checkpoint, Totals, printable};

/// A file that is begun within this time of the last one's end is part of the same checkpoint.
const GAP: Duration = Duration::from_millis(500);
/// Less is a log or a marker.
const BYTES_MIN: u64 = 1 << 20;
/// A marker is smaller than the rest of its checkpoint by this factor at least.
const MARKER_SHARE: u64 = 256;
const REMEMBERED_MAX: usize = 64;

#[derive(Default)]
pub(crate) struct Checkpoints(VecDeque<Group>);

struct Group {
    /// What the paths of its files have in common.
    path: Vec<u8>,
    totals: Totals,
    writing: Range<Stamp>,
    arrived: Stamp,
}

impl Checkpoints {
    /// Files come in the order in which they were finished.
    pub(super) fn note(&mut self, path: &[u8], bytes: u64, writing: Range<Stamp>, arrived: Stamp) {
        match self.0.back_mut() {
            Some(last) if writing.start <= last.writing.end + GAP.as_nanos() as u64 => {
                // A marker elsewhere says nothing of where the checkpoint is.
                let is_marker =
                    |part: u64, rest: u64| part < BYTES_MIN && part < rest / MARKER_SHARE;
                if is_marker(last.totals.bytes, bytes) {
                    last.path = path.into();
                } else if !is_marker(bytes, last.totals.bytes) {
                    let shared =
                        components(&last.path).zip(components(path)).take_while(|(a, b)| a == b);
                    last.path = shared.map(|(name, _)| name).collect::<Vec<_>>().join(&b'/');
                }
                last.totals += Totals::file(bytes);
                last.writing =
                    last.writing.start.min(writing.start)..last.writing.end.max(writing.end);
                last.arrived = arrived;
            }
            _ => {
                self.0.pop_back_if(|last| last.totals.bytes < BYTES_MIN);
                self.0.push_back(Group {
                    path: path.into(),
                    totals: Totals::file(bytes),
                    writing,
                    arrived,
                });
                if self.0.len() > REMEMBERED_MAX {
                    self.0.pop_front();
                }
            }
        }
    }

    pub(super) fn latest(&self) -> Vec<Checkpoint> {
        let describe = |Group { path, totals, writing, arrived }: &Group| {
            let since_start =
                |end: Stamp| Duration::from_nanos(end.saturating_sub(writing.start)).as_secs_f64();
            Checkpoint {
                path: printable(path),
                saved: *totals,
                held_seconds: since_start(writing.end),
                arrived_seconds: since_start(*arrived),
            }
        };
        self.0.iter().filter(|group| group.totals.bytes >= BYTES_MIN).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_and_their_marker_are_one_checkpoint_and_a_lone_small_file_is_none() {
        const SECOND: Stamp = 1_000_000_000;
        let mut all = Checkpoints::default();
        all.note(b"config", 9, 0..SECOND, 2 * SECOND);
        all.note(b"step-1/a", BYTES_MIN, 10 * SECOND..12 * SECOND, 15 * SECOND);
        all.note(b"step-1/b", BYTES_MIN, 11 * SECOND..13 * SECOND, 16 * SECOND);
        all.note(b"latest", 6, 13 * SECOND..13 * SECOND, 17 * SECOND);
        all.note(b"metrics", 9, 20 * SECOND..21 * SECOND, 22 * SECOND);
        let [one] = &all.latest()[..] else { panic!("{:?}", all.latest()) };
        let found = (&one.path[..], one.saved.files, one.held_seconds, one.arrived_seconds);
        assert_eq!(found, ("step-1", 3, 3.0, 7.0));
    }
}
