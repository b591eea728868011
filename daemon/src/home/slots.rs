//! The slots in which this node runs its changes; see [`Op`].

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use crate::counters::Counter;
use crate::node::Node;
use crate::store::Op;

/// A slot's number is the rank, this bit, the incarnation, and an index.
const SECOND_STEP: u64 = 1 << 47;
const RANK_SHIFT: u32 = 48;
const INCARNATION_SHIFT: u32 = 24;

#[derive(Default)]
pub(super) struct Slots {
    free: Rc<RefCell<Vec<u64>>>,
    made: Counter,
}

/// Keeps a slot for a change, which may be sent any number of times while this lives.
pub(crate) struct OpGuard {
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

impl Op {
    /// For the second change of one operation, which needs a receipt of its own.
    pub(crate) fn second_step(self) -> Op {
        Op { slot: self.slot | SECOND_STEP, ..self }
    }
}

impl Node {
    fn first_slot(&self, incarnation: u32) -> u64 {
        u64::from(self.rank().0) << RANK_SHIFT | u64::from(incarnation) << INCARNATION_SHIFT
    }

    pub(crate) fn begin_op(&self) -> OpGuard {
        let Slots { free, made } = &self.home.slots;
        let new = || self.first_slot(self.identity.incarnation) | made.next();
        let slot = free.borrow_mut().pop().unwrap_or_else(new);
        OpGuard { op: Op { slot, serial: self.new_op().1 }, free: Some(free.clone()) }
    }

    /// Goes on with a change that a killed daemon of this node had begun, or begins a new one.
    pub(crate) fn resume_op(&self, begun: Option<Op>) -> OpGuard {
        let earlier = self.first_slot(1)..self.first_slot(self.identity.incarnation);
        begun.filter(|op| earlier.contains(&op.slot)).map_or_else(|| self.begin_op(), OpGuard::from)
    }
}
