//! Callers, and the permission checks that need only an inode's attributes.

use std::rc::Rc;

use mayfly_base::{Result, USER, ensure};
use mayfly_protocol::{Attr, Errno, Kind};
use mayfly_server::client::{OpGuard, Ops};
use mayfly_storage::metadata::Op;

pub(super) const READ: u32 = libc::R_OK as u32;
pub(super) const WRITE: u32 = libc::W_OK as u32;
pub(super) const SEARCH: u32 = libc::X_OK as u32;

/// On whose behalf an operation runs.
#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    groups: Rc<[u32]>,
    checked: bool,
    /// Its files are hashed wherever they are made.
    pub(super) is_staging: bool,
    /// Names the operation, if the caller may repeat it after this daemon has restarted.
    op: Option<Op>,
}

impl Caller {
    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Caller {
        Caller { uid, gid, groups: groups.into(), checked: true, is_staging: false, op: None }
    }

    /// The daemon's own user.
    pub fn owner() -> Caller {
        Caller::new(USER.uid, USER.gid, &USER.groups)
    }

    /// A caller whose permissions have been checked already, or do not matter.
    pub fn unchecked(uid: u32, gid: u32) -> Caller {
        Caller { checked: false, ..Caller::new(uid, gid, &[]) }
    }

    /// The daemon's own user, who copies files in or out whatever their permissions.
    pub fn staging() -> Caller {
        Caller { is_staging: true, ..Caller::unchecked(USER.uid, USER.gid) }
    }

    pub fn repeating(&self, op: Op) -> Caller {
        Caller { op: Some(op), ..self.clone() }
    }

    pub(super) fn op(&self, ops: &Ops) -> OpGuard {
        self.op.map_or_else(|| ops.begin(), OpGuard::from)
    }

    /// See [`Op::second_step`].
    pub(super) fn next_step(&self) -> Caller {
        Caller { op: self.op.map(Op::second_step), ..self.clone() }
    }

    pub(super) fn is_privileged(&self) -> bool {
        !self.checked || self.uid == 0
    }

    pub(super) fn is_checked(&self) -> bool {
        self.checked
    }

    pub(super) fn owns(&self, attr: &Attr) -> bool {
        self.is_privileged() || self.uid == attr.uid
    }

    pub(super) fn is_in_group(&self, gid: u32) -> bool {
        self.is_privileged() || self.gid == gid || self.groups.contains(&gid)
    }

    /// Checks any of `R_OK`, `W_OK` and `X_OK`.
    pub fn check(&self, attr: &Attr, mask: u32) -> Result<()> {
        ensure(!attr.immutable || mask & WRITE == 0, Errno::EROFS)?;
        let granted = if !self.checked {
            READ | WRITE | SEARCH
        } else if self.uid == 0 {
            READ | WRITE
                | if attr.kind() == Kind::Directory || attr.mode & 0o111 != 0 { SEARCH } else { 0 }
        } else if self.uid == attr.uid {
            attr.mode >> 6
        } else if self.is_in_group(attr.gid) {
            attr.mode >> 3
        } else {
            attr.mode
        };
        ensure(mask & !granted & 7 == 0, Errno::EACCES)
    }
}
