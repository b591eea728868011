//! Following a client: where all processors are busy, the daemon shares one with its main caller.
//!
//! A client that shares its processor sleeps during each call. A daemon on that processor runs in
//! the time that the client gives up, and wakes it with no interrupt between processors, which in
//! a virtual machine costs more than the call. Neither is bound there.

use std::cell::Cell;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::Pid;

/// A move costs a few calls' time, and is for nothing if the callers are on many processors.
const CALLS_IN_A_ROW: u32 = 16;
/// It is also for nothing if the caller is bound elsewhere, so each try doubles that number.
const DOUBLINGS_MAX: u32 = 8;
/// Over this many calls the daemon sees whether its own processor is shared.
const CALLS_WATCHED: u32 = 8;
/// Enough for the kernel to notice an idle processor.
const CALLS_PER_VISIT: u32 = 64;

#[derive(Default)]
pub(super) struct Following {
    /// The other processor that the latest callers share, and how many they were.
    streak: Cell<(usize, u32)>,
    /// Moves since a caller was last met on the daemon's processor, other than on a visit.
    tries: Cell<u32>,
    visit: Cell<Option<Visit>>,
    /// How often this thread had given way to another, before the calls that are watched.
    preemptions: Cell<i64>,
}

/// A daemon that has a processor to itself makes that look busy by polling. So it stays with its
/// caller for a while: the kernel moves the caller to the idle processor, and the daemon follows.
#[derive(Clone, Copy)]
struct Visit {
    from: usize,
    calls_left: u32,
}

impl Following {
    /// Notes a reply, and the processor of its caller if that one shares it.
    pub(super) fn note_reply(&self, crowded: Option<usize>) {
        let here = crowded.and_then(|_| sched_getcpu().ok());
        match crowded.zip(here) {
            // A move is only a hint, and may fail.
            Some((caller, own)) => _ = self.destination(caller, own, preemptions).map(move_to),
            None => _ = (self.streak.take(), self.visit.take()),
        }
    }

    fn destination(
        &self,
        caller: usize,
        own: usize,
        preemptions: impl Fn() -> i64,
    ) -> Option<usize> {
        match self.visit.take() {
            Some(_) if caller != own => return Some(caller),
            Some(Visit { from, calls_left: 0 }) => return Some(from),
            Some(visit) => {
                self.visit.set(Some(Visit { calls_left: visit.calls_left - 1, ..visit }));
                return None;
            }
            None => {}
        }
        let (latest, calls) = self.streak.take();
        if caller == own {
            self.tries.set(0);
            return None;
        }
        let calls = if latest == caller { calls + 1 } else { 1 };
        let needed = CALLS_IN_A_ROW << self.tries.get();
        if calls == needed - CALLS_WATCHED {
            self.preemptions.set(preemptions());
        }
        if calls < needed {
            self.streak.set((caller, calls));
            return None;
        }
        self.tries.update(|tries| DOUBLINGS_MAX.min(tries + 1));
        if preemptions() - self.preemptions.get() < i64::from(CALLS_WATCHED / 2) {
            self.visit.set(Some(Visit { from: own, calls_left: CALLS_PER_VISIT }));
        }
        Some(caller)
    }
}

fn preemptions() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches())
}

/// Moves this thread to one of the processors that it may use, and leaves it free to move on.
fn move_to(processor: usize) -> nix::Result<()> {
    let thread = Pid::from_raw(0);
    let (allowed, mut only) = (sched_getaffinity(thread)?, CpuSet::new());
    if allowed.is_set(processor)? {
        only.set(processor)?;
        sched_setaffinity(thread, &only)?;
        sched_setaffinity(thread, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The moves of a daemon that starts on processor 0: at which call, and where to.
    fn moves(calls: u32, caller: fn(u32) -> usize, preemptions_per_call: i64) -> Vec<(u32, usize)> {
        let (following, mut own) = (Following::default(), 0);
        let step = |call: u32| {
            let preemptions = || i64::from(call) * preemptions_per_call;
            own = following.destination(caller(call), own, preemptions)?;
            Some((call, own))
        };
        (1..=calls).filter_map(step).collect()
    }

    #[test]
    fn a_daemon_on_a_shared_processor_joins_only_a_steady_caller() {
        assert_eq!(moves(500, |_| 3, 1), [(16, 3)]);
        assert_eq!(moves(500, |_| 0, 1), []);
        assert_eq!(moves(500, |call| 1 + call as usize / 15, 1), []);
    }

    #[test]
    fn a_lone_daemon_visits_until_its_caller_comes_over() {
        let caller = |call| if (30..100).contains(&call) { 0 } else { 3 };
        assert_eq!(moves(120, caller, 0), [(16, 3), (30, 0), (115, 3)]);
    }

    #[test]
    fn visits_to_a_caller_that_stays_grow_rare() {
        let moves = moves(20_000, |_| 3, 0);
        assert_eq!(moves[..4], [(16, 3), (81, 0), (113, 3), (178, 0)]);
        let stays = moves[1..].chunks_exact(2).map(|pair| pair[1].0 - pair[0].0);
        assert_eq!(Vec::from_iter(stays), [32, 64, 128, 256, 512, 1024, 2048, 4096, 4096, 4096]);
    }

    #[test]
    fn a_move_leaves_the_thread_its_processors() {
        let allowed = || sched_getaffinity(Pid::from_raw(0)).unwrap();
        let before = allowed();
        for processor in [sched_getcpu().unwrap(), CpuSet::count() - 1, usize::MAX] {
            _ = move_to(processor);
            assert_eq!(allowed(), before);
        }
    }
}
