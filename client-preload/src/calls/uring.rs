//! io_uring. The shim reads each request as it is submitted, so a ring costs only the files it
//! uses.
//!
//! A request for the mount is carried out at once, like any other call, and the kernel gets one in
//! its place that only reports the result. Where the kernel must do the work, as in a chain with a
//! socket or on a registered file, that one descriptor is exposed. Every descriptor is exposed only
//! in a process that submits to a ring whose queue the shim cannot read.

use core::ops::Range;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::ring_request::{self, Done, Make, RingRequest};
use crate::files::pins;
use crate::paths::route::Outcome;
use crate::process::rings::{self, Parameters, Ring, SETUP_IOPOLL, SETUP_SQ_AFF, SETUP_SQPOLL};
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory;

const ENTER_SQ_WAKEUP: usize = 1 << 1;
const ENTER_REGISTERED_RING: usize = 1 << 4;
const REGISTER_FILES: u32 = 2;
const REGISTER_FILES_UPDATE: u32 = 6;
const REGISTER_FILES2: u32 = 13;
const REGISTER_FILES_UPDATE2: u32 = 14;
const REGISTER_RING_FDS: u32 = 20;
const REGISTER_RESIZE_RINGS: u32 = 33;
const REGISTER_USE_REGISTERED_RING: u32 = 1 << 31;

/// `io_uring_setup`. A polling thread would take requests unseen, so the ring gets none.
pub(crate) fn set_up(call: &Call) -> Outcome {
    let address = call.args[1];
    let Ok(given) = memory::load::<Parameters>(address) else { return Outcome::Pass };
    let Some(ring) = rings::claim(given.flags) else {
        let exposed =
            if given.flags & SETUP_SQPOLL == 0 { Ok(()) } else { pins::expose_everything() };
        return exposed.map_or_else(|error| Outcome::Served(Err(error)), |()| Outcome::Pass);
    };
    let mut made = given;
    if given.flags & SETUP_SQPOLL != 0 {
        made.flags &= !(SETUP_SQPOLL | SETUP_SQ_AFF);
    }
    // SAFETY: the kernel fills the structure, and acts as the program asked.
    let result = unsafe { sys!(SYS_io_uring_setup, call.args[0], &raw mut made) };
    made.flags = given.flags;
    match result {
        Ok(ring_number) => ring.begin(ring_number, &made),
        Err(_) => ring.forget(),
    }
    Outcome::Native(result.and_then(|number| memory::store(address, made).map(|()| number)))
}

fn find(number: usize, is_registered: bool) -> Option<&'static Ring> {
    if is_registered {
        rings::with_index(number as u32)
    } else {
        rings::with_descriptor(number as i32)
    }
}

/// `io_uring_register`.
pub(crate) fn register(call: &Call) -> Outcome {
    let (operation, address, count) = (call.args[1] as u32, call.args[2], call.args[3] as u32);
    let word = |place: usize| memory::load::<usize>(address + place).unwrap_or(0);
    let half = |place: usize| memory::load::<u32>(address + place).unwrap_or(0);
    let exposed = match operation & !REGISTER_USE_REGISTERED_RING {
        REGISTER_FILES => ring_request::expose_listed(address, count),
        REGISTER_FILES_UPDATE => ring_request::expose_listed(word(8), count),
        REGISTER_FILES2 => ring_request::expose_listed(word(16), half(0)),
        REGISTER_FILES_UPDATE2 => ring_request::expose_listed(word(8), half(24)),
        REGISTER_RING_FDS => {
            return Outcome::Native(kernel::run(call).inspect(|registered| {
                for entry in (0..*registered).map(|index| index * 16) {
                    find(word(entry + 8), false).inspect(|ring| ring.note_registered(half(entry)));
                }
            }));
        }
        REGISTER_RESIZE_RINGS => {
            find(call.args[0], operation & REGISTER_USE_REGISTERED_RING != 0).map(Ring::forget);
            Ok(())
        }
        _ => Ok(()),
    };
    exposed.map_or_else(|error| Outcome::Served(Err(error)), |()| Outcome::Pass)
}

