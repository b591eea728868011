//! Following a client: where all processors are busy, the daemon moves to that of its main caller.
//!
//! A client that shares its processor sleeps during each call. A daemon on that processor runs in
//! the time that the client gives up, and wakes it with no interrupt between processors, which in
//! a virtual machine costs more than the call. The daemon is not bound there.

use std::cell::Cell;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::Pid;

/// A move costs a few calls' time, and is for nothing if the callers are on many processors.
const CALLS_IN_A_ROW: u32 = 32;

#[derive(Default)]
pub(super) struct Following {
    /// The processor of the latest callers, if they share it, and how many they were.
    streak: Cell<(Option<usize>, u32)>,
    /// How often this thread had given way to another, half way through the streak.
    preemptions: Cell<i64>,
}

impl Following {
    /// Notes a reply, and the processor of its caller if that one shares it.
    pub(super) fn note_reply(&self, crowded: Option<usize>) {
        let elsewhere = crowded.filter(|processor| sched_getcpu() != Ok(*processor));
        if let Some(processor) = self.count(elsewhere, preemptions) {
            // It is only a hint.
            _ = move_to(processor);
        }
    }

    /// Returns where to move. A daemon that has a processor to itself stays.
    fn count(&self, caller: Option<usize>, preemptions: impl Fn() -> i64) -> Option<usize> {
        let (latest, calls) = self.streak.get();
        let calls = if latest == caller { calls + 1 } else { 1 };
        self.streak.set((caller, calls % CALLS_IN_A_ROW));
        let processor = caller?;
        if calls == CALLS_IN_A_ROW / 2 {
            self.preemptions.set(preemptions());
        }
        let crowded = || preemptions() - self.preemptions.get() >= i64::from(CALLS_IN_A_ROW / 4);
        (calls == CALLS_IN_A_ROW && crowded()).then_some(processor)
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

    #[test]
    fn only_a_steady_caller_on_a_shared_processor_is_followed() {
        let moves = |caller: fn(u32) -> Option<usize>, preemptions_per_call: u32| {
            let following = Following::default();
            let count =
                |call| following.count(caller(call), || (call * preemptions_per_call).into());
            (0..2 * CALLS_IN_A_ROW).filter_map(count).collect::<Vec<_>>()
        };
        assert_eq!(moves(|_| Some(3), 1), [3, 3]);
        assert_eq!(moves(|_| Some(3), 0), [0; 0]);
        assert_eq!(moves(|_| None, 1), [0; 0]);
        assert_eq!(moves(|call| Some(call as usize / 30), 1), [0; 0]);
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
