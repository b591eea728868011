//! The mount point: whether this user can mount, and how a mount is removed.
//!
//! Nothing here touches the mounted file system itself, whose daemon may be dead or hung.

use std::fs::{self, File};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mayfly_protocol::layout::SHARED_CACHE_FILE;
use mayfly_protocol::shared_cache::SharedCache;
use nix::mount::{MntFlags, umount2};
use nix::unistd::geteuid;

/// The source that the mount table shows.
pub(super) const NAME: &str = "mayfly";

/// Says why this user cannot mount FUSE here, if that can be told without trying.
pub(crate) fn available() -> Result<(), String> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.map_err(|error| format!("cannot open /dev/fuse: {error}"))?;
    if geteuid().is_root() || helper().is_some() {
        Ok(())
    } else {
        Err("there is no set-user-ID fusermount3; it comes with the fuse3 package".into())
    }
}

/// The program that mounts and unmounts for ordinary users.
fn helper() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/bin".into(), "/sbin".into()]);
    let is_setuid = |program: &PathBuf| {
        fs::metadata(program).is_ok_and(|found| found.permissions().mode() & libc::S_ISUID != 0)
    };
    dirs.flat_map(|dir| ["fusermount3", "fusermount"].map(|n| dir.join(n))).find(is_setuid)
}

/// The number of the FUSE connection of Mayfly's mount at `path`, which is also its minor device number.
pub(super) fn connection(path: &Path) -> Option<u32> {
    connection_at(&fs::read("/proc/self/mountinfo").ok()?, path)
}

/// As [`clear_stale`], for a mount that the node's programs have been told of. They stop relying on
/// it first, or a link would lead them to the empty directory beneath.
pub(crate) fn withdraw(path: &Path, node_dir: &Path) {
    let shared_cache = File::options().write(true).open(node_dir.join(SHARED_CACHE_FILE));
    let place = offset_of!(SharedCache, fuse_minor) as u64;
    _ = shared_cache.and_then(|shared_cache| shared_cache.write_all_at(&0u32.to_ne_bytes(), place));
    clear_stale(path);
}

/// Removes Mayfly's mount at `path`, if there is one, and fails every call that waits on it.
pub(crate) fn clear_stale(path: &Path) {
    let Some(connection) = connection(path) else { return };
    // Root aborts with `MNT_FORCE`. An ordinary user needs this, where fusectl is mounted.
    _ = fs::write(format!("/sys/fs/fuse/connections/{connection}/abort"), "1");
    let flags = MntFlags::MNT_FORCE | MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW;
    let Err(error) = umount2(path, flags) else { return };
    let helped = helper().is_some_and(|helper| {
        let mut command = Command::new(helper);
        command.args(["-u", "-z", "-q", "--"]).arg(path).stdin(Stdio::null());
        command.status().is_ok_and(|status| status.success())
    });
    if !helped {
        let path = path.display();
        tracing::warn!("cannot unmount {path}: {error}; run `fusermount3 -uz {path}`");
    }
}

/// The number of the FUSE connection of the topmost mount at `path`, if that mount is Mayfly's.
fn connection_at(mountinfo: &[u8], path: &Path) -> Option<u32> {
    let escaped: Vec<u8> = (path.as_os_str().as_bytes().iter())
        .flat_map(|&byte| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        })
        .collect();
    let mounts = mountinfo.split(|&byte| byte == b'\n');
    let fields = mounts
        .map(|line| line.split(|&byte| byte == b' ').collect::<Vec<_>>())
        .rfind(|fields| fields.get(4) == Some(&&escaped[..]))?;
    let [_, _, device, .., kind, source, _] = fields[..] else { return None };
    let is_ours = kind.starts_with(b"fuse") && source == NAME.as_bytes();
    str::from_utf8(device.strip_prefix(b"0:").filter(|_| is_ours)?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_topmost_mount_is_found() {
        let table = b"30 1 0:41 / /tmp/a\\040b rw shared:1 - fuse.mayfly mayfly rw,user_id=5\n\
                      31 1 0:42 / /tmp/theirs rw - fuse.sshfs host: rw\n\
                      32 1 0:43 / /tmp/covered rw - fuse.mayfly mayfly rw\n\
                      33 32 0:44 / /tmp/covered rw - tmpfs mayfly rw\n";
        assert_eq!(connection_at(table, Path::new("/tmp/a b")), Some(41));
        for path in ["/tmp/theirs", "/tmp/covered", "/tmp/a", "/"] {
            assert_eq!(connection_at(table, Path::new(path)), None, "{path}");
        }
    }
}
