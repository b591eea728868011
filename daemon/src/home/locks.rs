//! File locks. They live at the inode's home, in the journal, so they outlast a restart.
//!
//! Nobody reports that a holder has died: when a lock is in the way, the home asks the holder's
//! node, which asks its kernel. A lock on a silent node is never broken; whoever needs it gets
//! `EIO`.
//!
//! A mapping is memory that only one front of one node shares. Programs that need more announce
//! themselves with a read lock on one byte, which they hold while they store to the mapping, as
//! SQLite and LMDB do. While such a lock is held, every other front gets `EBUSY` for its `fcntl` locks.

use std::time::Duration;

use mayfly_protocol::{Errno, Ino, LockMode, LockRange, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Result, ensure};
use crate::node::Node;
use crate::peer::{Call, Expiry};
use crate::store::{Batch, Record, Side, Table};

/// How long a blocking request waits before the program gets a chance to be interrupted.
const WAIT: Duration = Duration::from_millis(100);
const LOCKS_PER_FILE_MAX: usize = 1 << 16;
/// Each time a file gains this many locks, those of dead holders are cleared out.
const PURGE_INTERVAL: usize = 256;

/// A lock's holder on its node.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LockOwner {
    /// A process on the shim. The start time tells it from a later one with the same id.
    Process { pid: i32, started: u64 },
    /// An open description on the shim, known by the byte that it has locked in the kernel.
    Description { token: i64, flock: bool },
    /// An owner in FUSE, which reports its own releases.
    Front { id: u64, flock: bool },
}

