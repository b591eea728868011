//! The records of inodes, their ids, and the lock under which one changes in several steps.

use std::cell::Cell;
use std::rc::Rc;

use mayfly_base::{KeyedLock, Result, USER};
use mayfly_protocol::{Errno, Ino, Partition};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Side, Table};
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
    partition: Partition,
    next_serial: Cell<u64>,
    reserved_serial: Cell<u64>,
}

impl InodeTable {
    pub(crate) fn load(rpc: &Rpc, metadata: &Rc<MetadataStore>) -> Result<Rc<InodeTable>> {
        let ReservedIds(first) =
            metadata.get(Side::Own, 0, 0)?.unwrap_or(ReservedIds(Ino::ROOT.0 + 1));
        let (metadata, locks, partition) =
            (metadata.clone(), KeyedLock::default(), rpc.partition());
        let table = InodeTable {
            metadata,
            locks,
            partition,
            next_serial: first.into(),
            reserved_serial: first.into(),
        };
        let sides =
            [(Side::Own, Some(partition)), (Side::Replica, rpc.map().replicated_on(rpc.rank()))];
        if let Some((side, _)) =
            sides.into_iter().find(|(_, held)| *held == Some(Ino::ROOT.partition()))
        {
            table.make_root(side)?;
        }
        Ok(Rc::new(table))
    }

    /// The primary and the replica each make the top directory, which must have its second copy
    /// even if nothing changes.
    fn make_root(&self, side: Side) -> Result<()> {
        if self.find(side, Ino::ROOT)?.is_some() {
            return Ok(());
        }
        let mut root = Inode::new(libc::S_IFDIR | 0o755, USER.uid, USER.gid, Vec::new());
        root.attr.ino = Ino::ROOT;
        self.metadata.commit_unreplicated(Batch::default().set(side, Ino::ROOT.0, 0, Some(&root)))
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
        Ok(Ino::new(self.partition, serial))
    }

    pub(crate) fn find(&self, side: Side, ino: Ino) -> Result<Option<Inode>> {
        self.metadata.get(side, ino.0, 0)
    }

    /// `ESTALE` if it is gone.
    pub(super) fn get(&self, ino: Ino) -> Result<Inode> {
        Ok(self.find(Side::Own, ino)?.ok_or(Errno::ESTALE)?)
    }

    pub(super) fn save(&self, inode: &Inode) -> Result<()> {
        self.save_with(Batch::default(), inode)
    }

    pub(super) fn save_with(&self, batch: Batch, inode: &Inode) -> Result<()> {
        self.metadata.commit(batch.put(inode.attr.ino.0, 0, inode))
    }
}
