//! A keeper's life between the start of its daemons and their end.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_daemon::control::{Note, Request};
use mayfly_daemon::process::{self, Change};

use super::daemons::{self, Daemons};
use super::events::{Event, Events};
use crate::agent::protocol::{Order, ShutdownRequest};
use crate::agent::{finish, outcome, start};
use crate::instance::{Instance, Resources, Role};
use crate::slurm::{batch_script, step};

const VERDICT_TIMEOUT: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How long a stage-in whose daemons have gone may take to notice.
const STAGE_IN_END_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Service<'a> {
    daemons: &'a Daemons,
    events: &'a mut Events,
    leaving: bool,
    /// The launcher has let the instance outlive it.
    pub(super) released: bool,
    /// The barrier and the stage-in of a job of the hooks.
    opening: Option<thread::JoinHandle<()>>,
}

impl<'a> Service<'a> {
    pub(super) fn new(daemons: &'a Daemons, events: &'a mut Events) -> Service<'a> {
        Service { daemons, events, leaving: false, released: false, opening: None }
    }

    /// A stage-in that has been cut short has yet to say so in the job's result.
    pub(super) fn await_stage_in(&self) {
        daemons::wait_until(
            || self.opening.iter().all(|it| it.is_finished()),
            STAGE_IN_END_TIMEOUT,
        );
    }

    /// Returns when the instance is to go from this machine, with what went wrong in stage-out.
    pub(super) fn run(&mut self, instance: &Instance, resources: &mut Resources) -> Result<()> {
        let is_step = matches!(instance.spec().role, Role::Step { .. });
        // Whether to stay up after a failed stage-out, so that the user can try again.
        let mut may_stay = false;
        let mut job = instance.spec().job.as_ref().map(|_| JobWatch::default());
        loop {
            let event = self.events.next(CHECK_INTERVAL);
            if let Err(error) = resources.restore_if_cleared() {
                tracing::error!("cannot put back {}: {error:#}", instance.spec().dir.display());
            }
            let Some(event) = event else {
                if job.as_mut().is_some_and(|job| job.epilog_is_overdue(instance)) {
                    self.leave(instance, Duration::ZERO);
                }
                continue;
            };
            match event {
                // Only the command that has started a rescue knows what is to be done in it.
                Event::LauncherGone if instance.spec().is_rescue() => return Ok(()),
                Event::Signal(it) if instance.spec().is_rescue() && it.asks_to_end() => {
                    return Ok(());
                }
                Event::Signal(_) if instance.spec().is_rescue() => {}
                Event::Order(Order::Release) => {
                    self.released = true;
                    for node in instance.local_nodes() {
                        let _ = process::release(&node.dir);
                    }
                }
                Event::Order(Order::Open { hosts, start_error, stage_in_deadline }) => {
                    let instance = instance.clone();
                    self.opening = Some(thread::spawn(move || {
                        start::open_job(&instance, &hosts, start_error, stage_in_deadline);
                    }));
                }
                Event::Order(Order::End(request)) if !self.leaving => {
                    apply_discard(instance, request);
                    return Ok(());
                }
                Event::Daemon(_, Change::Stopped) if !self.leaving => return Ok(()),
                Event::Daemon(_, Change::Stopped) => return self.await_verdict(),
                Event::Daemon(rank, Change::Lost(reason)) => {
                    tracing::error!(rank, "down: {reason}")
                }
                Event::Hung => {
                    tracing::error!("the daemon does not answer");
                    self.daemons.restart();
                }
                Event::LauncherGone if !self.released => self.leave(instance, Duration::ZERO),
                Event::Shutdown(request, waiter) => {
                    may_stay = false;
                    if self.shut_down(instance, request, waiter) {
                        return Ok(());
                    }
                }
                Event::Signal(received)
                    if is_step && (received.asks_to_end() || received.is_warning()) =>
                {
                    save(instance, received.asks_to_end());
                    if self.released && received.asks_to_end() {
                        self.leave(instance, step::grace());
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
    fn shut_down(
        &mut self,
        instance: &Instance,
        request: ShutdownRequest,
        waiter: UnixStream,
    ) -> bool {
        self.events.waiters.push(waiter);
        match request {
            ShutdownRequest::Leave => self.leave(instance, Duration::ZERO),
            ShutdownRequest::Stop | ShutdownRequest::Discard => apply_discard(instance, request),
        }
        request != ShutdownRequest::Leave
    }

    /// The leader has stopped the daemons. If that was this keeper, its verdict follows at once.
    fn await_verdict(&self) -> Result<()> {
        let mut events = std::iter::from_fn(|| self.events.next(VERDICT_TIMEOUT));
        let left =
            events.find_map(|event| if let Event::Left(left) = event { Some(left) } else { None });
        left.unwrap_or(Ok(()))
    }

    /// Starts to leave, once this machine's programs have ended or `grace` has passed.
    fn leave(&mut self, instance: &Instance, grace: Duration) {
        if !std::mem::replace(&mut self.leaving, true) {
            let (instance, sender) = (instance.clone(), self.events.sender.clone());
            thread::spawn(move || {
                sender.send(Event::Left(finish::leave(&instance, grace))).is_ok()
            });
        }
    }
}

fn apply_discard(instance: &Instance, request: ShutdownRequest) {
    if request == ShutdownRequest::Discard {
        instance.mark_saved();
    }
}

/// Starts to stage out what there is so far, if that falls to this machine.
fn save(instance: &Instance, may_be_killed: bool) {
    let (instance, signalled) = (instance.clone(), Instant::now());
    let sleep_until = move |time: Duration| thread::sleep(time.saturating_sub(signalled.elapsed()));
    thread::spawn(move || {
        let first = instance.ask(&Request::FirstMember).unwrap_or(0);
        if !instance.local_nodes().iter().any(|node| node.rank == first) {
            return;
        }
        let saver = instance.clone();
        let saving = thread::spawn(move || finish::save_meanwhile(&saver));
        let Some(kill_wait) = may_be_killed.then(step::time_to_kill).flatten() else {
            return;
        };
        let ender = instance.clone();
        thread::spawn(move || {
            let _ = saving.join();
            // This still leaves a moment to clean up.
            sleep_until(kill_wait * 3 / 4);
            finish::end_everywhere(&ender);
        });
        sleep_until(kill_wait * 7 / 8);
        outcome::warn_of_kill(&instance);
    });
}

/// Notices that a job of the hooks is over though its epilog has not come, without asking Slurm.
///
/// When the batch script has gone, its keeper tells every node, and each leaves by itself if its
/// epilog stays away.
#[derive(Default)]
struct JobWatch {
    over_since: Option<Instant>,
    announcing: bool,
}

impl JobWatch {
    /// Call this every second or so. It does not block.
    fn epilog_is_overdue(&mut self, instance: &Instance) -> bool {
        if !self.announcing && batch_script::has_ended(&instance.spec().dir) {
            self.announcing = true;
            let instance = instance.clone();
            thread::spawn(move || finish::announce_if_over(&instance));
        }
        if instance.note(Note::Over).is_none() {
            return false;
        }
        // Late enough for this node's tasks to have been killed, and in time for the barrier.
        let grace = instance.spec().barrier_deadline * 3 / 4;
        self.over_since.get_or_insert_with(Instant::now).elapsed() > grace
    }
}
