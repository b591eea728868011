//! The audit: a daemon checks a page of what it holds, while programs go on using it.
//!
//! Rotten blocks are mended from the other copy. The namespace is only reported on: if it
//! contradicts itself, nothing says which side is right.

use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::limits::BLOCKS_PER_CHUNK;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::{Run, Sums};
use super::directory::Members;
use super::entries::{Bucket, Found, Lookup, Name};
use super::findings::{Finding, Report};
use super::inode::{Hold, Inode, InodeLink};
use super::rename::CountMoves;
use super::rot::FindRot;
use crate::blocks::{self, BlockSet};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Mirrored;
use crate::peer::{Call, Effect};
use crate::store::{Batch, Key, Record, Side, Table};

const RECORDS_PER_PAGE: usize = 256;
const CHUNKS_PER_PAGE: usize = 16;
/// A restarted daemon needs a moment to finish what it was in the middle of.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// The two numbers of a record.
pub(crate) type Position = (u64, u64);

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub(crate) enum Part {
    Blocks,
    Entries,
    Inodes,
    /// The records of one table against their second copy.
    Copies(u8),
    /// The second copy of the blocks of a neighbour that is down.
    NeighboursBlocks,
}

const COPIED_TABLES: [Table; 5] =
    [Table::Entry, Table::Inode, Table::Member, Table::Xattrs, Table::Chunk];

impl Part {
    /// Blocks come first: mending a second copy must not spread rot.
    pub(crate) fn of_a_daemon() -> impl Iterator<Item = Part> {
        [Part::Blocks, Part::Entries, Part::Inodes]
            .into_iter()
            .chain((0..COPIED_TABLES.len() as u8).map(Part::Copies))
    }
}

/// Asks a daemon to check the page that starts at `from`. The reply says where the next one does.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Audit {
    pub(crate) part: Part,
    pub(crate) from: Position,
}

impl Call for Audit {
    type Reply = (Report, Option<Position>);

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let Audit { part, from } = self;
        let blocks = async |side| {
            let audit = async |key, sums| node.audit_chunk(side, key, sums).await;
            node.audit_page(side, from, CHUNKS_PER_PAGE, audit).await
        };
        match part {
            Part::Blocks => blocks(Side::Own).await,
            Part::NeighboursBlocks => blocks(Side::Mirror).await,
            Part::Entries => {
                let audit = async |key, bucket| node.audit_bucket(key, bucket).await;
                node.audit_page(Side::Own, from, RECORDS_PER_PAGE, audit).await
            }
            Part::Inodes => {
                let audit = async |_, inode| node.audit_inode(inode).await;
                node.audit_page(Side::Own, from, RECORDS_PER_PAGE, audit).await
            }
            Part::Copies(table) => {
                let table = COPIED_TABLES.get(usize::from(table)).ok_or(Errno::EINVAL)?;
                node.audit_copies(*table, from).await
            }
        }
    }
}

fn following(key: Key) -> Position {
    key.minor.checked_add(1).map_or((key.major + 1, 0), |minor| (key.major, minor))
}

impl Node {
    /// Audits up to `limit` records, and says where the next page starts.
    pub(crate) async fn audit_page<R: Record>(
        &self,
        side: Side,
        from: Position,
        limit: usize,
        audit: impl AsyncFn(Key, R) -> Result<Report>,
    ) -> Result<(Report, Option<Position>)> {
        let mut records = Vec::new();
        self.store.visit(side, from, |key, record| {
            records.push((key, record));
            records.len() < limit
        })?;
        let next = records.get(limit - 1).map(|(key, _)| following(*key));
        let mut report = Report::default();
        for audited in join_all(records.into_iter().map(|(key, record)| audit(key, record))).await {
            report.merge(audited.unwrap_or_else(|error| Report::unchecked(&error)));
        }
        Ok((report, next))
    }

    async fn finding(&self, ino: Ino, rank: Rank, reason: String) -> Finding {
        Finding { path: self.path_for_people(ino).await, rank: rank.0, reason }
    }

