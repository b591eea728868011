//! Who on this node has locked a file. Its server has the locks, and ends them if the node is out.

use mayfly_protocol::{LockMode, LockRange};
use mayfly_server::api::LockOwner;

const KNOWN_MAX: usize = 64;

/// It errs on the side of a lock.
#[derive(Default)]
pub(crate) struct Lockers {
    known: Vec<LockOwner>,
    has_others: bool,
}

impl Lockers {
    pub(super) fn unknown() -> Lockers {
        Lockers { known: Vec::new(), has_others: true }
    }

    pub(crate) fn note(&mut self, owner: LockOwner, mode: LockMode, range: LockRange) {
        if mode != LockMode::Unlocked || range == LockRange::WHOLE {
            self.known.retain(|known| *known != owner);
        }
        if mode != LockMode::Unlocked {
            self.has_others |= self.known.len() == KNOWN_MAX;
            self.known.truncate(KNOWN_MAX - 1);
            self.known.push(owner);
        }
    }

    pub(super) fn may_have_any(&self) -> bool {
        self.has_others || !self.known.is_empty()
    }
}
