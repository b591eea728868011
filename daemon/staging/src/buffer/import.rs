//! Finds names at a buffer's source, and has their owners import them.
//!
//! A name that the source lacks is asked for again each time, and a directory is read again when it
//! has changed there. So the job sees what others add, as it would without Mayfly.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt, stream};
use mayfly_base::{KeyedLock, Result, USER, assemble};
use mayfly_cluster::Layout;
use mayfly_protocol::layout::in_place;
use mayfly_protocol::{Ino, Kind, Partition};
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_server::api::{FindUnsettled, Import, Inode, Name, Stub};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;

use crate::dataset::{Dataset, Datasets};
use crate::external::{Dir, DirAddress, EntryKind, PosixDir, Stat, stays_by_its_form};
use crate::location::is_key_segment;
use crate::paths::{join, split};
use crate::writeback::is_hidden_name;

const NAMES_AT_ONCE: usize = 32;
/// When more directories have been read, all are forgotten.
const DIRECTORIES_MAX: usize = 1 << 16;

/// As [`Stat::version`]. A prefix in S3 has none.
type Version = Option<(u64, i64, i64)>;

/// To a directory's owner, so that the job reads it at the source once.
#[derive(Archive, Serialize, Deserialize)]
struct ImportListing {
    directory: Ino,
    stub: Stub,
}

impl Call for ImportListing {
    type Reply = ();
}

pub(super) struct Importer {
    rpc: Rc<Rpc>,
    datasets: Rc<Datasets>,
    /// The version that each directory had at the source before it was last read there.
    listed: RefCell<FxHashMap<Ino, Version>>,
    listing: KeyedLock<Ino>,
}

impl Importer {
    pub(super) fn serve(router: &Router, rpc: &Rc<Rpc>, datasets: &Rc<Datasets>) -> Rc<Importer> {
        let this = Rc::new(assemble!(Importer { rpc, datasets; listed, listing }));
        router.add(&this, async |this, call, _| this.read_directory(call).await);
        this
    }

    /// `target` is that of a link.
    pub(super) async fn import(&self, name: Name, stub: Stub, target: Vec<u8>) -> Result<()> {
        let mut inode = Inode::new(stub.stat.mode, USER.uid, USER.gid, target);
        if stub.stat.kind() == Kind::File && self.rpc.map().nodes() > 1 {
            // A save that empties the file makes it anew.
            inode.layout = Layout::UNCLAIMED;
        }
        inode.take_stub(stub);
        self.rpc.call(name.owner(self.rpc.placement()), Import { name, inode }).await
    }

    pub(super) async fn import_name(&self, name: Name, stub: &Stub) -> Result<()> {
        let names = self.unsettled(name.directory, vec![name.bytes]).await?;
        self.import_all(name.directory, stub, names).await
    }

    pub(super) async fn import_top(&self, name: Name) -> Result<()> {
        if let Some(buffer) = self.datasets.find_buffer(|it| it.name == name)
            && !self.unsettled(name.directory, vec![name.bytes.clone()]).await?.is_empty()
            && let Some(top) = open(&buffer, b"").await?
            && let Some(stat) = describe(&top, b".").await.map_err(|it| buffer.failure(b"", it))?
        {
            let stub = Stub { buffer: buffer.spec.id, path: Vec::new(), stat };
            self.import(name, stub, Vec::new()).await?;
        }
        Ok(())
    }

    pub(super) async fn import_listing(&self, directory: Ino, stub: Stub) -> Result<()> {
        self.rpc.call(directory.partition(), ImportListing { directory, stub }).await
    }

    /// A file that is gone, or cannot be looked at, fails its reads instead.
    pub(super) async fn find_rewrite(&self, stub: &Stub) -> Option<Stat> {
        let buffer = self.datasets.get(stub.buffer).ok()?;
        let now = match buffer.locate(&stub.path).await.ok()? {
            (Dir::S3(bucket, above), name) => bucket.briefly().head(&join(&above, name)).await,
            (dir, name) => describe(&dir, name).await,
        };
        let content = |stat: &Stat| (stat.mode, stat.size, stat.mtime_ns, stat.tag.clone());
        now.ok()?.filter(|now| now.kind() == Kind::File && content(now) != content(&stub.stat))
    }

