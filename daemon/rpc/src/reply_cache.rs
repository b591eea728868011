//! The reply cache: why a request that is sent again over a new connection is served only once.
//!
//! A server keeps each reply until the caller has it. Replies arrive in order, so each request just
//! says how many have arrived on its connection. The cache thus holds what is in flight, and needs
//! no limit that could drop a reply too soon. It ends with the life of either daemon; after that,
//! saved replies in the journal make a change apply once.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;

use crate::frame::Frame;
use crate::outbox::Outbox;

/// For one life of one caller.
#[derive(Debug, Default)]
pub(crate) struct ReplyCache {
    calls: RefCell<FxHashMap<u64, Served>>,
}

#[derive(Debug)]
struct Served {
    /// `None` while the call is at work.
    reply: Option<Frame>,
    /// Where the request came last.
    channel: Weak<Channel>,
}

/// The way back to the caller over one connection.
#[derive(Default)]
pub(crate) struct Channel {
    pub(crate) outbox: Rc<Outbox>,
    /// The ids of the replies that were sent here and may not have arrived, and how many others have.
    unconfirmed: RefCell<VecDeque<u64>>,
    confirmed: Cell<u32>,
    /// All requests that are sent again have come.
    is_past_repeats: Cell<bool>,
}

impl Channel {
    fn send(&self, reply: Frame) {
        self.unconfirmed.borrow_mut().push_back(reply.id);
        self.outbox.push(reply);
    }
}

impl ReplyCache {
    /// Returns whether `request` has to be served. If not, it has its reply or will get it.
    pub(crate) fn is_new(&self, request: &Frame, channel: &Rc<Channel>) -> bool {
        let mut calls = self.calls.borrow_mut();
        let arrived = request.received.wrapping_sub(channel.confirmed.replace(request.received));
        let mut unconfirmed = channel.unconfirmed.borrow_mut();
        let arrived = unconfirmed.len().min(arrived as usize);
        unconfirmed.drain(..arrived).for_each(|id| _ = calls.remove(&id));
        drop(unconfirmed);

        let here = Rc::downgrade(channel);
        if let Some(served) = calls.get_mut(&request.id) {
            served.channel = here;
            served.reply.iter().for_each(|reply| channel.send(reply.clone()));
            return false;
        }
        if request.follows_repeats && !channel.is_past_repeats.replace(true) {
            calls.retain(|_, served| served.channel.ptr_eq(&here));
        }
        true
    }

    /// Notes that a new request is being served.
    pub(crate) fn admit(&self, id: u64, channel: Weak<Channel>) {
        self.calls.borrow_mut().insert(id, Served { reply: None, channel });
    }

    /// Sends a reply, if it is still wanted. One with file data is not kept: that is read again.
    pub(crate) fn answer(&self, reply: Frame) {
        let mut calls = self.calls.borrow_mut();
        let Some(served) = calls.get_mut(&reply.id) else { return };
        let channel = served.channel.upgrade();
        if reply.bulk.is_empty() {
            served.reply = Some(reply.clone());
        } else {
            calls.remove(&reply.id);
        }
        if let Some(channel) = channel {
            channel.send(reply);
        }
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.calls.borrow().len()
    }
}
