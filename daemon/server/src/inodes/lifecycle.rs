//! An inode's life: its creation, its links, who holds it, and its end once it is an unused orphan.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::clock::now_ns;
use mayfly_base::{Error, Result, ensure, task};
use mayfly_cluster::imported_id;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use mayfly_rpc::Rpc;
use mayfly_storage::chunks::ChunkWriter;
use mayfly_storage::metadata::{Batch, CHUNKS_PER_ITEM, Key, Record, Resident, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::directories::Directories;
use super::holders::Holders;
use super::sizes::Sizes;
use super::table::InodeTable;
use crate::api::{
    ChangeLink, CountMoves, Describe, Described, History, Hold, Inode, LinkChange, Outdated,
    Release, Use,
};
use crate::chunks::ChunkServer;
use crate::client::Ops;
use crate::intents::{Intent, Intents};
use crate::routes::Routes;

const LINKS_MAX: usize = 4096;
/// How long a deletion waits for its space to be free before it returns anyway.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// Marks an orphan, so that a restarted daemon finds it.
#[derive(Archive, Serialize, Deserialize)]
struct Orphan;

impl Record for Orphan {
    const TABLE: Table = Table::Orphan;
}

/// The minor number of a second [`Orphan`] record, for a file that was created without a name.
const LINKABLE: u64 = 1;

pub(crate) struct Inodes {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) table: Rc<InodeTable>,
    pub(crate) holders: Rc<Holders>,
    pub(crate) directories: Rc<Directories>,
    pub(crate) sizes: Rc<Sizes>,
    pub(crate) chunks: Rc<ChunkServer>,
    pub(crate) intents: Rc<Intents>,
    /// Set while a timer runs for another look at the orphans.
    pub(crate) is_watching_orphans: Cell<bool>,
}

impl Inodes {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Inodes> {
        let this = Rc::new(self);
        let is_primary = routes.is_primary;
        routes.add_read(&this, async move |this, Describe { ino, hold, poll }, from| {
            let members = poll.then(|| Directories::keys_of(ino));
            let _resident = this.table.page_in_with(ino, members).await?;
            if poll && is_primary {
                this.directories.poll(ino).await?;
            }
            // A replica has no holders.
            this.describe(this.table.get(ino)?, if is_primary { hold } else { Hold::Never }, from)
                .await
        });
        routes.add_unless_redone(
            &this,
            async |this, call, _| this.serve_link_change(call).await,
            |call| matches!(call.change, LinkChange::MoveAway(_)),
        );
        routes.add(&this, async |this, call, _| this.count_moves(call).await);
        routes.add(&this, async |this, Release(tickets), from| {
            for (ino, ticket) in tickets {
                this.holders.update(ino, from, ticket, Use::None);
                this.collect_orphan(ino).await?;
            }
            Ok(())
        });
        this
    }

    /// Gives a new inode its id. The caller saves it.
    pub(crate) fn begin(&self, inode: &mut Inode) -> Result<Ino> {
        self.table.metadata.check_space()?;
        inode.attr.ino = self.table.new_id()?;
        inode.history = History::begin(self.rpc.clock().tick());
        if inode.stub.is_some() {
            (inode.attr.ino, inode.history) = (imported_id(inode.attr.ino), History::imported());
        }
        Ok(inode.attr.ino)
    }

    /// Saves a new inode that has no name yet.
    pub(crate) fn save_unnamed(self: &Rc<Self>, batch: Batch, inode: &mut Inode) -> Result<()> {
        let ino = inode.attr.ino;
        inode.attr.links = 0;
        self.table.save_with(batch.put(ino.0, 0, &Orphan).put(ino.0, LINKABLE, &Orphan), inode)?;
        self.watch_orphans();
        Ok(())
    }