    async fn unsettled(&self, directory: Ino, names: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut by_owner = BTreeMap::<Partition, Vec<_>>::new();
        for name in names.into_iter().filter(|name| !is_hidden_name(name)) {
            by_owner.entry(self.rpc.placement().name(directory, &name)).or_default().push(name);
        }
        let ask = |(owner, names)| self.rpc.call(owner, FindUnsettled { directory, names });
        Ok(futures::future::try_join_all(by_owner.into_iter().map(ask)).await?.concat())
    }

    async fn import_all(&self, directory: Ino, stub: &Stub, names: Vec<Vec<u8>>) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let buffer = self.datasets.get(stub.buffer)?;
        let Some(dir) = open(&buffer, &stub.path).await? else { return Ok(()) };
        let import = async |name: Vec<u8>| {
            let path = join(&stub.path, &name);
            let found = match find(&buffer, &dir, &path).await {
                // It has been removed or replaced since its `stat`.
                Err(error) if is_gone(&error) => None,
                found => found.map_err(|error| buffer.failure(&path, error))?,
            };
            let Some((stat, target)) = found else { return Ok(()) };
            self.import(
                Name::new(directory, &name),
                Stub { buffer: stub.buffer, path, stat },
                target,
            )
            .await
        };
        stream::iter(names).map(import).buffer_unordered(NAMES_AT_ONCE).try_collect().await
    }

    async fn read_directory(&self, ImportListing { directory, stub }: ImportListing) -> Result<()> {
        let _lock = self.listing.lock(directory).await;
        let buffer = self.datasets.get(stub.buffer)?;
        let failure = |error| buffer.failure(&stub.path, error);
        let Some(dir) = open(&buffer, &stub.path).await? else { return Ok(()) };
        let version = match dir {
            Dir::Posix(_) => dir.stat(b"").await.map_err(failure)?.map(|stat| stat.version()),
            Dir::S3(..) => None,
        };
        if self.listed.borrow().get(&directory) == Some(&version) {
            return Ok(());
        }
        let mut listing = dir.list().await.map_err(failure)?;
        while let Some(page) = listing.next_page().await.map_err(failure)? {
            let usable = page.into_iter().filter(|it| !matches!(it.kind, EntryKind::Unusable(_)));
            let names = self.unsettled(directory, usable.map(|it| it.name).collect()).await?;
            self.import_all(directory, &stub, names).await?;
        }
        let mut listed = self.listed.borrow_mut();
        if listed.len() >= DIRECTORIES_MAX {
            listed.clear();
        }
        listed.insert(directory, version);
        Ok(())
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// `None` if somebody else has removed the directory.
async fn open(buffer: &Dataset, path: &[u8]) -> Result<Option<Dir>> {
    match buffer.dir(path).await {
        Err(error) if is_gone(&error) => Ok(None),
        dir => dir.map(Some).map_err(|error| buffer.failure(path, error)),
    }
}

async fn describe(dir: &Dir, name: &[u8]) -> io::Result<Option<Stat>> {
    match dir {
        Dir::Posix(dir) => dir.with(name, PosixDir::stat_as_own).await,
        Dir::S3(..) if str::from_utf8(name).is_ok_and(is_key_segment) => dir.stat(name).await,
        Dir::S3(..) => Ok(None),
    }
}

/// What `dir` has at the end of `path`, and its target if that is a link.
async fn find(buffer: &Dataset, dir: &Dir, path: &[u8]) -> io::Result<Option<(Stat, Vec<u8>)>> {
    let (above, name) = split(path);
    let Some(stat) = describe(dir, name).await? else { return Ok(None) };
    if stat.kind() != Kind::Symlink {
        return Ok((!buffer.is_own(path).await).then_some((stat, Vec::new())));
    }
    let target = dir.read_link(name, &stat).await?;
    let leads_on = target.starts_with(b"/") || stays_by_its_form(above, &target);
    Ok(Some(match &buffer.spec.address {
        // From the buffer's PATH, a relative link that leaves the source would lead elsewhere.
        DirAddress::Posix { path: top, .. }
            if !leads_on && in_place(&buffer.spec.path).is_none() =>
        {
            (stat, join(&join(top, above), &target))
        }
        _ => (stat, target),
    }))
}
