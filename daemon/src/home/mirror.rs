//! The second copy: with `--copies 2`, the next rank mirrors a daemon's records and blocks.
//!
//! Every change passes through the one daemon that owns what it changes, so there is nothing to
//! agree on. That daemon journals which keys and blocks are *unmirrored* in the same batch, sends
//! their current content, one message at a time, and replies to its caller after that. The mirror
//! only ever answers reads, and only when the owner is down; so the copies cannot diverge.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::chunks::Run;
use crate::blocks::{self, BLOCK, BlockSet};
use crate::error::{Error, Result, ensure};
use crate::node::Node;
use crate::peer::Mirrored;
use crate::peer::{Bulk, Call, Effect};
use crate::store::{Batch, Change, Key, Record, Side, Table};
use crate::task;

/// A message takes no further change once it has this many bytes or keys.
const MESSAGE_BYTES: u64 = 4 << 20;
const MESSAGE_KEYS: usize = 256;

/// What one batch changed, under a serial number. For chunks, `blocks` says which.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct Unmirrored {
    keys: Vec<Key>,
    blocks: BlockSet,
}

impl Record for Unmirrored {
    const TABLE: Table = Table::Unmirrored;
}

/// What protects a message's bytes on their way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Guard {
    /// Their blocks' checksums, so that they can leave unread. The mirror refuses them if they are
    /// damaged, and also if a later write has got in between or they had rotted in scratch.
    Sums,
    /// A digest of a copy, which only damage on the wire can upset.
    Digest,
}

#[derive(Default)]
pub(super) struct Backlog {
    queue: RefCell<VecDeque<(u64, Unmirrored)>>,
    last_serial: Cell<u64>,
    sending: Mutex<()>,
}

impl Node {
    /// Commits a batch that may need a second copy.
    pub(crate) fn save(&self, batch: Batch) -> Result<()> {
        self.save_with_blocks(batch, BlockSet::default())
    }

    pub(super) fn save_with_blocks(&self, mut batch: Batch, blocks: BlockSet) -> Result<()> {
        if batch.0.is_empty() {
            return Ok(());
        }
        let mut added = Vec::new();
        if self.has_mirror() {
            let keys: Vec<Key> =
                batch.0.iter().map(|(key, _)| *key).filter(|key| key.is_mirrored()).collect();
            for (serial, keys) in
                (self.home.mirror.last_serial.get() + 1..).zip(keys.chunks(MESSAGE_KEYS))
            {
                let unmirrored = Unmirrored { keys: keys.to_vec(), blocks };
                batch = batch.put(serial, 0, &unmirrored);
                added.push((serial, unmirrored));
            }
        }
        self.store.commit(batch)?;
        added
            .into_iter()
            .for_each(|(serial, unmirrored)| self.queue_unmirrored(serial, unmirrored));
        Ok(())
    }

    pub(super) fn queue_unmirrored(&self, serial: u64, unmirrored: Unmirrored) {
        self.home.mirror.last_serial.set(serial);
        self.home.mirror.queue.borrow_mut().push_back((serial, unmirrored));
        self.schedule_chores();
    }

    /// Moves with every change that needs a second copy.
    pub(super) fn last_change(&self) -> u64 {
        self.home.mirror.last_serial.get()
    }

    /// Sends the current content of the front of the queue. Returns how many items that covers.
    async fn send_to_mirror(&self) -> Result<usize> {
        let mirror = self.placement.mirror(self.rank());
        for guard in [Guard::Sums, Guard::Digest] {
            let (message, count) = self.next_mirror_message(guard)?;
            if self.call(mirror, message).await? {
                return Ok(count);
            }
        }
        Err(Error::io("the mirror has refused a copy"))
    }

