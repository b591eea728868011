//! The slots in which this node runs its changes; see [`Op`].

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use mayfly_base::{Counter, assemble};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Op, OpId};

/// A slot's number is the rank, the incarnation, and an index.
const RANK_SHIFT: u32 = 48;
const INCARNATION_SHIFT: u32 = 24;

/// A daemon has one.
pub struct Ops {
    /// Serial numbers come from its clock, so that they rise when another node takes the rank too.
    rpc: Rc<Rpc>,
    free: Rc<RefCell<Vec<u64>>>,
    slots: Counter,
}

/// Keeps a slot for a change, which may be sent any number of times while this lives.
pub struct OpGuard {
    op: Op,
    /// `None` if the slot is another guard's, or that of an earlier incarnation.
    free: Option<Rc<RefCell<Vec<u64>>>>,
}

impl From<Op> for OpGuard {
    fn from(op: Op) -> OpGuard {
        OpGuard { op, free: None }
    }
}

impl Deref for OpGuard {
    type Target = Op;

    fn deref(&self) -> &Op {
        &self.op
    }
}

impl Drop for OpGuard {
    fn drop(&mut self) {
        if let Some(free) = &self.free {
            free.borrow_mut().push(self.op.slot);
        }
    }
}

impl Ops {
    pub fn new(rpc: &Rc<Rpc>) -> Ops {
        assemble!(Ops { rpc; free, slots })
    }

    fn first_slot(&self, incarnation: u32) -> u64 {
        u64::from(self.rpc.rank().0) << RANK_SHIFT | u64::from(incarnation) << INCARNATION_SHIFT
    }

    pub fn begin(&self) -> OpGuard {
        let new = || self.first_slot(self.rpc.incarnation()) | self.slots.next();
        let slot = self.free.borrow_mut().pop().unwrap_or_else(new);
        OpGuard { op: Op { slot, serial: self.rpc.clock().tick() }, free: Some(self.free.clone()) }
    }

    /// Goes on with a change that a killed daemon of this node had begun, or begins a new one.
    pub fn resume(&self, begun: Option<Op>) -> OpGuard {
        let earlier = self.first_slot(1)..self.first_slot(self.rpc.incarnation());
        begun.filter(|op| earlier.contains(&op.slot)).map_or_else(|| self.begin(), OpGuard::from)
    }

    /// An id for a link or an intent, which needs no slot.
    pub(crate) fn new_id(&self) -> OpId {
        OpId(self.first_slot(self.rpc.incarnation()), self.rpc.clock().tick())
    }
}
