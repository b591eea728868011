//! Reading a chunk at the source, so that the job never gets parts of two versions of a file.
//!
//! An object has its ETag. A POSIX file has changed if its size or mtime has. If only its ctime
//! has, that may be a chmod or a new link, or a rewrite whose mtime was set back, and only the bytes
//! can tell. So a daemon notes a digest of each chunk that it reads. A chunk that is read again must
//! match its digest; before a new one is read, every daemon compares all that it has read so far.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::{Dataset, Item};
use crate::error::Result;
use crate::gate::Gates;
use crate::node::Node;
use crate::peer::Call;
use crate::staging::external::{Dir, Stat, changed, flatten, open_origin};
use crate::staging::paths::split;
use crate::store::{Batch, Record, Side, Table};

/// How often a read follows a ctime that keeps moving.
const ATTEMPTS: usize = 4;
const COMPARED_AT_ONCE: usize = 16;
/// When more files have been compared, all are forgotten.
const COMPARED_FILES_MAX: usize = 4096;

/// A chunk that this daemon has read from a POSIX source.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Seen {
    digest: u64,
    /// The file's ctime when the chunk last had that digest.
    ctime_ns: i64,
}

impl Record for Seen {
    const TABLE: Table = Table::DatasetDigest;
}

#[derive(Default)]
pub(super) struct Comparisons {
    /// The ctime with which a file is known to hold all that the job has read of it.
    passed: RefCell<FxHashMap<Ino, i64>>,
    /// Held while this daemon asks all to compare a file, and while it compares its own share.
    asking: Gates<Ino>,
    comparing: Gates<Ino>,
}

pub(super) fn chunk_range(item: &Item, chunk: u64) -> Range<u64> {
    let start = chunk.saturating_mul(CHUNK_BYTES).min(item.stat.size);
    start..item.stat.size.min(start + CHUNK_BYTES)
}

impl Node {
    pub(super) async fn read_source(&self, ino: Ino, item: &Item, chunk: u64) -> Result<Bytes> {
        let dataset = self.dataset(item.dataset)?;
        let failure = |error| dataset.failure(&item.path, error);
        let seen = self.store.get::<Seen>(Side::Own, ino.0, chunk)?;
        let passed = self.datasets.comparisons.passed.borrow().get(&ino).copied();
        let known_ctime = passed.or(seen.as_ref().map(|seen| seen.ctime_ns));
        let mut ctime_ns = known_ctime.unwrap_or(item.stat.ctime_ns);
        for _ in 0..ATTEMPTS {
            match self.read_version(&dataset, item, chunk, ctime_ns).await {
                Ok(bytes) => return self.note_digest(ino, item, chunk, ctime_ns, bytes),
                Err(error) if item.stat.tag.is_none() && may_be_untouched(&error) => {}
                Err(error) => return Err(failure(error)),
            }
            dataset.close_if_gone(self, split(&item.path).0).await;
            ctime_ns = self.current_ctime(&dataset, item).await.map_err(failure)?;
            if seen.is_none() && item.stat.size > CHUNK_BYTES && ctime_ns != item.stat.ctime_ns {
                match self.compare_everywhere(ino, item, ctime_ns).await {
                    Err(error) if error.errno != Errno::EAGAIN => return Err(error),
                    _ => {}
                }
                // Unless that has passed, the next read must not succeed.
                let passed = self.datasets.comparisons.passed.borrow().get(&ino).copied();
                ctime_ns = passed.unwrap_or(item.stat.ctime_ns);
            }
        }
        Err(failure(changed()))
    }

    /// A chunk, provided that the file has its first size and mtime, and this ctime.
    async fn read_version(
        &self,
        dataset: &Dataset,
        item: &Item,
        chunk: u64,
        ctime_ns: i64,
    ) -> io::Result<Bytes> {
        let (stat, range) = (Stat { ctime_ns, ..item.stat.clone() }, chunk_range(item, chunk));
        let (folder, name) = self.locate_bytes(dataset, item).await?;
        let extents = folder.read(name, &stat, range.clone()).await?;
        self.counters.source_bytes.add(extents.iter().map(|(_, bytes)| bytes.len() as u64).sum());
        Ok(flatten(extents, &range))
    }

