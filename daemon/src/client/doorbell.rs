//! The loop that answers the doorbell: it polls while clients are busy, and sleeps otherwise.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};
use std::time::Duration;

use mayfly_base::{assemble, task};
use mayfly_protocol::shared_cache::set_bits;
use mayfly_rpc::Rpc;
use mayfly_vfs::Vfs;
use tokio::task::{spawn_local, yield_now};

use super::call::Call;
use super::dispatch::Dispatcher;
use super::futex;
use super::sessions::Sessions;
use super::yielding::Yielding;

/// After its last work the daemon polls for this long, yielding the processor each time, before it
/// sleeps: waking it costs more than most calls.
const POLL: Duration = Duration::from_micros(200);

struct Poller {
    vfs: Rc<Vfs>,
    rpc: Rc<Rpc>,
    sessions: Rc<Sessions>,
    dispatcher: Rc<Dispatcher>,
    /// A client has had a reply, so its next request is likely to follow.
    replied: Cell<bool>,
}

/// Answers the doorbell from now on.
pub(super) fn answer(
    vfs: &Rc<Vfs>,
    rpc: &Rc<Rpc>,
    sessions: &Rc<Sessions>,
    dispatcher: &Rc<Dispatcher>,
) -> io::Result<()> {
    let poller = Rc::new(assemble!(Poller { vfs, rpc, sessions, dispatcher; replied }));
    let waiter = poller.spawn_waiter()?;
    spawn_local(poller.run(waiter));
    Ok(())
}

impl Poller {
    /// A thread that turns a wake of the doorbell's futex into one of the runtime.
    fn spawn_waiter(&self) -> io::Result<Thread> {
        let (shared_cache, wake) = (self.vfs.shared_cache().clone(), self.sessions.wake.clone());
        let listen = move || {
            loop {
                thread::park();
                while shared_cache.doorbell.asleep.load(SeqCst) == 1 {
                    futex::wait(&shared_cache.doorbell.asleep, 1);
                }
                wake.notify_one();
            }
        };
        Ok(thread::Builder::new()
            .name("doorbell".into())
            .stack_size(64 << 10)
            .spawn(listen)?
            .thread()
            .clone())
    }

    async fn run(self: Rc<Self>, waiter: Thread) {
        let doorbell = &self.vfs.shared_cache().doorbell;
        let yielding = Yielding::new();
        let (mut last_work, mut calls_seen, mut skipped_peers) = (Duration::ZERO, 0, false);
        loop {
            doorbell.pulse.fetch_add(1, SeqCst);
            let calls = self.rpc.counters().calls_served.get();
            let worked =
                self.sessions.has_work() | (std::mem::replace(&mut calls_seen, calls) != calls);
            if worked {
                self.serve_requests();
            }
            // A frame on its way in or out passes through two tasks, and must not wait for the
            // other processes to have their turn.
            task::requeue().await;
            task::requeue().await;
            let now = yielding.now();
            if worked | self.sessions.has_work() | self.replied.take() {
                last_work = now;
            }
            // A client that has just had its reply comes before the work of an idle moment.
            let stays_awake = self.sessions.has_work()
                || (now > last_work && self.vfs.use_idle_moment())
                || (now - last_work < POLL && yielding.yield_if_it_pays(now));
            if !stays_awake {
                doorbell.asleep.store(1, SeqCst);
                if !doorbell.is_ringing() {
                    waiter.unpark();
                    self.sessions.wake.notified().await;
                }
                doorbell.asleep.store(0, SeqCst);
                last_work = yielding.now();
                continue;
            }
            // Peers get their turn, which takes a system call. A waiting client skips every other.
            skipped_peers = !skipped_peers && self.sessions.has_work();
            if !skipped_peers {
                yield_now().await;
            }
        }
    }

    /// Goes back to polling after a reply, which may have taken longer than a poll lasts.
    fn expect_request(&self) {
        self.replied.set(true);
        if self.vfs.shared_cache().doorbell.asleep.load(SeqCst) != 0 {
            self.sessions.wake.notify_one();
        }
    }

    fn serve_requests(self: &Rc<Self>) {
        for (client, slots) in self.sessions.take_requests() {
            for call in set_bits(slots).filter_map(|slot| Call::accept(&client, slot)) {
                let this = self.clone();
                task::start(async move {
                    this.dispatcher.serve(call).await;
                    this.expect_request();
                });
            }
        }
    }
}
