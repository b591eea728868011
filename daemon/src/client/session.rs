//! One client process, as the daemon sees it. Everything in its memory is checked before use.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytes::Bytes;
use mayfly_base::clock::Stamp;
use mayfly_base::shared_memory::Shared;
use mayfly_protocol::Ino;
use mayfly_protocol::checksum::HOLE;
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::session::{POSTED_WRITES, Session, slot_state, write_state};
use mayfly_protocol::shared_cache::set_bits;
use mayfly_storage::chunks::{Content, Extent, Summed};
use mayfly_vfs::Series;

use super::futex;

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
    pub(super) serving: Cell<u64>,
    taken: RefCell<[u64; POSTED_WRITES / 64]>,
    /// Files that it has written or mapped for writing since it last committed them.
    pub(super) written: RefCell<BTreeSet<Ino>>,
    /// When it last opened a file for writing, or wrote. Unknown after a restart.
    pub(super) last_active: Cell<Option<Stamp>>,
    /// Files made or truncated by an open whose reply it may not have read yet.
    pub(super) opening: RefCell<Vec<(SlotUse, Ino)>>,
    pub(super) series: RefCell<Series>,
    /// Stream buffers that it may still be reading.
    pub(super) lent: RefCell<Vec<(SlotUse, Bytes)>>,
}

/// One call in one slot.
#[derive(Clone, Copy)]
pub(super) struct SlotUse {
    pub(super) slot: usize,
    pub(super) serial: u32,
}

impl SlotUse {
    pub(super) fn lasts(self, session: &Session) -> bool {
        let slot = &session.slots[self.slot];
        session.ended.load(SeqCst) == 0
            && slot.state.load(SeqCst) > slot_state::CLAIMED
            && slot.serial.load(SeqCst) == self.serial
    }
}

/// A write that has been taken from a session.
pub(super) struct Posted {
    pub(super) sequence: u64,
    pub(super) client: Rc<Client>,
    pub(super) index: usize,
    pub(super) ino: Ino,
    pub(super) extent: Extent,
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
            last_active: Cell::new(None),
            opening: RefCell::default(),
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

    /// Gives a posted write's place in the arena back to the client.
    pub(super) fn free_write(&self, index: usize) {
        self.taken.borrow_mut()[index / 64] &= !(1 << (index % 64));
        self.memory.writes[index].state.store(write_state::FREE, SeqCst);
    }

    /// The files that it would leave half written if it were killed now. See `Session::unclosed`.
    pub(super) fn unclosed(&self) -> Vec<Ino> {
        let opening = self.opening.borrow();
        // These first: a client marks a file before it frees the slot of the open.
        let opening =
            opening.iter().filter(|(place, _)| place.lasts(&self.memory)).map(|(_, ino)| *ino);
        let marked = self.memory.unclosed.iter().map(|ino| Ino(ino.load(SeqCst)));
        opening.chain(marked.filter(|ino| ino.0 != 0)).collect()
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
                Content::Summed(Arc::new(Summed { bytes, sums }))
            }
        };
        let extent = Extent { offset, content };
        Some(Posted {
            sequence: write.sequence.load(SeqCst),
            client: self.clone(),
            index,
            ino: Ino(write.ino.load(SeqCst)),
            extent,
        })
    }

    /// Frees the stream buffers that the client has finished with.
    pub(super) fn return_buffers(&self) {
        self.lent.borrow_mut().retain(|(place, _)| place.lasts(&self.memory));
    }

    pub(super) fn end(&self, reason: &str) {
        tracing::warn!("ended the session of process {}: {reason}", self.process.pid);
        self.memory.ended.store(1, SeqCst);
        self.memory.slots.iter().for_each(|slot| futex::wake(&slot.state));
    }
}
