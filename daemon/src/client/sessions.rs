//! The table of sessions: takes their writes in order, and clears away those that have ended.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mayfly_base::assemble;
use mayfly_base::io::is_locked;
use mayfly_protocol::Ino;
use mayfly_protocol::layout::{IN_USE_BYTE, SESSION_DIR};
use mayfly_protocol::limits::SESSIONS_MAX;
use mayfly_rpc::Rpc;
use mayfly_vfs::{Clients, Origin, Vfs};
use rustc_hash::FxHashSet;
use tokio::sync::Notify;

use super::session::{Client, Posted};
use crate::activity::{Operation, Recorder};

/// How often the sessions of processes that have ended are cleared away.
const REAP_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Sessions {
    vfs: Rc<Vfs>,
    rpc: Rc<Rpc>,
    recorder: Rc<Recorder>,
    pub(super) dir: PathBuf,
    /// By their flag on the doorbell.
    clients: RefCell<Vec<Option<Rc<Client>>>>,
    /// Writes that may be newer than one which the last pass missed.
    held_back: RefCell<Vec<Posted>>,
    /// Sessions that may have new requests.
    flagged: RefCell<Vec<Rc<Client>>>,
    /// Wakes the loop that answers the doorbell.
    pub(super) wake: Arc<Notify>,
    attached: Notify,
}

impl Clients for Sessions {
    fn take_posted_writes(&self) {
        self.take_writes();
    }

    /// The kernel frees a dying process's descriptors and its session one after the other, so a
    /// file counts as open until its session has been cleared away.
    fn unclosed_files(&self) -> FxHashSet<Ino> {
        self.remove_ended();
        self.clients.borrow().iter().flatten().flat_map(|client| client.unclosed()).collect()
    }
}

impl Sessions {
    pub(super) fn new(
        vfs: &Rc<Vfs>,
        rpc: &Rc<Rpc>,
        recorder: &Rc<Recorder>,
        node_dir: &Path,
    ) -> Sessions {
        let dir = node_dir.join(SESSION_DIR);
        assemble!(Sessions { vfs, rpc, recorder, dir; clients, held_back, flagged, wake, attached })
    }

    pub(super) fn path(&self, id: u64) -> PathBuf {
        self.dir.join(format!("{id:016x}"))
    }

    pub(super) fn is_free(&self, index: usize) -> bool {
        index < SESSIONS_MAX && self.clients.borrow().get(index).is_none_or(Option::is_none)
    }

    pub(super) fn find_free(&self) -> Option<usize> {
        let find = || (0..SESSIONS_MAX).find(|index| self.is_free(*index));
        find().or_else(|| {
            self.remove_ended();
            find()
        })
    }

    pub(super) fn insert(&self, index: usize, client: Rc<Client>) {
        let mut clients = self.clients.borrow_mut();
        if clients.len() <= index {
            clients.resize(index + 1, None);
        }
        clients[index] = Some(client);
        self.attached.notify_one();
    }

    pub(super) fn has_work(&self) -> bool {
        self.vfs.shared_cache().doorbell.is_ringing()
            || !self.flagged.borrow().is_empty()
            || !self.held_back.borrow().is_empty()
    }

    /// Queues every write that has been posted on this node, in the order of posting.
    pub(super) fn take_writes(&self) {
        let doorbell = &self.vfs.shared_cache().doorbell;
        // Of two writes that came one after the other, a pass can see the second and miss the
        // first, but not if both were numbered before it began.
        let numbered = doorbell.write_sequence.load(SeqCst);
        let mut writes = self.held_back.take();
        doorbell.answer(|index| {
            if let Some(client) = self.clients.borrow().get(index).and_then(Option::as_ref) {
                client.collect_writes(numbered, &mut writes);
                if client.memory.new_requests.load(SeqCst) != 0 {
                    self.flagged.borrow_mut().push(client.clone());
                }
            }
        });
        writes.sort_by_key(|write| write.sequence);
        *self.held_back.borrow_mut() =
            writes.split_off(writes.partition_point(|write| write.sequence < numbered));
        writes.into_iter().for_each(|write| self.queue(write));
        if doorbell.asleep.load(SeqCst) != 0 && self.has_work() {
            self.wake.notify_one();
        }
    }

    pub(super) async fn reap(self: Rc<Self>) {
        loop {
            if self.clients.borrow().iter().all(Option::is_none) {
                self.attached.notified().await;
            }
            tokio::time::sleep(REAP_INTERVAL).await;
            self.remove_ended();
        }
    }

    /// Clears away the sessions whose process has ended, once their writes are safe.
    fn remove_ended(&self) {
        let clients = self.clients.borrow().clone();
        let mut ended = Vec::new();
        for (index, client) in
            clients.into_iter().enumerate().filter_map(|(index, client)| Some((index, client?)))
        {
            client.return_buffers();
            if client.attached.get() && !is_locked(&client.file, IN_USE_BYTE) {
                // It may have been killed between posting a write and ringing for it.
                client.flag_everything();
                client.memory.new_requests.store(0, SeqCst);
                client.collect_writes(
                    self.vfs.shared_cache().doorbell.write_sequence.load(SeqCst),
                    &mut self.held_back.borrow_mut(),
                );
                ended.push((index, client));
            }
        }
        self.take_writes();
        for (index, client) in ended.into_iter().filter(|(_, client)| !client.has_writes()) {
            self.report_kill(&client);
            client.memory.ended.store(1, SeqCst);
            _ = fs::remove_file(self.path(client.id));
            self.clients.borrow_mut()[index] = None;
        }
    }

    /// The sessions that have new requests, each with a bit for the slot of every one.
    pub(super) fn take_requests(&self) -> Vec<(Rc<Client>, u64)> {
        self.take_writes();
        let requests = self.flagged.take().into_iter().map(|client| {
            let slots = client.memory.new_requests.swap(0, SeqCst);
            (client, slots)
        });
        let requests = requests.collect();
        // A write that was posted before one of these requests may have come after the first pass.
        self.take_writes();
        requests
    }

    /// Frees the stream buffers that any client has finished with.
    pub(super) fn return_buffers(&self) {
        self.clients.borrow().iter().flatten().for_each(|client| client.return_buffers());
    }

    fn queue(&self, Posted { client, index, ino, extent, .. }: Posted) {
        client.note_written(ino);
        client.last_active.set(Some(self.rpc.clock().tick()));
        self.recorder.count(Operation::Write);
        self.recorder.count_written(ino, extent.range().end - extent.offset);
        let free = Box::new(move || client.free_write(index));
        self.vfs.writer.queue(ino, extent, Origin::Client(free));
    }

    /// Reports what a process that has ended has left open. One that exits leaves nothing.
    fn report_kill(&self, client: &Client) {
        let at = client.last_active.get().unwrap_or_else(|| self.rpc.clock().tick());
        let mut mapped = client.written.take();
        let killed = client.memory.exited.load(SeqCst) == 0;
        mapped.retain(|ino| killed && self.vfs.mappings.is_writable(*ino));
        for ino in client.unclosed().into_iter().chain(mapped) {
            if self.rpc.placement().has_names(ino.partition()) {
                self.vfs.open_writers.abandon(ino, at);
            }
        }
    }
}
