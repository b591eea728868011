//! A daemon as an operating-system process: what it is told, how it starts, and how it ends.
//!
//! A [`Supervisor`] starts the process, which calls [`serve`]. The process finds its TCP listener on
//! standard input and its *lifeline*, a socket to the supervisor, on standard output. The secret
//! travels over the lifeline, so it is in no file, command line or environment.

mod devices;
mod home;
mod lifeline;
mod reclaim;
mod server;
mod supervisor;

pub(crate) use devices::all_devices;
pub use devices::{
    first_device, further_devices, has_records, home_among, home_of, link_back, link_devices,
};
pub use lifeline::{Config, FuseMount, is_served, release};
pub use reclaim::reclaimable_bytes;
pub use server::serve;
pub use supervisor::{Change, Supervisor};

/// The version of all that a daemon leaves in its scratch: the journal, the database, their records
/// and the backing files. Kept results outlive a job, so a release that changes any
/// of these must raise it.
pub const SCRATCH_VERSION: u32 = 2;

/// Says why this user cannot mount FUSE here, if that is so.
pub fn fuse_available() -> Result<(), String> {
    crate::fuse::available()
}

/// Removes the mount that a killed daemon left at `path`, if there is one.
pub fn clear_stale_mount(path: &std::path::Path) {
    crate::fuse::clear_stale(path);
}