impl LockOwner {
    fn is_flock(self) -> bool {
        matches!(
            self,
            LockOwner::Description { flock: true, .. } | LockOwner::Front { flock: true, .. }
        )
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lock {
    pub(crate) rank: Rank,
    /// For an owner in FUSE: the life of the daemon, with which its locks end.
    pub(crate) incarnation: u32,
    pub(crate) owner: LockOwner,
    pub(crate) mode: LockMode,
    pub(crate) range: LockRange,
    pub(crate) pid: i32,
    /// Set by the home: the holder's front uses the file as shared memory.
    pub(crate) guards_memory: bool,
}

impl Lock {
    fn has_owner_of(&self, other: &Lock) -> bool {
        (self.rank, self.incarnation, self.owner) == (other.rank, other.incarnation, other.owner)
    }

    /// Whether both are `fcntl` or OFD locks of programs that see the same pages.
    fn has_front_of(&self, other: &Lock) -> bool {
        (self.rank, self.incarnation) == (other.rank, other.incarnation)
            && matches!(self.owner, LockOwner::Front { .. })
                == matches!(other.owner, LockOwner::Front { .. })
            && !self.owner.is_flock()
            && !other.owner.is_flock()
    }

    fn shuts_out(&self, wanted: &Lock) -> bool {
        self.guards_memory
            && wanted.mode != LockMode::Unlocked
            && !wanted.owner.is_flock()
            && !self.has_front_of(wanted)
    }

    fn blocks(&self, wanted: &Lock) -> bool {
        wanted.mode != LockMode::Unlocked
            && (self.mode == LockMode::Exclusive || wanted.mode == LockMode::Exclusive)
            && self.range.overlaps(wanted.range)
            && self.owner.is_flock() == wanted.owner.is_flock()
            && !self.has_owner_of(wanted)
    }
}

#[derive(Archive, Serialize, Deserialize, Default)]
struct Locks(Vec<Lock>);

impl Record for Locks {
    const TABLE: Table = Table::Locks;
}

impl Locks {
    /// As [`Locks::set`], and keeps track of shared memory. `stored`: a mapping has changed the file
    /// since the front's first lock. `is_memory` tells that from the name, before any store.
    fn grant(&mut self, new: Lock, stored: bool, is_memory: impl FnOnce() -> bool) -> bool {
        let is_first = !new.owner.is_flock() && !self.0.iter().any(|lock| lock.has_front_of(&new));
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
    fn set(&mut self, mut new: Lock) {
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

/// Asks whether a lock's holder on this node lives. If not, its writes are committed first.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct ProbeLock {
    pub(crate) ino: Ino,
    pub(crate) lock: Lock,
}

/// Wakes blocked requests when any lock on this home changes.
#[derive(Default)]
pub(super) struct Waiters(Notify);

impl Node {
    fn locks(&self, ino: Ino) -> Result<Locks> {
        Ok(self.store.get(Side::Own, ino.0, 0)?.unwrap_or_default())
    }

    fn change_locks(&self, ino: Ino, change: impl FnOnce(&mut Locks)) -> Result<usize> {
        let mut locks = self.locks(ino)?;
        let before = locks.0.clone();
        change(&mut locks);
        ensure(locks.0.len() <= LOCKS_PER_FILE_MAX, Errno::ENOLCK)?;
        if locks.0 != before {
            self.store.commit(Batch::default().set(
                Side::Own,
                ino.0,
                0,
                Some(&locks).filter(|locks| !locks.0.is_empty()),
            ))?;
            self.home.locks.0.notify_waiters();
        }
        Ok(locks.0.len())
    }

    /// SQLite takes a refusal for a passing state once it has its first lock on its `-shm` file, and
    /// then tries for ten seconds in each statement.
    fn is_named_as_memory(&self, ino: Ino) -> bool {
        let links = self.inode(Side::Own, ino).map(|inode| inode.links).unwrap_or_default();
        links.iter().any(|link| link.name.bytes.ends_with(b"-shm"))
    }

    /// Drops the locks of `lock`'s holder if it is dead. Returns whether it lives.
    async fn probe(&self, ino: Ino, lock: Lock) -> Result<bool> {
        let alive = self.call(lock.rank, ProbeLock { ino, lock }).await?;
        if !alive {
            self.change_locks(ino, |locks| locks.0.retain(|other| !other.has_owner_of(&lock)))?;
        }
        Ok(alive)
    }

    /// A living holder's lock that is in the way. `None` holds until the caller next awaits.
    async fn conflict(&self, ino: Ino, wanted: &Lock) -> Result<Option<Lock>> {
        let find = |Locks(locks)| {
            let guard = locks.iter().find(|lock| lock.shuts_out(wanted));
            guard.or_else(|| locks.iter().find(|lock| lock.blocks(wanted))).copied()
        };
        while let Some(lock) = find(self.locks(ino)?) {
            if self.probe(ino, lock).await? && self.locks(ino)?.0.contains(&lock) {
                if lock.shuts_out(wanted) {
                    let cause = format!(
                        "programs on node {} use inode {ino} as shared memory, which works only \
                         on one node and through one front",
                        lock.rank
                    );
                    return Err(Error::new(Errno::EBUSY, cause));
                }
                return Ok(Some(lock));
            }
        }
        Ok(None)
    }
}

/// Takes, changes or releases a lock; `EAGAIN` if another is in the way.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct SetLock {
    pub(crate) ino: Ino,
    pub(crate) lock: Lock,
    pub(crate) wait: bool,
    /// A mapping on the caller's node has changed the file since a reply last said "first".
    pub(crate) stored: bool,
    #[rkyv(with = Skip)]
    pub(crate) expiry: Expiry,
}

impl Call for SetLock {
    /// Whether it is an `fcntl` or OFD lock, and the first that the caller's front holds on the file.
    type Reply = bool;

    async fn serve(self, node: &Node, _from: Rank) -> Result<bool> {
        let SetLock { ino, lock, wait, stored, expiry } = self;
        let give_up = Instant::now() + WAIT;
        while node.conflict(ino, &lock).await?.is_some() {
            expiry.check()?;
            if lock.owner.is_flock() {
                // As on Linux, a conversion gives up the old lock, or two readers would deadlock.
                node.change_locks(ino, |locks| {
                    locks.set(Lock { mode: LockMode::Unlocked, ..lock })
                })?;
            }
            ensure(
                wait && timeout_at(give_up, node.home.locks.0.notified()).await.is_ok(),
                Errno::EAGAIN,
            )?;
        }
        expiry.check()?;
        let mut is_first = false;
        let count = node.change_locks(ino, |locks| {
            is_first = locks.grant(lock, stored, || node.is_named_as_memory(ino))
        })?;
        if count > 0 && count % PURGE_INTERVAL == 0 {
            futures::future::join_all(
                node.locks(ino)?.0.into_iter().map(|lock| node.probe(ino, lock)),
            )
            .await;
        }
        Ok(is_first)
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// Asks for a lock that is in the way of this one.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct TestLock {
    pub(crate) ino: Ino,
    pub(crate) lock: Lock,
}

impl Call for TestLock {
    type Reply = Option<Lock>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<Lock>> {
        node.conflict(self.ino, &self.lock).await
    }
}

#[cfg(test)]
mod tests {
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
                owner,
                mode,
                range,
                pid: 1,
                guards_memory: false,
            }
        })
    }

    proptest! {
        #![proptest_config(crate::simulation::seeded(500))]

        #[test]
        fn ranges_split_and_merge_as_a_table_of_bytes_does(wanted in proptest::collection::vec(lock(), 1..20)) {
            let (mut locks, mut table) = (Locks::default(), [[LockMode::Unlocked; BYTES as usize]; 2]);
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