    async fn audit_chunk(&self, side: Side, key: Key, sums: Sums) -> Result<Report> {
        let (ino, chunk, here) = (Ino(key.major), key.minor, self.rank());
        let mut report = Report { bytes: sums.data().bytes(), ..Report::default() };
        let describe = |blocks: BlockSet, verdict: &str| {
            let first = blocks.runs().next().map_or(0, |run| blocks::byte_range(chunk, &run).start);
            format!("{} bytes from offset {first} on {verdict}", blocks.bytes())
        };
        // Clients wait while a chunk is read, so they get a turn between any two.
        let turn = self.home.auditing.lock().await;
        tokio::task::yield_now().await;
        let rotten = self.rotten_blocks(side, ino, chunk)?;
        drop(turn);
        let mut left = rotten;
        if !rotten.is_empty() {
            if side == Side::Own {
                _ = self.repair(&Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK }).await;
                left = self.rotten_blocks(side, ino, chunk)?;
            }
            let mended = rotten.without(left);
            if !mended.is_empty() {
                let reason = describe(mended, "had rotted");
                report.add_repair(self.finding(ino, here, reason).await);
            }
            if !left.is_empty() {
                let reason = describe(left, "do not match their checksums");
                report.add_damage(self.finding(ino, here, reason).await);
            }
        }
        if side == Side::Own && self.has_mirror() && self.check_mirror().is_ok() {
            let mendable = self.call_mirror(here, FindRot { ino, chunk }).await?.without(left);
            if !mendable.is_empty() {
                self.copy_again(key, mendable).await?;
                let reason = describe(mendable, "had rotted in the second copy");
                report.add_repair(self.finding(ino, self.placement.mirror(here), reason).await);
            }
        }
        Ok(report)
    }

    async fn copy_again(&self, key: Key, blocks: BlockSet) -> Result<()> {
        self.save_with_blocks(Batch(vec![(key, self.store.read(key, <[u8]>::to_vec)?)]), blocks)?;
        self.mirror_changes().await
    }

    async fn audit_bucket(&self, key: Key, bucket: Bucket) -> Result<Report> {
        let mut report = Report { entries: bucket.0.len() as u64, ..Report::default() };
        for entry in bucket.0 {
            let name = Name::new(Ino(key.major), &entry.name);
            if let Some(reason) = look_twice(async || self.judge_entry(&name).await).await? {
                let path = self.name_for_people(&name).await;
                report.add_damage(Finding { path, rank: self.rank().0, reason: reason.into() });
            }
        }
        Ok(report)
    }

    async fn judge_entry(&self, name: &Name) -> Result<Option<&'static str>> {
        let _gate = self.home.names.enter(name.key()).await;
        let Some(entry) = self.entry(Side::Own, name)? else { return Ok(None) };
        let counted = CountMoves { ino: entry.ino, link: entry.link };
        if self.call(entry.ino.owner(), counted).await? != Some(entry.moves) {
            return Ok(Some("the name leads to an inode that is gone, or does not know it"));
        }
        let members = Members { directory: name.directory, first: self.rank(), limit: 1 };
        match self.call(name.directory.owner(), members).await {
            Ok(members) if members == [self.rank()] => Ok(None),
            Ok(_) => Ok(Some("the name is missing from its folder's listing")),
            Err(error) if error.errno == Errno::ENOENT => Ok(Some("the name's folder is gone")),
            Err(error) => Err(error),
        }
    }

    async fn audit_inode(&self, inode: Inode) -> Result<Report> {
        let (ino, mut report) = (inode.attr.ino, Report { inodes: 1, ..Report::default() });
        let mut reasons = Vec::new();
        for link in &inode.links {
            reasons.extend(look_twice(async || self.judge_link(&inode, link).await).await?);
        }
        let lost = inode.failed.filter(|_| !inode.is_orphan());
        let lost = lost.map(|errno| format!("a write to it was lost: {}", Error::from(errno)));
        for reason in reasons.into_iter().map(String::from).chain(lost) {
            report.add_damage(self.finding(ino, self.rank(), reason).await);
        }
        Ok(report)
    }

    async fn judge_link(&self, inode: &Inode, link: &InodeLink) -> Result<Option<&'static str>> {
        let (ino, name) = (inode.attr.ino, link.name.clone());
        let found = match self.call(self.home_of(&name), Lookup { name, hold: Hold::Never }).await {
            Ok((Found::Here(described), _)) => Some(described.inode.attr.ino),
            Ok((Found::Elsewhere(found), _)) => Some(found),
            Err(error) if error.errno == Errno::ENOENT => None,
            Err(error) => return Err(error),
        };
        let reason = if found != Some(ino) {
            "the inode has a name that does not lead to it"
        } else if inode.attr.kind() == Kind::Directory
            && self.fetch_path(ino).await.is_err_and(|error| error.errno == Errno::ENAMETOOLONG)
        {
            "the folder lies inside itself, or over 64 KiB deep"
        } else {
            return Ok(None);
        };
        let now = self.store.get::<Inode>(Side::Own, ino.0, 0)?;
        Ok(now.is_some_and(|inode| inode.links.contains(link)).then_some(reason))
    }

    async fn audit_copies(
        &self,
        table: Table,
        from: Position,
    ) -> Result<(Report, Option<Position>)> {
        let mut report = Report::default();
        if !self.has_mirror() || self.check_mirror().is_err() {
            return Ok((report, None));
        }
        let first = Key::new(table, Side::Own, from.0, from.1);
        let end = Key::new(table, Side::Own, u64::MAX, u64::MAX);
        let before = self.store.fingerprints(first..=end, RECORDS_PER_PAGE)?;
        let last = before.get(RECORDS_PER_PAGE - 1).map_or(end, |(key, _)| *key);
        let serial = self.last_change();
        self.mirror_changes().await?;
        let copy = self.call_mirror(self.rank(), Fingerprints(first, last)).await?;
        // A record that has changed meanwhile may differ for that reason, and is copied anyway.
        let unchanged = self.last_change() == serial;
        // One that only the second copy has is left alone: it may be the last trace of a loss.
        for &(key, _) in before.iter().filter(|record| !copy.contains(record)) {
            self.copy_again(key, BlockSet::ALL).await?;
            // Each of the two has made its own top directory, at its own time.
            if unchanged && key != Key::new(Table::Inode, Side::Own, Ino::ROOT.0, 0) {
                let (ino, mirror) = (Ino(key.major), self.placement.mirror(self.rank()));
                let reason = "a record differed in the second copy".into();
                report.add_repair(self.finding(ino, mirror, reason).await);
            }
        }
        Ok((report, (last != end).then(|| following(last))))
    }
}

async fn look_twice<T>(judge: impl AsyncFn() -> Result<Option<T>>) -> Result<Option<T>> {
    if judge().await?.is_none() {
        return Ok(None);
    }
    tokio::time::sleep(SECOND_LOOK).await;
    judge().await
}

/// Asks for a hash of each record from one key to another.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Fingerprints(Key, Key);

impl Fingerprints {
    fn answer(self, node: &Node, side: Side) -> Result<Vec<(Key, u64)>> {
        crate::error::ensure(self.0 <= self.1, Errno::EINVAL)?;
        let found =
            node.store.fingerprints(self.0.on(side)..=self.1.on(side), 2 * RECORDS_PER_PAGE)?;
        Ok(found.into_iter().map(|(key, hash)| (key.on(Side::Own), hash)).collect())
    }
}

impl Call for Fingerprints {
    type Reply = Vec<(Key, u64)>;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        self.answer(node, Side::Own)
    }

    fn serve_mirror(self, node: &Node) -> Result<Self::Reply> {
        self.answer(node, Side::Mirror)
    }
}
