//! Reading a chunk at the source, so that the job never gets parts of two versions of a file.
//!
//! An object has its ETag. A POSIX file has changed if its size or mtime has. If only its ctime
//! has, that may be a chmod or a new link, or a rewrite whose mtime was set back, and only the
//! bytes can tell. So a daemon notes a digest of each chunk that it reads. A chunk that is read
//! again must match its digest; before a new one is read, every daemon compares all that it has
//! read so far.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{KeyedLock, Result, assemble};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::{Call, Router};
use mayfly_storage::metadata::{Batch, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::Catalog;
use super::item::Item;
use super::meter::SourceMeter;
use super::source::Dataset;
use crate::external::{Dir, Stat, changed, flatten, open_origin};
use crate::paths::split;

/// How often a read follows a ctime that keeps moving.
const ATTEMPTS: usize = 4;
const COMPARED_AT_ONCE: usize = 16;
/// When more files have been compared, all are forgotten.
const COMPARED_FILES_MAX: usize = 4096;

/// A chunk that this daemon has read from a POSIX source.
#[derive(Archive, Serialize, Deserialize)]
struct Seen {
    digest: u64,
    /// The file's ctime when the chunk last had that digest.
    ctime_ns: i64,
}

impl Record for Seen {
    const TABLE: Table = Table::DatasetDigest;
}

/// Asks a daemon whether a file, at this ctime, has the bytes that the daemon has read of it.
///
/// It only ever notes that a chunk had its digest at a ctime, which stays true whenever it is
/// served.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct CompareSeen {
    item: Item,
    ctime_ns: i64,
}

impl Call for CompareSeen {
    type Reply = ();
}

pub(super) struct SourceReader {
    catalog: Rc<Catalog>,
    pub meter: SourceMeter,
    /// The ctime with which a file is known to hold all that the job has read of it.
    passed: RefCell<FxHashMap<Ino, i64>>,
    /// Held while this daemon asks all to compare a file, and while it compares its own share.
    asking: KeyedLock<Ino>,
    comparing: KeyedLock<Ino>,
}

impl SourceReader {
    pub(crate) fn serve(router: &Router, catalog: &Rc<Catalog>) -> Rc<SourceReader> {
        let this = Rc::new(assemble!(SourceReader { catalog; meter, passed, asking, comparing }));
        router.add(&this, async |this, call, _| this.compare(call).await);
        this
    }

