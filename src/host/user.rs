//! Users of this machine: their names, and taking on their rights.

use std::ffi::CString;

use anyhow::{Context, Result};
use nix::unistd;
use nix::unistd::{Gid, Uid, geteuid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Needed to find the user's other groups.
    pub(crate) name: Option<String>,
}

impl User {
    /// Looks up the name of a user who is known only by a directory of theirs.
    pub(crate) fn with_groups(self) -> User {
        let entry = unistd::User::from_uid(Uid::from_raw(self.uid)).ok().flatten();
        User { name: entry.map(|entry| entry.name), ..self }
    }

    pub(crate) fn groups(&self) -> Vec<u32> {
        let name = self.name.as_deref().and_then(|name| CString::new(name).ok());
        let all = name.and_then(|name| unistd::getgrouplist(&name, Gid::from_raw(self.gid)).ok());
        all.into_iter().flatten().map(Gid::as_raw).chain([self.gid]).collect()
    }

    /// Becomes this user, for good.
    pub(crate) fn assume(&self) -> Result<()> {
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

/// The name of the user that this process runs as, or else their number.
pub(crate) fn user_name() -> String {
    unistd::User::from_uid(geteuid())
        .ok()
        .flatten()
        .map_or_else(|| geteuid().to_string(), |it| it.name)
}
