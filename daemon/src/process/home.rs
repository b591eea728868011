//! What a daemon does when the drive of its home fails or fills up.
//!
//! It ends before it has replied to anything more, which is no worse than a kill, and its successor
//! starts in the standby's directory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_storage::device::is_limit;
use nix::sys::statvfs::statvfs;

use crate::node::Node;

/// A home with less free space moves, to a drive that has [`ROOM_BYTES`].
const FULL_BYTES: u64 = 1 << 20;
const ROOM_BYTES: u64 = 8 * FULL_BYTES;

fn free_bytes(dir: &Path) -> Option<u64> {
    let disk = statvfs(dir).ok().filter(|disk| disk.blocks() > 0)?;
    Some(disk.blocks_available() * disk.fragment_size())
}

/// The first of the `later` directories that would not fail together with the home.
pub(super) fn choose_standby(home: &Path, later: &[PathBuf]) -> Option<PathBuf> {
    let disk = |dir: &Path| dir.metadata().ok().map(|it| it.dev());
    later.iter().find(|dir| disk(dir).is_some_and(|it| Some(it) != disk(home))).cloned()
}

/// For an idle daemon, whose journal would not tell. Clients make their placeholders in the home too.
pub(super) fn check(node: &Node, home: &Path) {
    if free_bytes(home).is_some_and(|bytes| bytes < FULL_BYTES) {
        node.dependencies.metadata.report(&io::Error::from_raw_os_error(libc::ENOSPC));
    }
}

/// With no standby, a daemon whose drive has failed would refuse every change, and still answer for
/// its partitions. So it ends if others can take them over, and otherwise serves what can be read.
pub(super) fn leave_when_it_fails(node: &Node, home: &Path) {
    let (kept, home) = (Rc::new(node.clone()), home.to_owned());
    node.dependencies.metadata.on_failure(move |error| {
        let (rpc, shown) = (&kept.dependencies.rpc, home.display());
        let has_room = |dir: &PathBuf| free_bytes(dir).is_none_or(|bytes| bytes >= ROOM_BYTES);
        if let Some(standby) = kept.dependencies.metadata.standby().filter(has_room) {
            match move_to(&kept, &standby) {
                Ok(()) => {
                    let next = standby.display();
                    tracing::error!("the records move from {shown} to {next}: {error}");
                    std::process::exit(1);
                }
                Err(why) => tracing::error!("the records cannot leave {shown}: {why}"),
            }
        }
        if !is_limit(error) && rpc.roster().has_failover() && rpc.map().can_spare(rpc.rank()) {
            tracing::error!("the journal in {shown} is failing: {error}");
            std::process::exit(1);
        }
    });
}

fn move_to(node: &Node, standby: &Path) -> Result<()> {
    node.dependencies.chunks.files.link_from(standby, node.vfs.held_files())?;
    node.dependencies.metadata.hand_over()
}
