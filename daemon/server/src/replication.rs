//! The second copy: with `--copies 2`, another node keeps a replica of a partition's records and blocks.
//!
//! Every change passes through the partition's primary, so there is nothing to agree on. The primary
//! sends the current content of its backlog, one message at a time, and replies to its caller after
//! that. The replica only answers reads, and only when the primary is down, so the two cannot diverge.

use std::collections::BTreeMap;
use std::rc::Rc;

use mayfly_base::{Error, Result, ensure, task};
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Call, Effect, Router, Rpc, Target};
use mayfly_storage::blocks::{self, BLOCK, BlockSet};
use mayfly_storage::chunks::{BlockRange, Checksummed, ChunkStore};
use mayfly_storage::metadata::{Batch, Change, Key, MetadataStore, Side, Table};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::Xxh3;

/// A message takes no further change once it has this many bytes or keys.
const MESSAGE_BYTES: u64 = 4 << 20;
const MESSAGE_KEYS: usize = 256;

/// From a primary to its replica, which says whether it has taken it.
#[derive(Archive, Serialize, Deserialize, Default)]
struct Replicate {
    ranges: Vec<(BlockRange, Vec<u32>)>,
    records: Vec<Change>,
    /// Without it, the replica refuses blocks that do not match their checksums. With it, it takes
    /// those that were corrupt at the primary already.
    digest: Option<u64>,
    #[rkyv(with = Skip)]
    bytes: Bulk,
}

impl Call for Replicate {
    type Reply = bool;
    const EFFECT: Effect = Effect::Urgent;

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.bytes)
    }
}

pub(crate) struct Replicator {
    rpc: Rc<Rpc>,
    metadata: Rc<MetadataStore>,
    chunks: Rc<ChunkStore>,
    sending: Mutex<()>,
}

impl Replicator {
    pub(crate) fn new(
        router: &Router,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        chunks: &Rc<ChunkStore>,
    ) -> Rc<Replicator> {
        let (rpc, metadata, chunks) = (rpc.clone(), metadata.clone(), chunks.clone());
        let this = Rc::new(Replicator { rpc, metadata, chunks, sending: Mutex::default() });
        router.add(&this, async |this, call, from| this.receive(call, from));
        this
    }

    /// Where this partition's second copy is, if it has one.
    pub(crate) fn replica(&self) -> Option<Target> {
        self.rpc.map().has_replicas().then(|| Target::Replica(self.rpc.partition()))
    }

    /// Refuses a change that could not get its second copy.
    pub(crate) fn check(&self) -> Result<()> {
        self.replica().map_or(Ok(()), |replica| self.rpc.check(replica))
    }

    /// Returns once the replica has every change made so far.
    pub(crate) async fn sync(&self) -> Result<()> {
        let backlog = &self.metadata.backlog;
        let wanted = backlog.last_serial();
        let is_behind = || backlog.first_serial().is_some_and(|serial| serial <= wanted);
        while is_behind() {
            let _turn = self.sending.lock().await;
            if is_behind() {
                let count = Box::pin(self.send()).await?;
                self.metadata.note_replicated(count)?;
            }
        }
        Ok(())
    }

    /// Tries again what a silent replica has held up. Returns whether anything is left.
    pub(crate) fn retry(self: &Rc<Self>) -> bool {
        let is_behind = self.metadata.backlog.first_serial().is_some();
        if is_behind && self.sending.try_lock().is_ok() {
            let this = self.clone();
            task::start(async move { _ = this.sync().await });
        }
        is_behind
    }

    /// Sends the current content of the front of the backlog. Returns how many items that covers.
    async fn send(&self) -> Result<usize> {
        self.check()?;
        let replica = self.rpc.map().replica(self.rpc.partition()).ok_or(Errno::EINVAL)?;
        for with_digest in [false, true] {
            let (mut message, count) = self.next_message()?;
            message.digest = with_digest.then(|| digest(&message.bytes));
            if self.rpc.call(replica, message).await? {
                return Ok(count);
            }
        }
        Err(Error::io("the second copy's node has refused a change"))
    }

    fn next_message(&self) -> Result<(Replicate, usize)> {
        let (mut changed, mut bytes) = (BTreeMap::<Key, BlockSet>::new(), 0);
        let count = self.metadata.backlog.take_while(|keys, blocks| {
            let has_space = bytes < MESSAGE_BYTES && changed.len() < MESSAGE_KEYS;
            for key in keys.iter().filter(|_| has_space) {
                let known = changed.entry(*key).or_default();
                *known = known.with(blocks);
                let record_bytes =
                    || self.metadata.read(*key, <[u8]>::len).ok().flatten().unwrap_or(0) as u64;
                bytes += if key.is_in(Table::Chunk) { blocks.bytes() } else { record_bytes() };
            }
            has_space
        });
        let mut message = Replicate::default();
        for (key, blocks) in changed {
            if !key.is_in(Table::Chunk) {
                message.records.push((key, self.metadata.read(key, <[u8]>::to_vec)?));
                continue;
            }
            for blocks in blocks.runs() {
                let range = BlockRange { ino: Ino(key.major), chunk: key.minor, blocks };
                let content = match self.metadata.read(key, |_| ())? {
                    Some(()) => self.chunks.stored.read(Side::Own, &range)?,
                    None => Checksummed::default(),
                };
                message.ranges.push((range, content.sums));
                message.bytes.push(content.bytes);
            }
        }
        Ok((message, count))
    }

    fn receive(&self, mut message: Replicate, from: Rank) -> Result<bool> {
        let map = self.rpc.map();
        ensure(
            map.replicated_on(self.rpc.rank()).is_some_and(|it| map.primary(it) == from),
            Errno::EINVAL,
        )?;
        if message.digest.is_some_and(|sent| digest(&message.bytes) != sent) {
            return Err(Error::garbled("bytes for the second copy"));
        }
        let mut contents = Vec::new();
        for (range, sums) in message.ranges {
            let bytes = message.bytes.take(sums.len() * BLOCK)?;
            if message.digest.is_none() && !blocks::all_match(&bytes, &sums) {
                return Ok(false);
            }
            contents.push((range, Checksummed { sums, bytes }));
        }
        contents
            .iter()
            .try_for_each(|(range, content)| self.chunks.stored.write_replica(range, content))?;
        let records =
            message.records.into_iter().map(|(key, value)| (key.on(Side::Replica), value));
        self.metadata.commit(Batch::of(records.collect())).map(|()| true)
    }
}

fn digest(bytes: &Bulk) -> u64 {
    let mut hasher = Xxh3::new();
    bytes.parts().iter().for_each(|part| hasher.update(part));
    hasher.digest()
}
