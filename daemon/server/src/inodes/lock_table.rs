//! The locks on one file, and which are in each other's way.
//!
//! A mapping is memory that only one front of one node shares. Programs that need more announce
//! themselves with a read lock on one byte, which they hold while they store to the mapping, as
//! SQLite and LMDB do. While such a lock is held, every other front gets `EBUSY` for its `fcntl` locks.

use mayfly_cluster::Tenure;
use mayfly_protocol::{LockMode, LockRange};
use mayfly_storage::metadata::{Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Lock, LockOwner};

impl Lock {
    pub(super) fn node(&self) -> Tenure {
        Tenure { rank: self.rank, since: self.since }
    }

    pub(super) fn is_flock(&self) -> bool {
        matches!(
            self.owner,
            LockOwner::Description { flock: true, .. } | LockOwner::Front { flock: true, .. }
        )
    }

    pub(super) fn has_owner_of(&self, other: &Lock) -> bool {
        (self.node(), self.incarnation, self.owner)
            == (other.node(), other.incarnation, other.owner)
    }

    /// Whether both are `fcntl` or OFD locks of programs that see the same pages.
    fn has_front_of(&self, other: &Lock) -> bool {
        (self.node(), self.incarnation) == (other.node(), other.incarnation)
            && matches!(self.owner, LockOwner::Front { .. })
                == matches!(other.owner, LockOwner::Front { .. })
            && !self.is_flock()
            && !other.is_flock()
    }

    pub(super) fn shuts_out(&self, wanted: &Lock) -> bool {
        self.guards_memory
            && wanted.mode != LockMode::Unlocked
            && !wanted.is_flock()
            && !self.has_front_of(wanted)
    }

    fn blocks(&self, wanted: &Lock) -> bool {
        wanted.mode != LockMode::Unlocked
            && (self.mode == LockMode::Exclusive || wanted.mode == LockMode::Exclusive)
            && self.range.overlaps(wanted.range)
            && self.is_flock() == wanted.is_flock()
            && !self.has_owner_of(wanted)
    }
}

#[derive(Archive, Serialize, Deserialize, Default)]
pub(super) struct LockTable(pub(super) Vec<Lock>);

impl Record for LockTable {
    const TABLE: Table = Table::Locks;
}

impl LockTable {
    pub(super) fn obstacle(&self, wanted: &Lock) -> Option<Lock> {
        let guard = self.0.iter().find(|lock| lock.shuts_out(wanted));
        guard.or_else(|| self.0.iter().find(|lock| lock.blocks(wanted))).copied()
    }

    /// As [`LockTable::set`], and keeps track of shared memory. `stored`: a mapping has changed the file
    /// since the front's first lock. `is_memory` tells that from the name, before any store.
    pub(super) fn grant(
        &mut self,
        new: Lock,
        stored: bool,
        is_memory: impl FnOnce() -> bool,
    ) -> bool {
        let is_first = !new.is_flock() && !self.0.iter().any(|lock| lock.has_front_of(&new));
        let guard = self.0.iter().find(|lock| lock.guards_memory).copied();
        self.set(new);
        let is_reader = |lock: &Lock| lock.has_front_of(&new) && lock.mode == LockMode::Shared;
        let guards = match guard {
            Some(guard) => guard.has_front_of(&new),
            None => {
                self.0.iter().any(|lock| is_reader(lock) && lock.range.first == lock.range.last)
                    && (stored && !is_first || is_memory())
            }
        };
        self.0
            .iter_mut()
            .filter(|lock| is_reader(lock))
            .for_each(|lock| lock.guards_memory = guards);
        is_first
    }

    /// Replaces what the owner has in the range, splitting and merging as `fcntl` does.
    pub(super) fn set(&mut self, mut new: Lock) {
        let LockRange { first, last } = new.range;
        let touching = LockRange { first: first.saturating_sub(1), last: last.saturating_add(1) };
        let own: Vec<Lock> = self
            .0
            .extract_if(.., |lock| lock.has_owner_of(&new) && lock.range.overlaps(touching))
            .collect();
        for lock in own {
            if lock.mode == new.mode {
                new.range = LockRange {
                    first: new.range.first.min(lock.range.first),
                    last: new.range.last.max(lock.range.last),
                };
                continue;
            }
            if lock.range.first < first {
                self.0.push(Lock {
                    range: LockRange { last: lock.range.last.min(first - 1), ..lock.range },
                    ..lock
                });
            }
            if lock.range.last > last {
                self.0.push(Lock {
                    range: LockRange { first: lock.range.first.max(last + 1), ..lock.range },
                    ..lock
                });
            }
        }
        self.0.extend(Some(new).filter(|new| new.mode != LockMode::Unlocked));
    }
}

#[cfg(test)]
mod tests {
    use mayfly_protocol::Rank;
    use proptest::prelude::*;

    use super::*;

    const BYTES: u64 = 12;

    fn lock() -> impl Strategy<Value = Lock> {
        let mode = proptest::sample::select(vec![
            LockMode::Shared,
            LockMode::Exclusive,
            LockMode::Unlocked,
        ]);
        (0..2u16, mode, 0..BYTES, 0..BYTES).prop_map(|(rank, mode, one, other)| {
            let range = LockRange { first: one.min(other), last: one.max(other) };
            let owner = LockOwner::Process { pid: 1, started: 1 };
            Lock {
                rank: Rank(rank),
                incarnation: 0,
                since: Default::default(),
                owner,
                mode,
                range,
                pid: 1,
                guards_memory: false,
            }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(500))]

        #[test]
        fn ranges_split_and_merge_as_a_table_of_bytes_does(wanted in proptest::collection::vec(lock(), 1..20)) {
            let (mut locks, mut table) = (LockTable::default(), [[LockMode::Unlocked; BYTES as usize]; 2]);
            for lock in wanted {
                let bytes = lock.range.first as usize..=lock.range.last as usize;
                let clash = |held: &LockMode| {
                    let modes = [*held, lock.mode];
                    modes.contains(&LockMode::Exclusive) && !modes.contains(&LockMode::Unlocked)
                };
                let blocked = table[1 - lock.rank.index()][bytes.clone()].iter().any(clash);
                prop_assert_eq!(locks.0.iter().any(|held| held.blocks(&lock)), blocked);
                if blocked {
                    continue;
                }
                locks.set(lock);
                table[lock.rank.index()][bytes].fill(lock.mode);
                let mut own: Vec<&Lock> = locks.0.iter().filter(|held| held.has_owner_of(&lock)).collect();
                own.sort_by_key(|held| held.range.first);
                let found = own.iter().map(|held| (held.range.first, held.range.last, held.mode));
                let mut end = 0;
                let runs = table[lock.rank.index()].chunk_by(|one, next| one == next).map(|run| {
                    end += run.len() as u64;
                    (end - run.len() as u64, end - 1, run[0])
                });
                prop_assert!(found.eq(runs.filter(|run| run.2 != LockMode::Unlocked)));
            }
        }
    }
}
