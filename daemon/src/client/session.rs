//! One client process, as the daemon sees it. Everything in its memory is checked before use.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytes::Bytes;
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::message::{Message, Reply, Request, Span};
use mayfly_protocol::session::{POSTED_WRITES, SLOT_DATA_BYTES, Session, slot_state, write_state};
use mayfly_protocol::shared_cache::set_bits;
use mayfly_protocol::{Errno, Ino};

use super::kills::Activity;
use crate::activity::Operation;
use crate::blocks::HOLE;
use crate::cache::Origin;
use crate::error::Result;
use crate::fs::Series;
use crate::home::{Content, OpGuard, Piece, Summed};
use crate::node::Node;
use crate::raw::{self, Shared};
use crate::store::Op;

/// A process that keeps writing new files without a commit is not tracked beyond this many.
const WRITTEN_FILES_MAX: usize = 1 << 16;

/// A process, told from a later one with the same id by its start time.
#[derive(Clone, Copy)]
pub(super) struct Process {
    pub(super) pid: i32,
    pub(super) started: u64,
}

pub(super) struct Client {
    pub(super) id: u64,
    pub(super) process: Process,
    pub(super) memory: Shared<Session>,
    /// Shows whether the process still has the session mapped.
    pub(super) file: File,
    /// It has had the time to lock that file.
    pub(super) attached: Cell<bool>,
    /// The slots that are being served, and the writes that have been taken and not yet freed.
    serving: Cell<u64>,
    taken: RefCell<[u64; POSTED_WRITES / 64]>,
    /// Files that it has written or mapped for writing since it last committed them.
    pub(super) written: RefCell<BTreeSet<Ino>>,
    pub(super) activity: Activity,
    pub(super) series: RefCell<Series>,
    /// Stream buffers that it may still be reading.
    lent: RefCell<Vec<(SlotUse, Bytes)>>,
}

/// One call in one slot.
#[derive(Clone, Copy)]
struct SlotUse {
    slot: usize,
    serial: u32,
}

impl SlotUse {
    fn lasts(self, session: &Session) -> bool {
        let slot = &session.slots[self.slot];
        session.ended.load(SeqCst) == 0
            && slot.state.load(SeqCst) > slot_state::CLAIMED
            && slot.serial.load(SeqCst) == self.serial
    }
}

/// A write that has been taken from a session.
pub(super) struct Posted {
    pub(super) sequence: u64,
    client: Rc<Client>,
    index: usize,
    ino: Ino,
    piece: Piece,
}

/// A request that is being served.
pub(super) struct Call {
    pub(super) client: Rc<Client>,
    pub(super) request: Request,
    place: SlotUse,
}

impl Client {
    pub(super) fn new(id: u64, process: Process, file: File) -> std::io::Result<Client> {
        Ok(Client {
            id,
            process,
            memory: Shared::map(&file)?,
            file,
            attached: Cell::new(false),
            serving: Cell::new(0),
            taken: RefCell::default(),
            written: RefCell::default(),
            activity: Activity::default(),
            series: RefCell::default(),
            lent: RefCell::default(),
        })
    }

    /// Flags all that a killed daemon or a killed client may have left unannounced.
    pub(super) fn flag_everything(&self) {
        self.memory.new_requests.store(u64::MAX, SeqCst);
        self.memory.new_writes.iter().for_each(|word| word.store(u64::MAX, SeqCst));
    }

    pub(super) fn has_writes(&self) -> bool {
        self.taken.borrow().iter().any(|word| *word != 0)
    }

    /// The file of a posted write that is still in the arena.
    pub(super) fn file_of_write(&self, index: usize) -> Option<Ino> {
        let write = self.memory.writes.get(index)?;
        (write.state.load(SeqCst) == write_state::POSTED).then(|| Ino(write.ino.load(SeqCst)))
    }

    pub(super) fn note_written(&self, ino: Ino) {
        let mut written = self.written.borrow_mut();
        if written.insert(ino) && written.len() > WRITTEN_FILES_MAX {
            written.pop_first();
        }
    }

