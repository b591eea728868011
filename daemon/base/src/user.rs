//! The user that the daemon runs as, who owns the instance.

use std::sync::LazyLock;

use nix::unistd::{getegid, geteuid, getgroups};

pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

pub static USER: LazyLock<User> = LazyLock::new(|| User {
    uid: geteuid().as_raw(),
    gid: getegid().as_raw(),
    groups: getgroups().unwrap_or_default().into_iter().map(|group| group.as_raw()).collect(),
});
