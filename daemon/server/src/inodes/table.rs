//! The records of inodes, their ids, and the lock under which one changes in several steps.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::{KeyGuard, KeyedLock, Result, USER, assemble};
use mayfly_cluster::{CopyId, Tenure};
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, Key, MetadataStore, Record, Resident, Table};
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::Inode;

/// Inode ids are set aside in the journal this many at a time.
const IDS_PER_RESERVATION: u64 = 1 << 16;

/// No serial number from this one on has been given out.
#[derive(Archive, Serialize, Deserialize)]
struct ReservedIds(u64);

impl Record for ReservedIds {
    const TABLE: Table = Table::ReservedIds;
}

pub(crate) struct InodeTable {
    pub(crate) metadata: Rc<MetadataStore>,
    /// New holders of a file wait for it too.
    pub(super) locks: KeyedLock<Ino>,
    /// Held while its records are paged in.
    paging: KeyedLock<Ino>,
    rpc: Rc<Rpc>,
    next_serial: Cell<u64>,
    reserved_serial: Cell<u64>,
}

impl InodeTable {
    pub(crate) fn load(rpc: &Rc<Rpc>, metadata: &Rc<MetadataStore>) -> Result<Rc<InodeTable>> {
        let ReservedIds(first) = metadata.get(0, 0)?.unwrap_or(ReservedIds(Ino::ROOT.0 + 1));
        let (next_serial, reserved_serial) = (Cell::new(first), Cell::new(first));
        Ok(Rc::new(
            assemble!(InodeTable { metadata, rpc, next_serial, reserved_serial; locks, paging }),
        ))
    }

    /// The primary and the replica each make the top directory, which must have its second copy
    /// even if nothing changes.
    pub(crate) fn make_root(&self, copy: CopyId) -> Result<()> {
        let mut is_due = self.rpc.partition() == Ino::ROOT.partition() && copy.is_first();
        if is_due {
            self.metadata.visit_at_start(|_: Inode| {
                is_due = false;
                false
            })?;
        }
        if !is_due {
            return Ok(());
        }
        let mut root = Inode::new(libc::S_IFDIR | 0o755, USER.uid, USER.gid, Vec::new());
        root.attr.ino = Ino::ROOT;
        self.metadata.commit_unreplicated(Batch::default().set(Ino::ROOT.0, 0, Some(&root)))
    }

    pub(super) fn new_id(&self) -> Result<Ino> {
        let serial = self.next_serial.get();
        if serial == self.reserved_serial.get() {
            self.metadata.commit(Batch::default().put(
                0,
                0,
                &ReservedIds(serial + IDS_PER_RESERVATION),
            ))?;
            self.reserved_serial.set(serial + IDS_PER_RESERVATION);
        }
        self.next_serial.set(serial + 1);
        Ok(Ino::new(self.rpc.partition(), serial))
    }

    /// A call does this before all else, so that those on one inode keep the order of their arrival.
    pub(crate) async fn page_in(&self, ino: Ino) -> Result<Resident> {
        self.page_in_with(ino, []).await
    }

    pub(crate) async fn page_in_with(
        &self,
        ino: Ino,
        more: impl IntoIterator<Item = Range<Key>>,
    ) -> Result<Resident> {
        let _turn = self.paging.lock(ino).await;
        self.metadata.page_in(more.into_iter().chain([Table::Inode.at(ino.0, 0)])).await
    }

    /// Pages it in and locks it.
    pub(super) async fn lock(&self, ino: Ino) -> Result<(Resident, KeyGuard<Ino>)> {
        Ok((self.page_in(ino).await?, self.locks.lock(ino).await))
    }

    /// It is current until the caller next waits.
    pub(crate) async fn fetch(&self, ino: Ino) -> Result<Option<Inode>> {
        let _resident = self.page_in(ino).await?;
        self.find(ino)
    }

    /// One that is resident.
    pub(crate) fn find(&self, ino: Ino) -> Result<Option<Inode>> {
        let mut found: Option<Inode> = self.metadata.get(ino.0, 0)?;
        if let Some(Inode { mapper, mapper_since, .. }) = &mut found {
            mapper.take_if(|rank| {
                !self.rpc.map().has_lasted(Tenure { rank: *rank, since: *mapper_since })
            });
        }
        Ok(found)
    }

    /// `ESTALE` if it is gone.
    pub(super) fn get(&self, ino: Ino) -> Result<Inode> {
        Ok(self.find(ino)?.ok_or(Errno::ESTALE)?)
    }

    pub(super) fn save(&self, inode: &Inode) -> Result<()> {
        self.save_with(Batch::default(), inode)
    }

    pub(super) fn save_with(&self, batch: Batch, inode: &Inode) -> Result<()> {
        self.metadata.commit(batch.put(inode.attr.ino.0, 0, inode))
    }
}
