//! The FUSE front: it translates between the kernel's protocol and the file-system API.
//!
//! One thread reads `/dev/fuse` ([`requests`]) and hands each request to the daemon's thread, where
//! a [`Front`] serves it. Outside datasets the kernel keeps no name and no attribute: to invalidate
//! a name takes its directory's lock, and two nodes would deadlock on that. It does keep pages,
//! until the core says that they are out of date ([`pages`]).

mod abandoned;
mod bases;
mod directory_locks;
mod events;
mod files;
mod inodes;
mod kills;
mod listing;
mod locks;
mod mapped;
mod mount_point;
mod names;
mod pages;
mod replies;
mod requests;
mod standby;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use fuser::{BackgroundSession, Config, MountOption, Notifier, Session, SessionACL};
use tokio::sync::mpsc;

pub(crate) use self::mount_point::{available, clear_stale, withdraw};
use self::requests::{BARRIER_XATTR, Job, Requests, Sender};
pub(crate) use self::standby::Standby;
use crate::fs::Caller;
use crate::node::Node;
use crate::raw;

/// Stands for a mount that the mount table has under another path. No device has this number.
const UNLISTED_MINOR: u32 = 1 << 20;

/// What the daemon's thread knows of one mount.
struct Front {
    node: Node,
    path: PathBuf,
    notifier: Notifier,
    /// Other users may come in. The kernel then checks permissions, as only it knows their groups.
    allow_other: bool,
    inodes: inodes::Inodes,
    page_waits: pages::Waits,
    mapped: mapped::Mapped,
    open_files: standby::OpenFiles,
    files: files::Files,
    descriptions: kills::Descriptions,
    listings: listing::Listings,
    locks: locks::Locks,
    events: events::Events,
    directory_locks: directory_locks::DirectoryLocks,
    retries: names::Retries,
}

impl Front {
    fn caller(&self, sender: Sender) -> Caller {
        if self.allow_other { Caller::unchecked(sender.uid, sender.gid) } else { self.node.owner() }
    }

    /// Returns once the requests that the kernel has queued have started: one more goes behind them.
    async fn take_queued_requests(&self) {
        let top = self.path.clone();
        _ = tokio::task::spawn_blocking(move || raw::ask_for_xattr(&top, BARRIER_XATTR)).await;
    }
}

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
pub(crate) fn mount(node: &Node, path: &Path, allow_other: bool) -> anyhow::Result<Mount> {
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
    let node_folder = &node.settings.node_folder;
    let open_files = standby::OpenFiles::create(node_folder)?;
    let session = Session::new(Requests::new(jobs), path, &config)
        .and_then(|session| standby::hand_over(session.as_fd(), node_folder).map(|()| session))
        .and_then(Session::spawn)
        .map_err(|error| anyhow::anyhow!("{}", error.to_string().trim_end()))
        .with_context(|| format!("cannot mount FUSE at {}", path.display()))?;

    let front = Rc::new(Front {
        node: node.clone(),
        path: path.to_owned(),
        notifier: session.notifier(),
        allow_other,
        inodes: Default::default(),
        page_waits: Default::default(),
        mapped: Default::default(),
        open_files,
        files: Default::default(),
        descriptions: Default::default(),
        listings: Default::default(),
        locks: Default::default(),
        events: Default::default(),
        directory_locks: Default::default(),
        retries: Default::default(),
    });
    node.set_page_cache(Rc::new(front.clone()));
    node.set_watchers(Rc::new(front.clone()));
    node.set_kernel_locks(Rc::new(front.clone()));
    tokio::task::spawn_local(front.clone().resume_directory_locks());
    let minor = mount_point::connection(path).unwrap_or(UNLISTED_MINOR);
    node.shared_cache().fuse_minor.store(minor, SeqCst);
    tokio::task::spawn_local(async move {
        while let Some(job) = queue.recv().await {
            job(front.clone());
        }
        // Somebody has unmounted it.
        front.node.shared_cache().fuse_minor.store(0, SeqCst);
    });
    Ok(Mount { path: path.to_owned(), _session: session })
}
