//! A keeper's life between the start of its daemons and their end.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_daemon::process::{self, Change, Supervisor};

use super::{Event, Keeper};
use crate::footprint::Footprint;
use crate::instance::Instance;
use crate::job_watch::JobWatch;
use crate::orders::{Order, Wish};
use crate::plan::Layout;
use crate::{lifecycle, slurm};

const LAST_WORD_PATIENCE: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Keeper {
    /// Returns when the instance is to go from this machine, with what went wrong in stage-out.
    pub(super) fn serve(&mut self, instance: &Instance, footprint: &mut Footprint) -> Result<()> {
        let is_step = matches!(self.plan.layout, Layout::Step { .. });
        // Whether to stay up after a failed stage-out, so that the user can try again.
        let mut may_stay = false;
        let mut job = self.plan.job.as_ref().map(|_| JobWatch::default());
        loop {
            let event = self.events.recv_timeout(CHECK_INTERVAL);
            if let Err(error) = footprint.tend() {
                tracing::error!("cannot put back {}: {error:#}", self.plan.folder.display());
            }
            let Ok(event) = event else {
                if job.as_mut().is_some_and(|job| job.epilog_is_overdue(instance)) {
                    self.leave(instance, Duration::ZERO);
                }
                continue;
            };
            match event {
                // Only the command that has started a rescue knows what is to be done in it.
                Event::LauncherGone if self.plan.is_rescue() => return Ok(()),
                Event::Signal(it) if self.plan.is_rescue() && it.asks_to_end() => return Ok(()),
                Event::Signal(_) if self.plan.is_rescue() => {}
                Event::Order(Order::Release) => {
                    self.released = true;
                    for node in instance.local_nodes() {
                        let _ = process::release(&node.folder);
                    }
                }
                Event::Order(Order::Open { hosts, trouble, stage_in_deadline }) => {
                    let instance = instance.clone();
                    self.opening = Some(thread::spawn(move || {
                        lifecycle::open_job(&instance, &hosts, trouble, stage_in_deadline);
                    }));
                }
                Event::Order(Order::End(wish)) if !self.leaving => {
                    grant(instance, wish);
                    return Ok(());
                }
                Event::Daemon(_, Change::Stopped) if !self.leaving => return Ok(()),
                Event::Daemon(_, Change::Stopped) => return self.await_last_word(),
                Event::Daemon(rank, Change::Lost(reason)) => {
                    tracing::error!(rank, "down: {reason}")
                }
                Event::Hung => {
                    tracing::error!("the daemon does not answer");
                    self.daemons.iter().for_each(Supervisor::restart);
                }
                Event::LauncherGone if !self.released => self.leave(instance, Duration::ZERO),
                Event::Wish(wish, wisher) => {
                    may_stay = false;
                    if self.hear(instance, wish, wisher) {
                        return Ok(());
                    }
                }
                Event::Signal(received)
                    if is_step && (received.asks_to_end() || received.is_warning()) =>
                {
                    save(instance, received.asks_to_end());
                    if self.released && received.asks_to_end() {
                        self.leave(instance, slurm::step::grace());
                    }
                }
                Event::Signal(received) if self.released && received.asks_to_end() => {
                    may_stay = job.is_none();
                    self.leave(instance, Duration::ZERO);
                }
                Event::Left(Err(error)) if may_stay => {
                    tracing::error!("{error:#}; staying up until `mayfly down`");
                    self.leaving = false;
                }
                Event::Left(left) => return left,
                _ => {}
            }
        }
    }

    /// Returns whether the instance is to go at once.
    fn hear(&mut self, instance: &Instance, wish: Wish, wisher: UnixStream) -> bool {
        self.wishers.push(wisher);
        match wish {
            Wish::Leave => self.leave(instance, Duration::ZERO),
            Wish::Stop | Wish::Discard => grant(instance, wish),
        }
        wish != Wish::Leave
    }

    /// The leader has stopped the daemons. If that was this keeper, its verdict follows at once.
    fn await_last_word(&self) -> Result<()> {
        let mut events = std::iter::from_fn(|| self.events.recv_timeout(LAST_WORD_PATIENCE).ok());
        let left =
            events.find_map(|event| if let Event::Left(left) = event { Some(left) } else { None });
        left.unwrap_or(Ok(()))
    }

    /// Starts to leave, once this machine's programs have ended or `grace` has passed.
    fn leave(&mut self, instance: &Instance, grace: Duration) {
        if !std::mem::replace(&mut self.leaving, true) {
            let (instance, sender) = (instance.clone(), self.sender.clone());
            thread::spawn(move || {
                sender.send(Event::Left(lifecycle::leave(&instance, grace))).is_ok()
            });
        }
    }
}

fn grant(instance: &Instance, wish: Wish) {
    if wish == Wish::Discard {
        instance.mark_saved();
    }
}

/// Starts to stage out what there is so far, if that falls to this machine.
fn save(instance: &Instance, may_be_killed: bool) {
    if !instance.local_nodes().iter().any(|node| node.rank == 0) {
        return;
    }
    let (instance, signalled) = (instance.clone(), Instant::now());
    let sleep_until = move |time: Duration| thread::sleep(time.saturating_sub(signalled.elapsed()));
    thread::spawn(move || {
        let saver = instance.clone();
        let saving = thread::spawn(move || lifecycle::save_meanwhile(&saver));
        let Some(kill_wait) = may_be_killed.then(slurm::step::time_to_kill).flatten() else {
            return;
        };
        let ender = instance.clone();
        thread::spawn(move || {
            let _ = saving.join();
            // This still leaves a moment to clean up.
            sleep_until(kill_wait * 3 / 4);
            lifecycle::end_everywhere(&ender);
        });
        sleep_until(kill_wait * 7 / 8);
        lifecycle::warn_of_kill(&instance);
    });
}