    fn next_mirror_message(&self, guard: Guard) -> Result<(Mirror, usize)> {
        let mut changed = BTreeMap::<Key, BlockSet>::new();
        let (mut count, mut bytes) = (0, 0);
        for (_, Unmirrored { keys, blocks }) in self.home.mirror.queue.borrow().iter() {
            if bytes >= MESSAGE_BYTES || changed.len() >= MESSAGE_KEYS {
                break;
            }
            for key in keys {
                let known = changed.entry(*key).or_default();
                *known = known.with(*blocks);
                bytes += if key.is_in(Table::Chunk) {
                    blocks.bytes()
                } else {
                    self.store.read(*key, <[u8]>::len)?.unwrap_or(0) as u64
                };
            }
            count += 1;
        }
        let mut message = Mirror::default();
        for (key, blocks) in changed {
            if !key.is_in(Table::Chunk) {
                message.records.push((key, self.store.read(key, <[u8]>::to_vec)?));
                continue;
            }
            for blocks in blocks.runs() {
                let run = Run { ino: Ino(key.major), chunk: key.minor, blocks };
                let content = if self.store.read(key, |_| ())?.is_none() {
                    Default::default()
                } else if guard == Guard::Sums {
                    self.offer_blocks(&run, u64::MAX)?
                } else {
                    self.read_blocks(Side::Own, &run)?
                };
                message.runs.push((run, content.sums));
                message.bytes.append(content.bytes);
            }
        }
        message.digest = (guard == Guard::Digest).then(|| digest(&message.bytes));
        Ok((message, count))
    }

    pub(super) fn retry_mirroring(&self) -> bool {
        let behind = !self.home.mirror.queue.borrow().is_empty();
        if behind && self.home.mirror.sending.try_lock().is_ok() {
            let node = self.clone();
            task::start(async move { _ = node.mirror_changes().await });
        }
        behind
    }
}

impl Mirrored for Node {
    async fn mirror_changes(&self) -> Result<()> {
        let backlog = &self.home.mirror;
        let wanted = backlog.last_serial.get();
        let behind = || backlog.queue.borrow().front().is_some_and(|(serial, _)| *serial <= wanted);
        while behind() {
            let _turn = backlog.sending.lock().await;
            if behind() {
                self.check_mirror()?;
                let count = Box::pin(self.send_to_mirror()).await?;
                let serials: Vec<u64> =
                    backlog.queue.borrow().iter().take(count).map(|(serial, _)| *serial).collect();
                self.store.commit(
                    serials.into_iter().fold(Batch::default(), |batch, serial| {
                        batch.delete::<Unmirrored>(serial, 0)
                    }),
                )?;
                backlog.queue.borrow_mut().drain(..count);
            }
        }
        Ok(())
    }
}

fn digest(bytes: &Bulk) -> u64 {
    let mut hasher = Xxh3::new();
    bytes.slices().for_each(|part| hasher.update(part));
    hasher.digest()
}

/// From an owner to its mirror, which says whether it has taken it.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct Mirror {
    runs: Vec<(Run, Vec<u32>)>,
    records: Vec<Change>,
    digest: Option<u64>,
    #[rkyv(with = Skip)]
    bytes: Bulk,
}

impl Call for Mirror {
    type Reply = bool;
    const EFFECT: Effect = Effect::Urgent;

    async fn serve(mut self, node: &Node, from: Rank) -> Result<bool> {
        ensure(
            node.has_mirror() && from == node.placement.mirrored_by(node.rank()),
            Errno::EINVAL,
        )?;
        if self.digest.is_some_and(|sent| digest(&self.bytes) != sent) {
            return Err(Error::garbled("bytes for the second copy"));
        }
        let mut contents = Vec::new();
        for (_, sums) in &self.runs {
            let bytes = self.bytes.take(sums.len() * BLOCK)?;
            if self.digest.is_none() && !blocks::all_match(&bytes, sums) {
                return Ok(false);
            }
            contents.push(bytes);
        }
        for ((run, sums), bytes) in self.runs.iter().zip(contents) {
            node.write_blocks(Side::Mirror, run, sums, &bytes)?;
            if sums.is_empty() && !node.owns_chunks_of(Side::Mirror, run.ino)? {
                node.images.remove(Side::Mirror, run.ino);
            }
        }
        let records = self.records.into_iter().map(|(key, value)| (key.on(Side::Mirror), value));
        node.store.commit(Batch(records.collect())).map(|()| true)
    }

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.bytes)
    }
}
