//! One call in a session's slot, from its request to its reply.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytes::Bytes;
use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_protocol::message::{Message, Reply, Request, Span};
use mayfly_protocol::session::{SLOT_DATA_BYTES, slot_state};
use mayfly_protocol::{Errno, Ino};
use mayfly_server::client::{OpGuard, Ops};
use mayfly_storage::metadata::Op;

use super::futex;
use super::session::{Client, SlotUse};

/// A request that is being served.
pub(super) struct Call {
    pub(super) client: Rc<Client>,
    pub(super) request: Request,
    place: SlotUse,
}

impl Call {
    /// Begins to serve the request in a slot, if there is a new one.
    pub(super) fn accept(client: &Rc<Client>, slot: usize) -> Option<Call> {
        let shared = &client.memory.slots[slot];
        let waiting =
            matches!(shared.state.load(SeqCst), slot_state::REQUESTED | slot_state::SLEEPING);
        if !waiting
            || client.serving.get() >> slot & 1 != 0
            || client.memory.ended.load(SeqCst) != 0
        {
            return None;
        }
        client.return_buffers();
        let Some(request) = Request::read_from(&shared.request) else {
            client.end("a request is not valid");
            return None;
        };
        client.serving.update(|serving| serving | 1 << slot);
        Some(Call {
            client: client.clone(),
            request,
            place: SlotUse { slot, serial: shared.serial.load(SeqCst) },
        })
    }

    /// The same for this call in every life of the daemon, and for no other call.
    pub(super) fn op(&self, ops: &Ops) -> OpGuard {
        let shared = &self.client.memory.slots[self.place.slot];
        let [slot, serial] = &shared.op;
        let begun = (shared.op_of.load(SeqCst) == self.place.serial)
            .then(|| Op { slot: slot.load(Relaxed), serial: serial.load(Relaxed) });
        let op = ops.resume(begun);
        slot.store(op.slot, Relaxed);
        serial.store(op.serial, Relaxed);
        shared.op_of.store(self.place.serial, SeqCst);
        op
    }

    pub(super) fn bytes(&self, span: Span) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (span.length as usize).min(SLOT_DATA_BYTES + 1)];
        self.client.memory.request_data[self.place.slot]
            .read(span.start as usize, &mut bytes)
            .ok_or(Errno::EFAULT)?;
        Ok(bytes)
    }

    /// Puts the bytes of the reply into the slot.
    pub(super) fn span(&self, bytes: &[u8]) -> Result<Span> {
        self.client.memory.reply_data[self.place.slot]
            .write(0, bytes)
            .ok_or(Errno::ENAMETOOLONG)?;
        Ok(Span { start: 0, length: bytes.len() as u32 })
    }

    /// Says whether the client has yet to free the slot.
    pub(super) fn lasts(&self) -> impl Fn() -> bool + 'static {
        let (client, place) = (Rc::downgrade(&self.client), self.place);
        move || client.upgrade().is_some_and(|client| place.lasts(&client.memory))
    }

    /// Keeps a stream buffer until then.
    pub(super) fn lend(&self, bytes: Bytes) {
        self.client.lent.borrow_mut().push((self.place, bytes));
    }

    /// Notes that this call has made or truncated a file.
    pub(super) fn note_begun(&self, ino: Ino, at: Stamp) {
        self.client.last_active.set(Some(at));
        let mut opening = self.client.opening.borrow_mut();
        opening.retain(|(place, _)| place.lasts(&self.client.memory));
        opening.push((self.place, ino));
    }

    pub(super) fn reply(self, reply: Reply) {
        let SlotUse { slot, serial } = self.place;
        self.client.serving.update(|serving| serving & !(1 << slot));
        let shared = &self.client.memory.slots[slot];
        if shared.serial.load(SeqCst) == serial && reply.write_to(&shared.reply).is_some() {
            let answer = |state| {
                matches!(state, slot_state::REQUESTED | slot_state::SLEEPING)
                    .then_some(slot_state::REPLIED)
            };
            if shared.state.fetch_update(SeqCst, SeqCst, answer) == Ok(slot_state::SLEEPING) {
                futex::wake(&shared.state);
            }
        }
    }
}