    pub(crate) async fn read(&self, ino: Ino, item: &Item, chunk: u64) -> Result<Bytes> {
        let dataset = self.catalog.dataset(item.dataset)?;
        let failure = |error| dataset.failure(&item.path, error);
        let seen = self.catalog.metadata.fetch::<Seen>(ino.0, chunk).await?;
        let passed = self.passed.borrow().get(&ino).copied();
        let known_ctime = passed.or(seen.as_ref().map(|seen| seen.ctime_ns));
        let mut ctime_ns = known_ctime.unwrap_or(item.stat.ctime_ns);
        for _ in 0..ATTEMPTS {
            match self.read_version(&dataset, item, chunk, ctime_ns).await {
                Ok(bytes) => return self.note_digest(ino, item, chunk, ctime_ns, bytes).await,
                Err(error) if item.stat.tag.is_none() && may_be_untouched(&error) => {}
                Err(error) => return Err(failure(error)),
            }
            dataset.close_if_gone(split(&item.path).0).await;
            ctime_ns = self.current_ctime(&dataset, item).await.map_err(failure)?;
            if seen.is_none() && item.stat.size > CHUNK_BYTES && ctime_ns != item.stat.ctime_ns {
                match self.compare_everywhere(ino, item, ctime_ns).await {
                    Err(error) if error.errno != Errno::EAGAIN => return Err(error),
                    _ => {}
                }
                // Unless that has passed, the next read must not succeed.
                let passed = self.passed.borrow().get(&ino).copied();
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
        let (stat, range) = (Stat { ctime_ns, ..item.stat.clone() }, item.chunk_range(chunk));
        let (dir, name) = self.locate_bytes(dataset, item).await?;
        let _reading = self.meter.begin();
        let extents = dir.read(name, &stat, range.clone()).await?;
        self.meter.files.add((chunk == 0).into());
        self.meter.bytes.add(extents.iter().map(|(_, bytes)| bytes.len() as u64).sum());
        Ok(flatten(extents, &range))
    }

    async fn locate_bytes<'a>(
        &self,
        dataset: &'a Dataset,
        item: &'a Item,
    ) -> io::Result<(Dir, &'a [u8])> {
        match &item.origin {
            Some(origin) => open_origin(&dataset.dir(b"").await?, origin).await,
            None => dataset.locate(&item.path).await,
        }
    }

    /// The file's ctime, provided that its size and mtime are as they were.
    async fn current_ctime(&self, dataset: &Dataset, item: &Item) -> io::Result<i64> {
        let (dir, name) = self.locate_bytes(dataset, item).await?;
        let now = dir.stat(name).await?.ok_or(io::ErrorKind::NotFound)?;
        let identity = |stat: &Stat| (stat.kind(), stat.size, stat.mtime_ns);
        if identity(&now) == identity(&item.stat) { Ok(now.ctime_ns) } else { Err(changed()) }
    }

    /// Passes a chunk, unless it has had other bytes before.
    async fn note_digest(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        ctime_ns: i64,
        bytes: Bytes,
    ) -> Result<Bytes> {
        let seen = self.catalog.metadata.fetch::<Seen>(ino.0, chunk).await?;
        if item.stat.tag.is_some() || seen.as_ref().is_some_and(|seen| seen.ctime_ns == ctime_ns) {
            return Ok(bytes);
        }
        let digest = xxh3_64(&bytes);
        if seen.is_some_and(|seen| seen.digest != digest) {
            return Err(self.catalog.dataset(item.dataset)?.failure(&item.path, changed()));
        }
        self.catalog.metadata.commit(Batch::default().put(
            ino.0,
            chunk,
            &Seen { digest, ctime_ns },
        ))?;
        Ok(bytes)
    }

    /// `EAGAIN` means that the ctime has moved on meanwhile.
    async fn compare_everywhere(&self, ino: Ino, item: &Item, ctime_ns: i64) -> Result<()> {
        let SourceReader { catalog, passed, asking, .. } = self;
        let _lock = asking.lock(ino).await;
        if passed.borrow().get(&ino) == Some(&ctime_ns) {
            return Ok(());
        }
        let chunks = 0..item.stat.size.div_ceil(CHUNK_BYTES);
        let (rpc, map) = (&catalog.rpc, catalog.rpc.map());
        let owners = chunks.map(|chunk| map.primary(catalog.chunk_owner(item, chunk)));
        let ask = |rank| rpc.call_unless_lost(rank, CompareSeen { item: item.clone(), ctime_ns });
        futures::future::try_join_all(
            BTreeSet::from_iter(owners.chain([rpc.rank()])).into_iter().map(ask),
        )
        .await?;
        let mut passed = passed.borrow_mut();
        if passed.len() >= COMPARED_FILES_MAX {
            passed.clear();
        }
        passed.insert(ino, ctime_ns);
        Ok(())
    }

    async fn compare(&self, CompareSeen { item, ctime_ns }: CompareSeen) -> Result<()> {
        let (dataset, (ino, item)) =
            (self.catalog.dataset(item.dataset)?, self.catalog.adopt_item(item).await?);
        let _lock = self.comparing.lock(ino).await;
        let compare = async |chunk| match self.read_version(&dataset, &item, chunk, ctime_ns).await
        {
            Ok(bytes) => self.note_digest(ino, &item, chunk, ctime_ns, bytes).await.map(drop),
            Err(error) if may_be_untouched(&error) => {
                dataset.close_if_gone(split(&item.path).0).await;
                Err(Errno::EAGAIN.into())
            }
            Err(error) => Err(dataset.failure(&item.path, error)),
        };
        let mut from = 0;
        loop {
            let page = self.catalog.metadata.scan::<Seen>(ino.0, from, COMPARED_AT_ONCE).await?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = last + 1;
            let unconfirmed = page.iter().filter(|(_, seen)| seen.ctime_ns != ctime_ns);
            futures::future::try_join_all(unconfirmed.map(|(chunk, _)| compare(*chunk))).await?;
        }
    }
}

fn may_be_untouched(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StaleNetworkFileHandle | io::ErrorKind::NotFound)
}
