//! The user of a job, as Slurm names them to a hook.

use std::ffi::CString;

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
    /// Needed to find the user's other groups.
    pub(super) name: Option<String>,
}

impl User {
    /// Looks up the name of a user who is known only by a folder of theirs.
    pub(super) fn with_groups(self) -> User {
        let entry = unistd::User::from_uid(Uid::from_raw(self.uid)).ok().flatten();
        User { name: entry.map(|entry| entry.name), ..self }
    }

    /// Becomes this user, for good.
    pub(super) fn assume(&self) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        match &self.name {
            Some(name) => unistd::initgroups(&CString::new(name.as_str())?, gid),
            None => unistd::setgroups(&[gid]),
        }
        .and_then(|()| unistd::setresgid(gid, gid, gid))
        .and_then(|()| unistd::setresuid(uid, uid, uid))
        .with_context(|| format!("cannot become user {uid}; slurmd must run as root"))
    }
}
