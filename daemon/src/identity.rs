//! Who a daemon is, over its restarts, and the ids that it gives out.

use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::store::{Batch, OpId, Record, Side, Store, Table};
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use std::cell::Cell;

/// Inode ids are set aside in the journal this many at a time.
const IDS_PER_RESERVATION: u64 = 1 << 16;

#[derive(Archive, Serialize, Deserialize)]
struct SavedIdentity {
    birth: u64,
    incarnation: u32,
    reserved_serial: u64,
}

impl Record for SavedIdentity {
    const TABLE: Table = Table::Identity;
}

pub(crate) struct Identity {
    /// Drawn when the store was created.
    pub(crate) birth: u64,
    /// Counts the daemon's starts, from 1.
    pub(crate) incarnation: u32,
    next_serial: Cell<u64>,
    reserved_serial: Cell<u64>,
    ops: Counter,
}

impl Identity {
    /// Begins the daemon's next incarnation.
    pub(crate) fn renew(store: &Store) -> Result<Identity> {
        let saved = match store.get(Side::Own, 0, 0)? {
            Some(saved) => saved,
            None => SavedIdentity {
                birth: getrandom::u64().map_err(Error::io)?,
                incarnation: 0,
                reserved_serial: Ino::ROOT.0 + 1,
            },
        };
        let identity = Identity {
            birth: saved.birth,
            incarnation: saved.incarnation + 1,
            next_serial: Cell::new(saved.reserved_serial),
            reserved_serial: Cell::new(saved.reserved_serial),
            ops: Counter::default(),
        };
        identity.reserve_ids(store)?;
        Ok(identity)
    }

    pub(crate) fn is_restart(&self) -> bool {
        self.incarnation > 1
    }

    /// The id that the next inode will get.
    pub(crate) fn unborn(&self, rank: Rank) -> Ino {
        Ino::new(rank, self.next_serial.get())
    }

    fn reserve_ids(&self, store: &Store) -> Result<()> {
        let reserved_serial = self.reserved_serial.get() + IDS_PER_RESERVATION;
        let saved =
            SavedIdentity { birth: self.birth, incarnation: self.incarnation, reserved_serial };
        store.commit(Batch::default().put(0, 0, &saved))?;
        self.reserved_serial.set(reserved_serial);
        Ok(())
    }
}

impl Node {
    pub(crate) fn new_ino(&self) -> Result<Ino> {
        let identity = &self.identity;
        if identity.next_serial.get() == identity.reserved_serial.get() {
            identity.reserve_ids(&self.store)?;
        }
        let ino = identity.unborn(self.rank());
        identity.next_serial.update(|serial| serial + 1);
        Ok(ino)
    }

    /// An id for a change that this daemon starts.
    pub(crate) fn new_op(&self) -> OpId {
        OpId(
            u64::from(self.rank().0) << 48 | u64::from(self.identity.incarnation),
            self.identity.ops.next(),
        )
    }
}