    /// Describes an inode, and registers the caller as a holder if it wants that.
    pub(crate) async fn describe(
        &self,
        mut inode: Inode,
        hold: Hold,
        from: Rank,
    ) -> Result<Described> {
        let (ino, kind) = (inode.attr.ino, inode.attr.kind());
        let holds = matches!(
            (hold, kind),
            (Hold::Always | Hold::ForReading, _)
                | (Hold::ForPaths, Kind::Directory | Kind::Symlink)
        );
        if holds
            && kind == Kind::File
            && (inode.is_truncating || self.table.locks.try_lock(ino).is_none())
        {
            let _lock = self.table.locks.lock(ino).await;
            _ = Box::pin(self.sizes.finish_truncate(ino)).await;
            inode = self.table.get(ino)?;
        }
        // The truncation that ends an eviction would reach a holder of the stub unannounced.
        let holds = holds && !(inode.is_truncating && inode.stub.is_some());
        // An immutable inode is never recalled.
        let ticket = holds
            .then(|| if inode.attr.immutable { 0 } else { self.holders.register(ino, from, true) });
        Ok(Described { inode: inode.abridged(), ticket })
    }

    async fn count_moves(&self, CountMoves { ino, link }: CountMoves) -> Result<Option<u32>> {
        // A directory's removal may be at work, although its caller has given up.
        let _lock = self.table.lock(ino).await?;
        let links = self.table.find(ino)?.map(|inode| inode.links).unwrap_or_default();
        Ok(links.iter().find(|known| known.id == link).map(|known| known.moves))
    }

    async fn serve_link_change(
        self: &Rc<Self>,
        ChangeLink { ino, change }: ChangeLink,
    ) -> Result<Result<()>> {
        let _resident = self.page_in_links(ino).await?;
        let _lock;
        if let LinkChange::DropIfEmpty(_) = change {
            _lock = self.table.locks.lock(ino).await;
            if let Err(refusal) = self.directories.dismiss_members(ino).await {
                return Ok(Err(refusal));
            }
        }
        self.change_link(ino, change, Batch::default()).await.map(Ok)
    }

    /// Pages in all that a change of its links may read, which includes its end.
    pub(crate) async fn page_in_links(&self, ino: Ino) -> Result<Resident> {
        let keys = extra_keys(ino).into_iter().chain(ChunkWriter::first_keys(ino));
        self.table.page_in_with(ino, keys).await
    }

    /// Changes an inode's links in `batch`, and recalls the names that nodes have cached for it.
    pub(crate) async fn change_link(
        self: &Rc<Self>,
        ino: Ino,
        change: LinkChange,
        batch: Batch,
    ) -> Result<()> {
        let adds = matches!(change, LinkChange::Add(_));
        // The top has no name, so undoing a refused link would otherwise take it for an orphan.
        let Some(mut inode) = self.table.find(ino)?.filter(|_| adds || ino != Ino::ROOT) else {
            ensure(!adds, Errno::ENOENT)?;
            return self.table.metadata.commit(batch);
        };
        let outdated = match change {
            LinkChange::Add(link) => {
                ensure(inode.attr.kind() != Kind::Directory, Errno::EPERM)?;
                // Only a file that was created without a name can get its first one.
                ensure(
                    !inode.is_orphan() || self.has_orphan_record(ino, LINKABLE)?,
                    Errno::ENOENT,
                )?;
                ensure(inode.links.len() < LINKS_MAX, Errno::EMLINK)?;
                inode.links.retain(|known| known.id != link.id);
                inode.links.push(link);
                Outdated::Attributes
            }
            LinkChange::Move(link) | LinkChange::MoveAway(link) => {
                if let Some(known) = inode
                    .links
                    .iter_mut()
                    .find(|known| known.id == link.id && known.moves < link.moves)
                {
                    *known = link;
                }
                Outdated::Names
            }
            LinkChange::Drop(id) | LinkChange::DropIfEmpty(id) => {
                inode.links.retain(|known| known.id != id);
                if inode.links.is_empty() { Outdated::Existence } else { Outdated::Names }
            }
        };
        let was_orphan = inode.is_orphan();
        if inode.links.is_empty() || inode.attr.kind() != Kind::Directory {
            inode.attr.links = inode.links.len() as u32;
        }
        inode.attr.ctime_ns = now_ns();
        if inode.is_orphan() && !self.holders.has_any(ino) {
            return self.destroy(&inode, batch).await;
        }
        let batch = match (was_orphan, inode.is_orphan()) {
            (_, true) => batch.put(ino.0, 0, &Orphan),
            (true, false) => batch.delete::<Orphan>(ino.0, 0).delete::<Orphan>(ino.0, LINKABLE),
            (false, false) => batch,
        };
        self.table.save_with(batch, &inode)?;
        self.holders.recall(ino, outdated, None).await;
        if inode.is_orphan() {
            self.collect_orphan(ino).await?;
            if self.holders.has_any(ino) {
                self.watch_orphans();
            }
        }
        Ok(())
    }

