//! The lanes of one control connection.
//!
//! Every message goes over the control connection, so replies, leases and the reply cache keep their
//! one order. Only long file data, a *parcel*, takes a lane. The caller opens lanes as parcels
//! come to wait, and until it has one they stay with their messages. They all end with the connection,
//! and a failed transfer ends that.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mayfly_base::shared_memory::StreamPool;
use mayfly_base::{Counter, task};
use mayfly_protocol::Rank;
use ring::hmac;
use tokio::time::Instant;

use crate::bulk::Bulk;
use crate::condition::Condition;
use crate::frame::buffer_for;
use crate::transport::{Lane, LaneLimits};

/// So that a lane does not stand idle until the deciding thread has seen its parcel leave.
const PARCELS_PER_LANE: usize = 2;
/// A rank, the lane's number, and the proof.
pub(crate) const TICKET_BYTES: usize = 2 + 1 + 32;

/// A server draws one for each control connection, and sends it in its greeting.
pub(crate) type LaneKey = [u8; 32];

#[derive(Default)]
pub(crate) struct Lanes {
    limits: LaneLimits,
    lanes: RefCell<Vec<Lane>>,
    /// For each lane that the other end has too, how many parcels it is sending.
    sending: RefCell<Vec<usize>>,
    /// When each parcel that is on its way here was announced.
    awaited: RefCell<BTreeMap<u64, Instant>>,
    serials: Counter,
    has_arrived: Condition,
    is_crowded: Cell<bool>,
    crowding: Condition,
    failure: RefCell<Option<io::Error>>,
    failing: Condition,
}

impl Lanes {
    pub(crate) fn new(limits: LaneLimits) -> Rc<Lanes> {
        Rc::new(Lanes { limits, ..Lanes::default() })
    }

    /// For the caller: opens another lane whenever all are in use. It returns when it cannot.
    pub(crate) async fn grow(
        &self,
        rank: Rank,
        key: &LaneKey,
        open: impl Fn() -> Lane,
    ) -> io::Result<()> {
        for index in 0..self.limits.count {
            self.crowding.wait_for(|| self.is_crowded.get()).await;
            let lane = open();
            let proof = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &[index]);
            let ticket = [&rank.0.to_le_bytes()[..], &[index], proof.as_ref()].concat();
            drop(lane.send(Bulk::of(ticket.into())));
            let welcome = lane.receive(1, None);
            // The server's first parcel may be announced before its welcome is here.
            self.lanes.borrow_mut().push(lane);
            welcome.await?;
            self.sending.borrow_mut().push(0);
            self.is_crowded.set(false);
        }
        Ok(())
    }

    /// For the server: takes a lane, if its ticket is for the next one. So none serves twice.
    pub(crate) fn admit(&self, key: &LaneKey, ticket: &[u8], lane: Lane) {
        let (index, key) = (ticket[2], hmac::Key::new(hmac::HMAC_SHA256, key));
        if usize::from(index) == self.lanes.borrow().len()
            && hmac::verify(&key, &[index], &ticket[3..]).is_ok()
        {
            drop(lane.send(Bulk::of(Bytes::from_static(&[1]))));
            self.lanes.borrow_mut().push(lane);
            self.sending.borrow_mut().push(0);
        }
    }

    /// Notes file data on its way in or out, and returns whether it is to take a lane.
    pub(crate) fn note(&self, bulk_bytes: usize) -> bool {
        if bulk_bytes < self.limits.bytes_min.max(1) {
            return false;
        }
        let sending = self.sending.borrow();
        if sending.iter().sum::<usize>() + self.awaited.borrow().len() >= sending.len() {
            self.is_crowded.set(true);
            self.crowding.signal();
        }
        !sending.is_empty()
    }

    /// The lane for the next parcel, unless all have enough.
    pub(crate) fn free(&self) -> Option<u8> {
        let least =
            (0..).zip(self.sending.borrow().iter().copied()).min_by_key(|(_, count)| *count);
        least.filter(|(_, count)| *count < PARCELS_PER_LANE).map(|(index, _)| index)
    }

    pub(crate) fn send(self: &Rc<Self>, index: u8, bulk: Bulk, then: impl FnOnce() + 'static) {
        let (sent, this) =
            (self.lanes.borrow()[usize::from(index)].send(bulk), Rc::downgrade(self));
        self.sending.borrow_mut()[usize::from(index)] += 1;
        task::start(async move {
            let (sent, Some(this)) = (sent.await, this.upgrade()) else { return };
            this.sending.borrow_mut()[usize::from(index)] -= 1;
            sent.map_or_else(|error| this.fail(error), |()| then());
        });
    }

    /// Has `then` called with a parcel, unless the connection has ended first.
    pub(crate) fn receive(
        self: &Rc<Self>,
        (index, length): (u8, usize),
        pool: Option<&StreamPool>,
        then: impl FnOnce(Bulk) -> io::Result<()> + 'static,
    ) -> io::Result<()> {
        let lanes = self.lanes.borrow();
        let lane = lanes.get(usize::from(index)).ok_or(io::ErrorKind::InvalidData)?;
        let (arrival, serial) =
            (lane.receive(length, buffer_for(pool, length)), self.serials.next());
        drop(lanes);
        self.awaited.borrow_mut().insert(serial, Instant::now());
        let this = Rc::downgrade(self);
        task::start(async move {
            let (bytes, Some(this)) = (arrival.await, this.upgrade()) else { return };
            this.awaited.borrow_mut().remove(&serial);
            this.has_arrived.signal();
            bytes.map(Bulk::of).and_then(then).unwrap_or_else(|error| this.fail(error));
        });
        Ok(())
    }

    /// Waits while a parcel is more than `lag` behind its message. A lane that has stopped thus
    /// silences its control connection, whose deadline serves both.
    pub(crate) async fn keep_up(&self, lag: Duration) {
        let is_close = || self.awaited.borrow().values().next().is_none_or(|at| at.elapsed() < lag);
        self.has_arrived.wait_for(is_close).await;
    }

    fn fail(&self, error: io::Error) {
        self.failure.borrow_mut().get_or_insert(error);
        self.failing.signal();
    }

    /// Returns once a transfer has failed.
    pub(crate) async fn failure(&self) -> io::Error {
        self.failing.wait_for(|| self.failure.borrow().is_some()).await;
        self.failure.take().unwrap_or_else(|| io::ErrorKind::BrokenPipe.into())
    }
}
