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

#[derive(Default)]
pub(super) struct Following {
    /// The other processor that the latest callers share, and how many they were.
    streak: Cell<(usize, u32)>,
    /// Moves since a caller was last met on the daemon's processor.
    tries: Cell<u32>,
    /// How often this thread had given way to another, before the calls that are watched.
    preemptions: Cell<i64>,
}

#[derive(PartialEq, Eq, Debug)]
enum Move {
    /// The daemon's processor is shared too, so it loses nothing by going to the caller's.
    Join,
    /// The daemon has a processor to itself, but its polling makes that look busy. It leaves for
    /// as long as it takes to wake the caller, which the kernel then puts on the idle processor.
    Fetch,
}

impl Following {
    /// Runs `wake`, which gives a caller its reply. `crowded` is its processor, if it shares that.
    pub(super) fn reply(&self, crowded: Option<usize>, wake: impl FnOnce()) {
        let Some((caller, own)) = crowded.zip(sched_getcpu().ok()) else {
            self.streak.take();
            return wake();
        };
        let chosen = self.choose(caller, own, preemptions);
        // A move is only a hint, and may fail.
        if chosen.is_some() {
            _ = move_to(caller);
        }
        wake();
        if chosen == Some(Move::Fetch) {
            _ = move_to(own);
        }
    }

    fn choose(&self, caller: usize, own: usize, preemptions: impl Fn() -> i64) -> Option<Move> {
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
        let shared = preemptions() - self.preemptions.get() >= i64::from(CALLS_WATCHED / 2);
        Some(if shared { Move::Join } else { Move::Fetch })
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

    /// The moves of a daemon on processor 0, each with the number of its call.
    fn moves(calls: u32, caller: fn(u32) -> usize, preemptions_per_call: i64) -> Vec<(u32, Move)> {
        let following = Following::default();
        let choose = |call: u32| {
            let preemptions = || i64::from(call) * preemptions_per_call;
            Some(call).zip(following.choose(caller(call), 0, preemptions))
        };
        (1..=calls).filter_map(choose).collect()
    }

    #[test]
    fn only_a_steady_caller_elsewhere_is_joined_or_fetched() {
        assert_eq!(moves(40, |_| 3, 1), [(16, Move::Join)]);
        assert_eq!(moves(40, |_| 3, 0), [(16, Move::Fetch)]);
        assert_eq!(moves(100, |_| 0, 1), []);
        assert_eq!(moves(100, |call| 1 + call as usize / 15, 1), []);
    }

    #[test]
    fn tries_grow_rare_until_the_caller_is_met() {
        let calls = |moves: Vec<(u32, Move)>| Vec::from_iter(moves.iter().map(|(call, _)| *call));
        assert_eq!(
            calls(moves(13_000, |_| 3, 0)),
            [16, 48, 112, 240, 496, 1008, 2032, 4080, 8176, 12_272]
        );
        assert_eq!(calls(moves(120, |call| usize::from(call != 100), 0)), [16, 48, 116]);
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
