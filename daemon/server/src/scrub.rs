//! The scrub: a daemon checks a page of what it holds, while programs go on using it.
//!
//! Corrupt blocks are mended from the other copy. The namespace is only reported on: if it
//! contradicts itself, nothing says which side is right.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use mayfly_rpc::{Call, Effect, Rpc, Target};
use mayfly_storage::blocks::{self, BlockSet};
use mayfly_storage::chunks::{BlockRange, StoredChunks};
use mayfly_storage::metadata::{Batch, Key, MetadataStore, Position, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::api::{
    Finding, Found, Hold, Inode, InodeLink, ListMembers, Lookup, Name, Report, Scrub, ScrubPart,
};
use crate::chunks::ChunkServer;
use crate::client::{display_name, display_path, fetch_path};
use crate::names::{Bucket, Entries};
use crate::replication::Replicator;
use crate::routes::Routes;

const RECORDS_PER_PAGE: usize = 256;
const CHUNKS_PER_PAGE: usize = 16;
/// A restarted daemon needs a moment to finish what it was in the middle of.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// Asks a replica for the corrupt blocks of a chunk.
#[derive(Archive, Serialize, Deserialize)]
struct FindCorruption(Ino, u64);

impl Call for FindCorruption {
    type Reply = BlockSet;
    const EFFECT: Effect = Effect::Reads;
}

/// Asks a replica for a hash of each record from one key to another.
#[derive(Archive, Serialize, Deserialize)]
struct Fingerprints(Key, Key);

impl Call for Fingerprints {
    type Reply = Vec<(Key, u64)>;
    const EFFECT: Effect = Effect::Reads;
}

pub(crate) struct Scrubber {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) chunks: Rc<ChunkServer>,
    pub(crate) entries: Rc<Entries>,
    pub(crate) replicator: Rc<Replicator>,
    pub(crate) is_primary: bool,
    /// Held while a chunk is read, which leaves the device to programs.
    pub(crate) reading: Mutex<()>,
}

impl Scrubber {
    pub(crate) fn serve(self, routes: &Routes) {
        let this = Rc::new(self);
        routes.add_unconfirmed(&this, async |this, call, _| this.scrub(call).await);
        routes.add_unconfirmed(&this, async |this, FindCorruption(ino, chunk), _| {
            this.stored.find_corruption(this.rpc.workers(), (ino, chunk)).await
        });
        routes.add_unconfirmed(&this, async |this, Fingerprints(first, last), _| {
            ensure(first <= last, Errno::EINVAL)?;
            this.fingerprints(first..last.next(), 2 * RECORDS_PER_PAGE).await
        });
    }

    /// A hash of each of the first `limit` records among `keys`.
    async fn fingerprints(&self, keys: Range<Key>, limit: usize) -> Result<Vec<(Key, u64)>> {
        self.metadata.first(keys, limit, |key, bytes| Ok((key, xxh3_64(bytes)))).await
    }

    async fn scrub(&self, Scrub { part, from }: Scrub) -> Result<(Report, Option<Position>)> {
        match part {
            ScrubPart::Blocks => {
                let (page, next) = self.stored.page(from, CHUNKS_PER_PAGE).await?;
                Ok((
                    Report::gather(page.into_iter().map(|range| self.scrub_chunk(range))).await,
                    next,
                ))
            }
            _ if !self.is_primary => Err(Errno::EINVAL.into()),
            ScrubPart::Entries => {
                let (page, next) = self.metadata.page(from, RECORDS_PER_PAGE).await?;
                Ok((
                    Report::gather(
                        page.into_iter().map(|(key, bucket)| self.scrub_bucket(key, bucket)),
                    )
                    .await,
                    next,
                ))
            }
            ScrubPart::Inodes => {
                let (page, next) = self.metadata.page(from, RECORDS_PER_PAGE).await?;
                Ok((
                    Report::gather(page.into_iter().map(|(_, inode)| self.scrub_inode(inode)))
                        .await,
                    next,
                ))
            }
            ScrubPart::Copies(table) => self.scrub_copies(table, from).await,
        }
    }