    fn has_orphan_record(&self, ino: Ino, minor: u64) -> Result<bool> {
        Ok(self.table.metadata.get::<Orphan>(ino.0, minor)?.is_some())
    }

    /// Destroys an inode if it is an orphan that no node has open.
    async fn collect_orphan(&self, ino: Ino) -> Result<()> {
        let is_due =
            || Ok::<_, Error>(self.has_orphan_record(ino, 0)? && !self.holders.has_any(ino));
        if is_due()?
            && let _resident = self.page_in_links(ino).await?
            && is_due()?
            && let Some(inode) = self.table.find(ino)?.filter(Inode::is_orphan)
        {
            self.destroy(&inode, Batch::default()).await?;
        }
        Ok(())
    }

    async fn destroy(&self, inode: &Inode, batch: Batch) -> Result<()> {
        let (ino, metadata) = (inode.attr.ino, &self.table.metadata);
        let mut batch = batch.delete::<Inode>(ino.0, 0);
        for keys in extra_keys(ino) {
            batch = metadata.delete_range(batch, keys)?;
        }
        let owners = self.sizes.owners_past(inode, 0);
        // A short file's chunks go in one step with its records, at the followers too.
        let is_short = inode.high_water <= CHUNKS_PER_ITEM as u64 * CHUNK_BYTES;
        if owners.is_empty() {
            return metadata.commit(batch);
        } else if owners == [self.rpc.partition()] && is_short {
            return self.chunks.discard(ino, batch).await;
        }
        let (id, intents) = (self.ops.new_id(), self.intents.clone());
        metadata.commit(Intent::Discard { ino, owners }.add_to(batch, id))?;
        _ = timeout(
            DISCARD_TIMEOUT,
            task::finish(Box::pin(async move { intents.complete(id).await })),
        )
        .await;
        Ok(())
    }

    /// Asks again who has the orphans open: a restarted node has forgotten to release them.
    pub(crate) fn recheck_orphans(self: &Rc<Self>) {
        let this = self.clone();
        task::start(async move {
            for (key, Orphan) in this.table.metadata.all().unwrap_or_default() {
                this.holders.recall(Ino(key.major), Outdated::Existence, None).await;
                _ = this.collect_orphan(Ino(key.major)).await;
                this.watch_orphans();
            }
        });
    }

    /// Looks at the orphans again in a while: a release is lost if its sender was cut off.
    fn watch_orphans(self: &Rc<Self>) {
        if !self.is_watching_orphans.replace(true) {
            let this = self.clone();
            tokio::task::spawn_local(async move {
                sleep(this.rpc.deadline()).await;
                this.is_watching_orphans.set(false);
                this.recheck_orphans();
            });
        }
    }
}

/// The records that end with an inode.
fn extra_keys(ino: Ino) -> [Range<Key>; 4] {
    let [xattrs, locks] = [Table::Xattrs, Table::Locks].map(|table| table.at(ino.0, 0));
    [Table::Orphan.under(ino.0, 0), xattrs, locks, Directories::keys_of(ino)]
}
