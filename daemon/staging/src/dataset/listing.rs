//! Listings of datasets: pages of names in the source's own order, kept as records.
//!
//! A directory's owner reads it once, to its end, and serves each page as soon as it has it.

use std::cell::RefCell;
use std::rc::Rc;

use futures::stream::{self, StreamExt};
use mayfly_base::{Error, Result, assemble, ensure};
use mayfly_cluster::FIRST_NAME_HASH;
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_rpc::{Call, Router};
use mayfly_server::api::Listed;
use mayfly_storage::metadata::{Batch, Record, Table};
use mayfly_vfs::Page;
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::catalog::Catalog;
use super::item::{Item, describe_at_source};
use crate::external::{DirEntry, EntryKind, Stat};
use crate::paths::join;
use crate::report::printable;

/// A cursor is a page's number, and in this many bits a place in that page.
const PLACE_BITS: u32 = 16;
const PAGE_NAMES_MAX: usize = 256;
const LINKS_AT_ONCE: usize = 32;

#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct SourcePage {
    /// Each with the type bits of its mode, and its attributes if the listing gave them.
    pub(crate) names: Vec<(Vec<u8>, u32, Option<Stat>)>,
    pub(crate) last: bool,
}

impl Record for SourcePage {
    const TABLE: Table = Table::DatasetPage;
}

/// Asks a directory's owner for a page.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct ListSource {
    item: Item,
    number: u64,
}

impl Call for ListSource {
    type Reply = Result<SourcePage>;
}

pub(super) struct Listings {
    catalog: Rc<Catalog>,
    /// The directories that are being read. A channel moves with each page, and carries any
    /// failure.
    readers: RefCell<FxHashMap<Ino, watch::Receiver<Option<Error>>>>,
}

impl Listings {
    pub(crate) fn serve(router: &Router, catalog: &Rc<Catalog>) -> Rc<Listings> {
        let this = Rc::new(assemble!(Listings { catalog; readers }));
        router.add(&this, async |this, call, _| this.serve_page(call).await);
        this
    }

    pub(crate) async fn list(&self, directory: Ino, cursor: u64) -> Result<Page> {
        let item = self.catalog.item(directory).await?;
        ensure(item.stat.kind() == Kind::Directory, Errno::ENOTDIR)?;
        let position = cursor.saturating_sub(FIRST_NAME_HASH);
        let (mut number, mut skip) =
            (position >> PLACE_BITS, (position % (1 << PLACE_BITS)) as usize);
        loop {
            let SourcePage { names, last } = self.source_page(directory, &item, number).await?;
            let start = FIRST_NAME_HASH + (number << PLACE_BITS);
            let entries =
                names.into_iter().enumerate().skip(skip).map(|(place, (name, mode, _))| {
                    let ino = self.catalog.id(item.dataset, &join(&item.path, &name));
                    Listed { name, ino, mode, cursor: start + place as u64 + 1 }
                });
            let entries: Vec<_> = entries.collect();
            if last || !entries.is_empty() {
                return Ok(Page { entries, next: (!last).then_some(start + (1 << PLACE_BITS)) });
            }
            (number, skip) = (number + 1, 0);
        }
    }

    pub(super) async fn source_page(
        &self,
        directory: Ino,
        item: &Item,
        number: u64,
    ) -> Result<SourcePage> {
        if let Some(page) = self.catalog.metadata.fetch(directory.0, number).await? {
            return Ok(page);
        }
        let page = self
            .catalog
            .ask_owner(directory.partition(), ListSource { item: item.clone(), number })
            .await?;
        if !self.catalog.rpc.is_local(directory.partition()) && !page.names.is_empty() {
            self.catalog.metadata.commit(Batch::default().put(directory.0, number, &page))?;
        }
        Ok(page)
    }

    async fn read_directory(
        &self,
        directory: Ino,
        item: &Item,
        progress: &watch::Sender<Option<Error>>,
    ) -> Result<()> {
        let dataset = self.catalog.dataset(item.dataset)?;
        let failure = |error| dataset.failure(&item.path, error);
        dataset.close_if_gone(&item.path).await;
        let dir = dataset.dir(&item.path).await.map_err(failure)?;
        let mut listing = dir.list().await.map_err(failure)?;
        let mut number = 0;
        let mut save = |names, last| {
            let page = SourcePage { names, last };
            self.catalog.metadata.commit(Batch::default().put(directory.0, number, &page))?;
            number += 1;
            progress.send_replace(None);
            Ok::<_, Error>(())
        };
        let mut names = Vec::new();
        while let Some(mut page) = listing.next_page().await.map_err(failure)? {
            // A link that leaves the source may stand for a file.
            let links = page.iter_mut().filter(|listed| Kind::of(listed.mode) == Kind::Symlink);
            let settle = async |listed: &mut DirEntry| {
                let path = join(&item.path, &listed.name);
                if let Ok(Some(found)) = describe_at_source(&dataset, &path, None).await {
                    listed.mode = found.stat.mode & libc::S_IFMT;
                }
            };
            stream::iter(links).for_each_concurrent(LINKS_AT_ONCE, settle).await;
            for listed in page {
                let stat = match listed.kind {
                    EntryKind::Unusable(reason) => {
                        let path = join(&dataset.spec.path, &join(&item.path, &listed.name));
                        tracing::warn!("{} is left out of its dataset: {reason}", printable(&path));
                        continue;
                    }
                    EntryKind::File(stat) => stat,
                    EntryKind::Directory
                        if dataset.is_own(&join(&item.path, &listed.name)).await =>
                    {
                        continue;
                    }
                    EntryKind::Directory => None,
                };
                if names.len() == PAGE_NAMES_MAX {
                    save(std::mem::take(&mut names), false)?;
                }
                names.push((listed.name, listed.mode, stat));
            }
        }
        save(names, true)
    }

    /// Has a directory read, unless that is under way.
    fn directory_reader(
        self: &Rc<Self>,
        directory: Ino,
        item: Item,
    ) -> watch::Receiver<Option<Error>> {
        let mut readers = self.readers.borrow_mut();
        let start = || {
            let ((progress, reader), this) = (watch::channel(None), self.clone());
            spawn_local(async move {
                progress.send_replace(this.read_directory(directory, &item, &progress).await.err());
                this.readers.borrow_mut().remove(&directory);
            });
            reader
        };
        readers.entry(directory).or_insert_with(start).clone()
    }

    async fn serve_page(self: &Rc<Self>, call: ListSource) -> Result<Result<SourcePage>> {
        let (directory, item) = self.catalog.adopt_item(call.item).await?;
        let keys = Table::DatasetPage.at(directory.0, call.number);
        let _resident = self.catalog.metadata.page_in([keys]).await?;
        let stored = || self.catalog.metadata.get::<SourcePage>(directory.0, call.number);
        if let Some(page) = stored()? {
            return Ok(Ok(page));
        }
        let mut reader = self.directory_reader(directory, item);
        while reader.changed().await.is_ok() {
            if let Some(page) = stored()? {
                return Ok(Ok(page));
            }
        }
        // Otherwise the cursor lies past the end.
        Ok(reader.borrow().clone().map_or(Ok(SourcePage { names: Vec::new(), last: true }), Err))
    }
}