    async fn finding(&self, ino: Ino, rank: Rank, reason: String) -> Finding {
        Finding { path: display_path(&self.rpc, ino).await, rank: rank.0, reason }
    }

    /// The node with the second copy, unless that is down.
    fn living_replica(&self) -> Option<Rank> {
        self.replicator.replica().filter(|rank| self.rpc.check(*rank).is_ok())
    }

    async fn scrub_chunk(&self, range: BlockRange) -> Result<Report> {
        let (BlockRange { ino, chunk, .. }, here, stored) =
            (range.clone(), self.rpc.rank(), &self.stored);
        let mut report =
            Report { bytes: stored.data(ino, chunk).await?.bytes(), ..Report::default() };
        let describe = |blocks: BlockSet, verdict: &str| {
            let first = blocks.runs().next().map_or(0, |run| blocks::byte_range(chunk, &run).start);
            format!("{} bytes from offset {first} on {verdict}", blocks.bytes())
        };
        let find_corruption = || stored.find_corruption(self.rpc.workers(), (ino, chunk));
        let turn = self.reading.lock().await;
        let corrupt = find_corruption().await?;
        drop(turn);
        let mut left = corrupt;
        if !corrupt.is_empty() && self.is_primary {
            _ = self.chunks.repair(&range).await;
            left = find_corruption().await?;
        }
        let mended = corrupt.without(left);
        if !mended.is_empty() {
            report.add_repair(self.finding(ino, here, describe(mended, "had rotted")).await);
        }
        if !left.is_empty() {
            report.add_damage(
                self.finding(ino, here, describe(left, "do not match their checksums")).await,
            );
        }
        if let Some(replica) = self.living_replica().filter(|_| self.is_primary) {
            let found = self
                .rpc
                .call(Target::Replica(self.rpc.partition()), FindCorruption(ino, chunk))
                .await?;
            let mendable = found.without(left);
            if !mendable.is_empty() {
                self.copy_again(Key::new(Table::Chunk, ino.0, chunk), mendable).await?;
                let reason = describe(mendable, "had rotted in the second copy");
                report.add_repair(self.finding(ino, replica, reason).await);
            }
        }
        Ok(report)
    }

    async fn copy_again(&self, key: Key, blocks: BlockSet) -> Result<()> {
        let _resident = self.metadata.page_in([key.alone()]).await?;
        self.metadata.commit(Batch {
            changes: vec![(key, self.metadata.read(key, <[u8]>::to_vec)?)],
            blocks,
            ..Batch::default()
        })?;
        self.replicator.flush().await
    }

    async fn scrub_bucket(&self, key: Key, bucket: Bucket) -> Result<Report> {
        let mut report = Report { entries: bucket.0.len() as u64, ..Report::default() };
        for entry in bucket.0 {
            let name = Name::new(Ino(key.major), &entry.name);
            if let Some(reason) = look_twice(async || self.judge_entry(&name).await).await? {
                let path = display_name(&self.rpc, &name).await;
                report.add_damage(Finding { path, rank: self.rpc.rank().0, reason: reason.into() });
            }
        }
        Ok(report)
    }