    /// Takes the newly posted writes. Any that claims a number far past `numbered` is garbage.
    pub(super) fn collect_writes(self: &Rc<Self>, numbered: u64, writes: &mut Vec<Posted>) {
        for (word, flags) in self.memory.new_writes.iter().enumerate() {
            if flags.load(SeqCst) == 0 || self.memory.ended.load(SeqCst) != 0 {
                continue;
            }
            let new = flags.swap(0, SeqCst) & !self.taken.borrow()[word];
            for index in set_bits(new).map(|bit| word * 64 + bit) {
                if self.memory.writes[index].state.load(SeqCst) != write_state::POSTED {
                    continue;
                }
                let Some(write) = self
                    .posted(index)
                    .filter(|write| write.sequence < numbered.saturating_add(1 << 20))
                else {
                    return self.end("a posted write is out of bounds");
                };
                self.taken.borrow_mut()[word] |= 1 << (index % 64);
                writes.push(write);
            }
        }
    }

    fn posted(self: &Rc<Self>, index: usize) -> Option<Posted> {
        let write = &self.memory.writes[index];
        let (offset, length) = (write.offset.load(SeqCst), write.length.load(SeqCst));
        offset.checked_add(length).filter(|end| *end <= FILE_BYTES_MAX)?;
        let start = write.arena_start.load(SeqCst) as usize;
        let bytes = self.memory.arena_bytes(start, length as usize)?;
        let content = match self.memory.sums(start, bytes.len(), offset) {
            None => Content::Data(bytes),
            Some((_, sums)) => {
                let sums = sums.iter().map(|sum| sum.load(Relaxed).max(HOLE + 1)).collect();
                Content::Summed(Rc::new(Summed { bytes, sums }))
            }
        };
        let piece = Piece { offset, content };
        Some(Posted {
            sequence: write.sequence.load(SeqCst),
            client: self.clone(),
            index,
            ino: Ino(write.ino.load(SeqCst)),
            piece,
        })
    }

    /// Begins to serve the request in a slot, if there is a new one.
    pub(super) fn accept(self: &Rc<Self>, slot: usize) -> Option<Call> {
        let shared = &self.memory.slots[slot];
        let waiting =
            matches!(shared.state.load(SeqCst), slot_state::REQUESTED | slot_state::SLEEPING);
        if !waiting || self.serving.get() >> slot & 1 != 0 || self.memory.ended.load(SeqCst) != 0 {
            return None;
        }
        self.return_buffers();
        let Some(request) = Request::read_from(&shared.request) else {
            self.end("a request is not valid");
            return None;
        };
        self.serving.update(|serving| serving | 1 << slot);
        Some(Call {
            client: self.clone(),
            request,
            place: SlotUse { slot, serial: shared.serial.load(SeqCst) },
        })
    }

    /// Frees the stream buffers that the client has finished with.
    pub(super) fn return_buffers(&self) {
        self.lent.borrow_mut().retain(|(place, _)| place.lasts(&self.memory));
    }

    fn end(&self, reason: &str) {
        tracing::warn!("ended the session of process {}: {reason}", self.process.pid);
        self.memory.ended.store(1, SeqCst);
        self.memory.slots.iter().for_each(|slot| raw::futex_wake(&slot.state));
    }
}

impl Posted {
    pub(super) fn queue(self, node: &Node) {
        let Posted { client, index, ino, piece, .. } = self;
        client.note_written(ino);
        client.note_activity(node);
        node.recorder.count(Operation::Write);
        let bytes = piece.range().end - piece.offset;
        node.count_written(ino, bytes);
        let free = move || {
            let write = &client.memory.writes[index];
            client.taken.borrow_mut()[index / 64] &= !(1 << (index % 64));
            write.state.store(write_state::FREE, SeqCst);
        };
        node.queue_write(ino, piece, Origin::Client(Box::new(free)));
    }
}

impl Call {
    /// The same for this call in every life of the daemon, and for no other call.
    pub(super) fn op(&self, node: &Node) -> OpGuard {
        let shared = &self.client.memory.slots[self.place.slot];
        let [slot, serial] = &shared.op;
        let begun = (shared.op_of.load(SeqCst) == self.place.serial)
            .then(|| Op { slot: slot.load(Relaxed), serial: serial.load(Relaxed) });
        let op = node.resume_op(begun);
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
                raw::futex_wake(&shared.state);
            }
        }
    }
}