/// `io_uring_enter`.
pub(crate) fn enter(call: &Call, make: Make) -> Outcome {
    let (asked, flags) = (call.args[1] as u32, call.args[3]);
    let wakes = flags & ENTER_SQ_WAKEUP != 0;
    if asked == 0 && !wakes {
        return Outcome::Pass;
    }
    let ring =
        find(call.args[0], flags & ENTER_REGISTERED_RING != 0).filter(|ring| ring.is_mapped());
    let Some((ring, (head, pending))) = ring.and_then(|ring| Some((ring, ring.pending().ok()?)))
    else {
        return enter_unread(call, wakes);
    };
    let mut submission = Submission { call, make, ring, head, submitted: 0 };
    if ring.has(SETUP_SQPOLL) {
        let taken = submission.serve(pending).and_then(|_| submission.submit_up_to(pending));
        return Outcome::Native(taken.and_then(|_| only_wait(call)));
    }
    let goes_on = submission.serve(pending.min(asked));
    let submitted = submission.submitted;
    if goes_on == Ok(true) && submitted == 0 {
        return Outcome::Pass;
    }
    let mut rest = *call;
    rest.args[1] = (asked - submitted) as usize;
    Outcome::Native(
        match goes_on.and_then(|goes_on| if goes_on { kernel::run(&rest) } else { Ok(0) }) {
            Err(_) if submitted > 0 => Ok(submitted as usize),
            result => result.map(|more| submitted as usize + more),
        },
    )
}

/// Does the rest of a call whose requests have been taken, as a polling thread would have.
fn only_wait(call: &Call) -> Result<usize> {
    let mut rest = *call;
    rest.args[1] = 0;
    let asked = call.args[1] as u32 as usize;
    kernel::run(&rest)
        .map(|_| asked)
        .or_else(|error| if asked > 0 { Ok(asked) } else { Err(error) })
}

/// The ring may be one of those that got no polling thread, under another number.
fn enter_unread(call: &Call, wakes: bool) -> Outcome {
    if let Err(error) = pins::expose_everything() {
        return Outcome::Served(Err(error));
    }
    if wakes {
        let flags = call.args[3] & ENTER_REGISTERED_RING;
        // SAFETY: the program has asked for all of its requests to be taken.
        let _ = unsafe { sys!(SYS_io_uring_enter, call.args[0], i32::MAX, 0, flags) };
        return Outcome::Native(only_wait(call));
    }
    Outcome::Pass
}

/// The requests of one call, by their index.
struct Submission<'a> {
    call: &'a Call,
    make: Make,
    ring: &'a Ring,
    head: u32,
    submitted: u32,
}

impl Submission<'_> {
    fn request(&self, index: u32) -> Option<(usize, RingRequest)> {
        let address = self.ring.request_at(self.head.wrapping_add(index))?;
        Some((address, memory::load(address).ok()?))
    }

    /// Returns false if the kernel has stopped taking requests.
    fn serve(&mut self, count: u32) -> Result<bool> {
        let mut start = 0;
        while start < count {
            let is_last = |index: &u32| self.request(*index).is_none_or(|(_, it)| !it.is_linked());
            let chain = start..(start..count).find(is_last).map_or(count, |last| last + 1);
            start = chain.end;
            let is_ours =
                |index| self.request(index).is_some_and(|(_, it)| it.can_be_carried_out());
            if self.ring.has(SETUP_IOPOLL) || !chain.clone().all(is_ours) {
                self.prepare(chain)?;
            } else if !self.submit_up_to(chain.start)? || !self.carry_out(chain)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn prepare(&self, chain: Range<u32>) -> Result<()> {
        for (address, request) in chain.filter_map(|index| self.request(index)) {
            if let Err(error) = request.prepare() {
                memory::store(address, request.failing(error, self.ring.can_report_any_result()))?;
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, chain: Range<u32>) -> Result<bool> {
        let mut is_cancelled = false;
        for index in chain {
            let (address, request) = self.request(index).ok_or(Errno::EFAULT)?;
            // First, since a request that has been carried out must not be left in the queue.
            let null = kernel::open(c"/dev/null", libc::O_WRONLY).or(Err(Errno::EAGAIN))?;
            let done = match is_cancelled {
                true => Done::with(Err(Errno(libc::ECANCELED))),
                false => request.carry_out(self.make),
            };
            is_cancelled |= done.fell_short && request.cancels_next_if_short();
            memory::store(address, request.echo(done, &null, self.ring.can_report_any_result()))?;
            let taken = self.submit_up_to(index + 1);
            // Some programs fill a request once, and submit it many times.
            memory::store(address, request)?;
            if !taken? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn submit_up_to(&mut self, end: u32) -> Result<bool> {
        while self.submitted < end {
            let (ring, flags) = (self.call.args[0], self.call.args[3] & ENTER_REGISTERED_RING);
            // SAFETY: the program has asked for these requests to be taken.
            let taken = unsafe { sys!(SYS_io_uring_enter, ring, end - self.submitted, 0, flags) }?;
            self.submitted += taken as u32;
            // The kernel stops at a bad request, where a polling thread goes on.
            if taken == 0 || !self.ring.has(SETUP_SQPOLL) {
                break;
            }
        }
        Ok(self.submitted == end)
    }
}
