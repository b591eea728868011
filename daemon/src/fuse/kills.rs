//! Finds the files that a killed program was writing.
//!
//! The kernel closes a dying process's descriptors for it, and waits for each flush. Meanwhile
//! `/proc` shows the signal that has ended it.

use std::cell::RefCell;
use std::rc::Rc;

use mayfly_base::clock::Stamp;
use mayfly_base::process_table;
use mayfly_protocol::Ino;
use mayfly_rpc::Rpc;
use mayfly_vfs::Vfs;
use rustc_hash::FxHashMap;

pub(super) struct Kills {
    pub(super) vfs: Rc<Vfs>,
    pub(super) rpc: Rc<Rpc>,
    /// The descriptions through which a file has been made, truncated or written, by handle.
    pub(super) writing: RefCell<FxHashMap<u64, Writing>>,
}

pub(super) struct Writing {
    /// The thread that has last written, and when.
    thread: u32,
    at: Stamp,
    /// That thread has been killed.
    writer_killed: bool,
    /// The latest to close the description was killed. It need not be the last, and the death of
    /// a child that has only inherited it is no harm to the file.
    closer_killed: bool,
}

impl Kills {
    pub(super) fn note_write(&self, handle: u64, thread: u32) {
        let at = self.rpc.clock().tick();
        let writing = Writing { thread, at, writer_killed: false, closer_killed: false };
        self.writing.borrow_mut().insert(handle, writing);
    }

    pub(super) fn note_flush(&self, handle: u64, thread: u32) {
        if let Some(writing) = self.writing.borrow_mut().get_mut(&handle) {
            writing.closer_killed = process_table::is_dying_of_a_signal(thread as i32);
            writing.writer_killed |= writing.closer_killed && writing.thread == thread;
        }
    }

    pub(super) fn note_release(&self, ino: Ino, handle: u64) {
        let writing = self.writing.borrow_mut().remove(&handle);
        if let Some(writing) = writing.filter(|it| it.writer_killed || it.closer_killed) {
            self.vfs.open_writers.abandon(ino, writing.at);
        }
    }
}
