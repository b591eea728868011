//! Receipts: why a change that is repeated after a restart applies once.
//!
//! A node runs each change in a *slot*, as NFSv4.1 does: a slot has one change at a time, and its
//! serial numbers rise. The server journals a receipt with the change, under the slot. So it keeps
//! one record for each slot, however many changes there are, and replaces it only when the caller
//! is known to have moved on.

use rkyv::{Archive, Deserialize, Serialize};

use super::{Batch, Change, Key, OpId, Record, Side, Store, Table};
use crate::error::{Error, Result};
use crate::wire::Wire;

/// Names one change in the whole instance, however often it is sent.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Op {
    pub(crate) slot: u64,
    pub(crate) serial: u64,
}

impl Op {
    pub(crate) fn id(self) -> OpId {
        OpId(self.slot, self.serial)
    }
}

#[derive(Archive, Serialize, Deserialize)]
struct Receipt {
    serial: u64,
    result: u64,
}

impl Record for Receipt {
    const TABLE: Table = Table::Receipt;
}

impl Batch {
    /// Notes that `op` is done, and a number from its result.
    pub(crate) fn receipt(self, op: Op, result: u64) -> Batch {
        self.put(op.slot, 0, &Receipt { serial: op.serial, result })
    }
}

impl Store {
    /// The result that a batch has noted for `op`. It fails if a later change has taken the slot:
    /// nobody waits for this one any more, and it may have been done.
    pub(crate) fn receipt(&self, op: Op) -> Result<Option<u64>> {
        match self.get::<Receipt>(Side::Own, op.slot, 0)? {
            Some(Receipt { serial, .. }) if serial > op.serial => {
                Err(Error::io("a change has been overtaken by its caller's next"))
            }
            receipt => Ok(receipt.filter(|it| it.serial == op.serial).map(|it| it.result)),
        }
    }

    /// A change that finishes late must not replace the receipt of the next one in its slot.
    pub(super) fn drop_overtaken_receipt(&self, changes: &mut Vec<Change>) -> Result<()> {
        let is_receipt = |(key, _): &Change| Key::is_in(*key, Table::Receipt);
        if let Some(place) = changes.iter().position(is_receipt)
            && let (key, Some(new)) = &changes[place]
            && let Some(old) = self.get::<Receipt>(Side::Own, key.major, 0)?
            && old.serial > Receipt::decode(new)?.serial
        {
            changes.remove(place);
        }
        Ok(())
    }
}
