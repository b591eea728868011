//! Saved replies: why a change that is repeated after a restart applies once.
//!
//! A node runs each change in a *slot*, as NFSv4.1 does: a slot has one change at a time, and its
//! serial numbers rise. The server journals the reply with the change, under the slot. So it keeps
//! one record for each slot, however many changes there are, and replaces it only when the caller
//! is known to have moved on.

use rkyv::{Archive, Deserialize, Serialize};

use super::record::{Batch, Record, Table};

/// Names one change in the whole instance, however often it is sent.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    pub slot: u64,
    pub serial: u64,
}

impl Op {
    /// A bit that no slot's own number has.
    const SECOND_STEP: u64 = 1 << 47;

    pub fn id(self) -> OpId {
        OpId(self.slot, self.serial)
    }

    /// For the second change of one operation, which needs a saved reply of its own.
    pub fn second_step(self) -> Op {
        Op { slot: self.slot | Op::SECOND_STEP, ..self }
    }
}

/// Names a link or an intent in the whole instance.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct OpId(pub u64, pub u64);

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct SavedReply {
    pub(super) serial: u64,
    pub(super) result: u64,
}

impl Record for SavedReply {
    const TABLE: Table = Table::SavedReply;
}

impl Batch {
    /// Notes that `op` is done, and a number from its result.
    pub fn save_reply(self, op: Op, result: u64) -> Batch {
        self.put(op.slot, 0, &SavedReply { serial: op.serial, result })
    }
}