    async fn locate_bytes<'a>(
        &self,
        dataset: &'a Dataset,
        item: &'a Item,
    ) -> io::Result<(Dir, &'a [u8])> {
        match &item.origin {
            Some(origin) => open_origin(&dataset.folder(self, b"").await?, origin).await,
            None => dataset.locate(self, &item.path).await,
        }
    }

    /// The file's ctime, provided that its size and mtime are as they were.
    async fn current_ctime(&self, dataset: &Dataset, item: &Item) -> io::Result<i64> {
        let (folder, name) = self.locate_bytes(dataset, item).await?;
        let now = folder.stat(name).await?.ok_or(io::ErrorKind::NotFound)?;
        let identity = |stat: &Stat| (stat.kind(), stat.size, stat.mtime_ns);
        if identity(&now) == identity(&item.stat) { Ok(now.ctime_ns) } else { Err(changed()) }
    }

    /// Passes a chunk, unless it has had other bytes before.
    fn note_digest(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        ctime_ns: i64,
        bytes: Bytes,
    ) -> Result<Bytes> {
        let seen = self.store.get::<Seen>(Side::Own, ino.0, chunk)?;
        if item.stat.tag.is_some() || seen.as_ref().is_some_and(|seen| seen.ctime_ns == ctime_ns) {
            return Ok(bytes);
        }
        let digest = xxh3_64(&bytes);
        if seen.is_some_and(|seen| seen.digest != digest) {
            return Err(self.dataset(item.dataset)?.failure(&item.path, changed()));
        }
        self.store.commit(Batch::default().put(ino.0, chunk, &Seen { digest, ctime_ns }))?;
        Ok(bytes)
    }

    /// `EAGAIN` means that the ctime has moved on meanwhile.
    async fn compare_everywhere(&self, ino: Ino, item: &Item, ctime_ns: i64) -> Result<()> {
        let Comparisons { passed, asking, .. } = &self.datasets.comparisons;
        let _gate = asking.enter(ino).await;
        if passed.borrow().get(&ino) == Some(&ctime_ns) {
            return Ok(());
        }
        let chunks = 0..item.stat.size.div_ceil(CHUNK_BYTES);
        let owners = chunks.map(|chunk| self.chunk_owner(item, chunk)).chain([self.rank()]);
        let owners: BTreeSet<_> = owners.collect();
        self.call_each(owners, CompareSeen { item: item.clone(), ctime_ns }).await?;
        let mut passed = passed.borrow_mut();
        if passed.len() >= COMPARED_FILES_MAX {
            passed.clear();
        }
        passed.insert(ino, ctime_ns);
        Ok(())
    }
}

fn may_be_untouched(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StaleNetworkFileHandle | io::ErrorKind::NotFound)
}

/// Asks a daemon whether a file, at this ctime, has the bytes that the daemon has read of it.
///
/// It only ever notes that a chunk had its digest at a ctime, which stays true whenever it is served.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct CompareSeen {
    item: Item,
    ctime_ns: i64,
}

impl Call for CompareSeen {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let CompareSeen { item, ctime_ns } = self;
        let (dataset, (ino, item)) = (node.dataset(item.dataset)?, node.adopt_item(item)?);
        let _gate = node.datasets.comparisons.comparing.enter(ino).await;
        let compare = async |chunk| match node.read_version(&dataset, &item, chunk, ctime_ns).await
        {
            Ok(bytes) => node.note_digest(ino, &item, chunk, ctime_ns, bytes).map(drop),
            Err(error) if may_be_untouched(&error) => {
                dataset.close_if_gone(node, split(&item.path).0).await;
                Err(Errno::EAGAIN.into())
            }
            Err(error) => Err(dataset.failure(&item.path, error)),
        };
        let mut from = 0;
        loop {
            let page = node.store.scan::<Seen>(Side::Own, ino.0, from, COMPARED_AT_ONCE)?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = last + 1;
            let unconfirmed = page.iter().filter(|(_, seen)| seen.ctime_ns != ctime_ns);
            futures::future::try_join_all(unconfirmed.map(|(chunk, _)| compare(*chunk))).await?;
        }
    }
}
