//! The FUSE front: it translates between the kernel's protocol and the VFS.
//!
//! One thread reads `/dev/fuse` ([`requests`]) and hands each request to the daemon's thread, where
//! a [`Front`] serves it. Outside datasets the kernel keeps no name and no attribute: to invalidate
//! a name takes its directory's lock, and two nodes would deadlock on that. It does keep pages,
//! until the VFS says that they are out of date ([`pages`]).

mod abandoned;
mod bases;
mod directory_locks;
mod events;
mod files;
mod front;
mod handles;
mod inodes;
mod kernel;
mod kills;
mod listing;
mod locks;
mod mapped;
mod mount_point;
mod names;
mod pages;
mod replies;
mod requests;
mod sender;
mod standby;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use fuser::{BackgroundSession, Config, MountOption, Session, SessionACL};
use mayfly_server::Dependencies;
use mayfly_vfs::Vfs;
use tokio::sync::mpsc;

use self::front::Front;
use self::kernel::Kernel;
pub(crate) use self::mount_point::{available, clear_stale, withdraw};
use self::requests::{Job, Requests};
pub(crate) use self::standby::Standby;
use crate::activity::Recorder;

/// Stands for a mount that the mount table has under another path. No device has this number.
const UNLISTED_MINOR: u32 = 1 << 20;

/// A mounted file system. Dropping it unmounts, whether or not it is in use.
pub(crate) struct Mount {
    path: PathBuf,
    _session: BackgroundSession,
}

impl Drop for Mount {
    fn drop(&mut self) {
        clear_stale(&self.path);
    }
}

/// Mounts the node's files at `path`, and serves them on this thread.
pub(crate) fn mount(
    vfs: &Rc<Vfs>,
    dependencies: &Dependencies,
    recorder: &Rc<Recorder>,
    node_dir: &Path,
    path: &Path,
    allow_other: bool,
) -> anyhow::Result<Mount> {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName(mount_point::NAME.into()),
        MountOption::Subtype(mount_point::NAME.into()),
        MountOption::NoAtime,
    ];
    if allow_other {
        config.acl = SessionACL::All;
        config.mount_options.push(MountOption::DefaultPermissions);
    }
    // The kernel bounds this queue: a request per waiting thread, and `BACKGROUND_MAX` more.
    let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
    let open_files = standby::OpenFiles::create(node_dir)?;
    let session = Session::new(Requests::new(jobs, allow_other), path, &config)
        .and_then(|session| standby::hand_over(session.as_fd(), node_dir).map(|()| session))
        .and_then(Session::spawn)
        .map_err(|error| anyhow::anyhow!("{}", error.to_string().trim_end()))
        .with_context(|| format!("cannot mount FUSE at {}", path.display()))?;

    let kernel = Kernel { vfs: vfs.clone(), path: path.to_owned(), notifier: session.notifier() };
    let front = Rc::new(Front::new(vfs, dependencies, recorder, node_dir, kernel, open_files));
    vfs.fronts.attach_fuse(front.clone(), front.clone(), front.clone());
    tokio::task::spawn_local(front.directory_locks.clone().resume());
    let minor = mount_point::connection(path).unwrap_or(UNLISTED_MINOR);
    vfs.shared_cache().fuse_minor.store(minor, SeqCst);
    tokio::task::spawn_local(async move {
        while let Some(job) = queue.recv().await {
            job(front.clone());
        }
        // Somebody has unmounted it.
        front.vfs.shared_cache().fuse_minor.store(0, SeqCst);
    });
    Ok(Mount { path: path.to_owned(), _session: session })
}
