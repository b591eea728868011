//! The cache: what a node does for the programs that run on it.
//!
//! It holds inodes and names until their home recalls them, keeps other nodes' blocks in the
//! images, ships writes to their owners, and shows all that on the board.

mod blocks;
mod eviction;
mod file;
mod kernel_locks;
mod mapping;
mod merging;
mod names;
mod newborns;
mod page_cache;
mod pins;
mod read;
mod recall;
mod shipping;
mod source;
mod stream;
mod tenant;
mod via_mapper;
mod watchers;
mod window;
mod write;
mod writers;

pub(crate) use file::File;
pub(crate) use kernel_locks::KernelLocks;
pub(crate) use names::Sighting;
pub(crate) use page_cache::{PageCache, PageUse};
pub(crate) use pins::{Refresh, scan_interval};
pub(crate) use read::Readable;
pub(crate) use source::{SourceBytes, SourceChunks, SourceNames};
pub(crate) use via_mapper::{CheckMapping, WriteMapped};
pub(crate) use watchers::{Change, Watchers};
pub(crate) use write::Origin;
pub(crate) use writers::{FindOwnWriters, FindWriters, Writer};

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use mayfly_protocol::Ino;
use mayfly_protocol::layout::{IN_USE_BYTE, Placeholder};
use rustc_hash::FxHashMap;

use crate::counters::Counter;
use crate::error::Result;
use crate::gate::Gates;
use crate::node::Node;
use crate::task;

#[derive(Default)]
pub(crate) struct Cache {
    files: RefCell<FxHashMap<Ino, Rc<File>>>,
    /// Names that are valid while their inode is held.
    names: RefCell<FxHashMap<(Ino, u64), Ino>>,
    /// The files, and those with cached blocks, in the order in which they face eviction.
    file_clock: RefCell<VecDeque<Ino>>,
    block_clock: RefCell<VecDeque<Ino>>,
    /// Files with writes to commit, a pin to end, or a hold to give up at the last close.
    busy: RefCell<BTreeSet<Ino>>,
    /// Those that were made here since the last chores, oldest first.
    newborns: RefCell<Vec<Ino>>,
    /// Holds that have ended, with their tickets, and whose homes have yet to be told.
    ended: RefCell<Vec<(Ino, u64)>>,
    requests: recall::Requests,
    editions: Counter,
    /// Bytes of queued writes that lie in this process, not in a client's arena.
    buffered_bytes: Counter,
    /// Held while a name is looked up for reading, which may bring its bytes.
    lookups: Gates<(Ino, u64)>,
    /// Held while a chunk is fetched into an image.
    fills: Gates<(Ino, u64)>,
    /// Held while a file's writable mapping begins, is scanned or ends.
    mappings: Gates<Ino>,
    streams: stream::Streams,
    writers: writers::Writers,
    take_posted_writes: OnceCell<Box<dyn Fn()>>,
    page_cache: OnceCell<Rc<dyn PageCache>>,
    watchers: OnceCell<Rc<dyn Watchers>>,
    kernel_locks: OnceCell<Rc<dyn KernelLocks>>,
}

impl Node {
    /// After a kill: finds the files that programs have open, and what was not yet committed.
    pub(crate) fn load_cache(&self) -> Result<()> {
        self.cache.editions.add(u64::from(self.identity.incarnation) << 40);
        self.load_uncommitted()?;
        self.load_pins()?;
        self.load_twins()?;
        for (stand_in, ino) in self.images.list()? {
            match stand_in {
                Placeholder::BackingFile if self.images.is_locked(stand_in, ino, IN_USE_BYTE) => {
                    _ = self.file_or_new(ino)
                }
                Placeholder::BackingFile if self.file(ino).is_none() => {
                    self.drop_unknown_blocks(ino)?
                }
                _ => {}
            }
        }
        self.cache.files.borrow().values().for_each(|file| {
            file.state_mut().forgotten = true;
            self.mark_busy(file.ino);
        });
        Ok(())
    }

    /// Commits behind the writers, and notices last closes. Returns whether anything is left.
    pub(crate) fn do_cache_chores(&self) -> bool {
        let busy: Vec<Ino> = self.cache.busy.borrow().iter().copied().collect();
        let mut unwanted = Vec::new();
        for &ino in &busy {
            let Some(file) = self.file(ino) else {
                self.cache.busy.borrow_mut().remove(&ino);
                continue;
            };
            if file.state().writes.is_dirty() || file.state().pins.is_some() {
                self.tend(file);
            } else if self.is_unwanted(&file) {
                unwanted.push(ino);
            } else {
                self.cache.busy.borrow_mut().remove(&ino);
            }
        }
        self.cache.newborns.take();
        self.release_closed(unwanted);
        self.expire_streams() | self.report_writers() | !busy.is_empty()
    }

    fn tend(&self, file: Rc<File>) {
        if std::mem::replace(&mut file.state_mut().tended, true) {
            return;
        }
        let node = self.clone();
        task::start(async move {
            // A failure either sticks to the file, or leaves the work for the next round.
            _ = node.tend_pins(&file).await;
            _ = node.flush(&file, true).await;
            file.state_mut().tended = false;
        });
    }

    fn mark_busy(&self, ino: Ino) {
        if self.cache.busy.borrow_mut().insert(ino) {
            self.schedule_chores();
        }
    }
}
