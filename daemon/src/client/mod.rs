//! The shim's front: sessions in shared memory, and the loop that answers the doorbell.
//!
//! Sessions are files in the node folder, so a restarted daemon finds them, repeats their posted
//! writes, and answers the calls that were waiting. Garbage in a session ends that session only.

mod attach;
mod dispatch;
mod kills;
mod session;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mayfly_protocol::shared_cache::set_bits;
use tokio::sync::Notify;
use tokio::task::{spawn_local, yield_now};

use self::session::{Client, Posted};
use crate::fs::Caller;
use crate::home::Tenant;
use crate::node::Node;
use crate::yielding::Yielding;
use crate::{raw, task};

/// After its last piece of work the daemon polls for this long, yielding the processor each time,
/// before it sleeps: waking it costs more than most calls.
const POLL: Duration = Duration::from_micros(200);
/// How often the sessions of processes that have ended are cleared away.
const REAP_INTERVAL: Duration = Duration::from_secs(2);

struct Clients {
    node: Node,
    owner: Caller,
    /// By their flag on the doorbell.
    sessions: RefCell<Vec<Option<Rc<Client>>>>,
    /// Writes that may be newer than one which the last pass missed.
    held_back: RefCell<Vec<Posted>>,
    /// Sessions that may have new requests.
    flagged: RefCell<Vec<Rc<Client>>>,
    /// A client has had a reply, so its next request is likely to follow.
    replied: Cell<bool>,
    wake: Arc<Notify>,
    attached: Notify,
}

impl Node {
    /// Starts to serve programs on the shim.
    pub(crate) fn serve_clients(&self) -> io::Result<()> {
        let clients = Rc::new(Clients {
            node: self.clone(),
            owner: self.owner(),
            sessions: RefCell::default(),
            held_back: RefCell::default(),
            flagged: RefCell::default(),
            replied: Cell::new(false),
            wake: Arc::default(),
            attached: Notify::new(),
        });
        clients.resume_sessions()?;
        let taker = clients.clone();
        self.set_posted_writes(move || taker.take_writes());
        let finder = clients.clone();
        self.set_unclosed_files(move || finder.unclosed_files());
        let listener = clients.listen()?;
        let bell = clients.spawn_bell()?;
        spawn_local(clients.clone().accept(listener));
        spawn_local(clients.clone().reap());
        spawn_local(clients.answer(bell));
        Ok(())
    }
}

impl Clients {
    /// A thread that turns a wake of the doorbell's futex into one of the runtime.
    fn spawn_bell(&self) -> io::Result<std::thread::Thread> {
        let (shared_cache, wake) = (self.node.shared_cache().clone(), self.wake.clone());
        let listen = move || {
            loop {
                std::thread::park();
                while shared_cache.doorbell.asleep.load(SeqCst) == 1 {
                    raw::futex_wait(&shared_cache.doorbell.asleep, 1);
                }
                wake.notify_one();
            }
        };
        Ok(std::thread::Builder::new()
            .name("doorbell".into())
            .stack_size(64 << 10)
            .spawn(listen)?
            .thread()
            .clone())
    }

    async fn answer(self: Rc<Self>, bell: std::thread::Thread) {
        let doorbell = &self.node.shared_cache().doorbell;
        let yielding = Yielding::new();
        let (mut last_work, mut calls_seen, mut skipped_peers) = (Duration::ZERO, 0, false);
        loop {
            doorbell.pulse.fetch_add(1, SeqCst);
            let calls = self.node.counters.calls_served.get();
            let worked = self.has_work() | (std::mem::replace(&mut calls_seen, calls) != calls);
            if worked {
                self.serve_requests();
            }
            // A frame on its way in or out passes through two tasks, and must not wait for the
            // other processes to have their turn.
            task::requeue().await;
            task::requeue().await;
            let now = yielding.now();
            if worked | self.has_work() | self.replied.take() {
                last_work = now;
            }
            // A client that has just had its reply comes before the work of a spare moment.
            let stays_awake = self.has_work()
                || (now > last_work && self.use_spare_moment())
                || (now - last_work < POLL && yielding.yield_if_it_pays(now));
            if !stays_awake {
                doorbell.asleep.store(1, SeqCst);
                if !doorbell.is_ringing() {
                    bell.unpark();
                    self.wake.notified().await;
                }
                doorbell.asleep.store(0, SeqCst);
                last_work = yielding.now();
                continue;
            }
            // Peers get their turn, which takes a system call. A waiting client skips every other.
            skipped_peers = !skipped_peers && self.has_work();
            if !skipped_peers {
                yield_now().await;
            }
        }
    }

    /// Does some microseconds of work that nobody waits for. Returns false if there is none.
    fn use_spare_moment(&self) -> bool {
        if let Some(ino) = self.node.images.end_overdue_loan() {
            // An image that stays is empty, and goes with the scratch.
            _ = self.node.drop_unused_image(ino);
            return true;
        }
        self.node.images.prepare_spare() || self.node.release_newborn()
    }

    /// Goes back to polling after a reply, which may have taken longer than a poll lasts.
    fn expect_request(&self) {
        self.replied.set(true);
        if self.node.shared_cache().doorbell.asleep.load(SeqCst) != 0 {
            self.wake.notify_one();
        }
    }

    fn has_work(&self) -> bool {
        self.node.shared_cache().doorbell.is_ringing()
            || !self.flagged.borrow().is_empty()
            || !self.held_back.borrow().is_empty()
    }

    fn serve_requests(self: &Rc<Self>) {
        self.take_writes();
        let flagged = self.flagged.take();
        let requests: Vec<_> =
            flagged.iter().map(|client| client.memory.new_requests.swap(0, SeqCst)).collect();
        // A write that was posted before one of these requests may have come after the first pass.
        self.take_writes();
        for (client, slots) in flagged.iter().zip(requests) {
            for call in set_bits(slots).filter_map(|slot| client.accept(slot)) {
                task::start(self.clone().serve(call));
            }
        }
    }

    /// Queues every write that has been posted on this node, in the order of posting.
    fn take_writes(&self) {
        let doorbell = &self.node.shared_cache().doorbell;
        // Of two writes that came one after the other, a pass can see the second and miss the
        // first, but not if both were numbered before it began.
        let numbered = doorbell.write_sequence.load(SeqCst);
        let mut writes = self.held_back.take();
        doorbell.answer(|index| {
            if let Some(client) = self.sessions.borrow().get(index).and_then(Option::as_ref) {
                client.collect_writes(numbered, &mut writes);
                if client.memory.new_requests.load(SeqCst) != 0 {
                    self.flagged.borrow_mut().push(client.clone());
                }
            }
        });
        writes.sort_by_key(|write| write.sequence);
        *self.held_back.borrow_mut() =
            writes.split_off(writes.partition_point(|write| write.sequence < numbered));
        writes.into_iter().for_each(|write| write.queue(&self.node));
        if doorbell.asleep.load(SeqCst) != 0 && self.has_work() {
            self.wake.notify_one();
        }
    }

    async fn reap(self: Rc<Self>) {
        loop {
            if self.sessions.borrow().iter().all(Option::is_none) {
                self.attached.notified().await;
            }
            tokio::time::sleep(REAP_INTERVAL).await;
            self.remove_ended_sessions();
        }
    }
}