    async fn judge_entry(&self, name: &Name) -> Result<Option<&'static str>> {
        let _lock = self.entries.lock(name).await?;
        let Some(entry) = self.entries.get(name)? else { return Ok(None) };
        if self.rpc.call(entry.ino.partition(), entry.count_moves()).await? != Some(entry.moves) {
            return Ok(Some("the name leads to an inode that is gone, or does not know it"));
        }
        let (directory, first) = (name.directory, self.rpc.partition());
        match self.rpc.call(directory.partition(), ListMembers { directory, first, limit: 1 }).await
        {
            Ok(members) if members == [first] => Ok(None),
            Ok(_) => Ok(Some("the name is missing from its folder's listing")),
            Err(error) if error.errno == Errno::ENOENT => Ok(Some("the name's folder is gone")),
            Err(error) => Err(error),
        }
    }

    async fn scrub_inode(&self, inode: Inode) -> Result<Report> {
        let (ino, mut report) = (inode.attr.ino, Report { inodes: 1, ..Report::default() });
        let mut reasons = Vec::new();
        for link in &inode.links {
            reasons.extend(look_twice(async || self.judge_link(&inode, link).await).await?);
        }
        let lost = inode.failed.filter(|_| !inode.is_orphan());
        let lost = lost.map(|it| format!("a write to it was lost: {}", Error::from(it.errno)));
        for reason in reasons.into_iter().map(String::from).chain(lost) {
            report.add_damage(self.finding(ino, self.rpc.rank(), reason).await);
        }
        Ok(report)
    }

    async fn judge_link(&self, inode: &Inode, link: &InodeLink) -> Result<Option<&'static str>> {
        let (ino, name) = (inode.attr.ino, link.name.clone());
        let found = match self
            .rpc
            .call(name.owner(self.rpc.placement()), Lookup { name, hold: Hold::Never })
            .await
        {
            Ok((Found::Here(described), _)) => Some(described.inode.attr.ino),
            Ok((Found::Elsewhere(found), _)) => Some(found),
            Err(error) if error.errno == Errno::ENOENT => None,
            Err(error) => return Err(error),
        };
        let reason = if found != Some(ino) {
            "the inode has a name that does not lead to it"
        } else if inode.attr.kind() == Kind::Directory
            && fetch_path(&self.rpc, ino)
                .await
                .is_err_and(|error| error.errno == Errno::ENAMETOOLONG)
        {
            "the folder lies inside itself, or over 64 KiB deep"
        } else {
            return Ok(None);
        };
        let now = self.metadata.fetch::<Inode>(ino.0, 0).await?;
        Ok(now.is_some_and(|inode| inode.links.contains(link)).then_some(reason))
    }

    async fn scrub_copies(
        &self,
        table: Table,
        from: Position,
    ) -> Result<(Report, Option<Position>)> {
        let mut report = Report::default();
        let Some(replica) = self.living_replica() else { return Ok((report, None)) };
        let first = Key::new(table, from.0, from.1);
        let end = Key::new(table, u64::MAX, u64::MAX);
        let before = self.fingerprints(table.starting_at(from), RECORDS_PER_PAGE).await?;
        let last = before.get(RECORDS_PER_PAGE - 1).map_or(end, |(key, _)| *key);
        let serial = self.metadata.backlog.last_serial();
        self.replicator.flush().await?;
        let copy =
            self.rpc.call(Target::Replica(self.rpc.partition()), Fingerprints(first, last)).await?;
        // A record that has changed meanwhile may differ for that reason, and is copied anyway.
        let unchanged = self.metadata.backlog.last_serial() == serial;
        // One that only the second copy has is left alone: it may be the last trace of a loss.
        for &(key, _) in before.iter().filter(|record| !copy.contains(record)) {
            self.copy_again(key, BlockSet::ALL).await?;
            // Each of the two has made its own top directory, at its own time.
            if unchanged && key != Key::new(Table::Inode, Ino::ROOT.0, 0) {
                let reason = "a record differed in the second copy".into();
                report.add_repair(self.finding(Ino(key.major), replica, reason).await);
            }
        }
        Ok((report, (last != end).then(|| last.following())))
    }
}

async fn look_twice<T>(judge: impl AsyncFn() -> Result<Option<T>>) -> Result<Option<T>> {
    if judge().await?.is_none() {
        return Ok(None);
    }
    tokio::time::sleep(SECOND_LOOK).await;
    judge().await
}
