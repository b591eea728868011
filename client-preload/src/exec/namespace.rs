//! Shows the views to a program that cannot load the shim: in a mount namespace of its own, FUSE is
//! bound over each real folder.

use core::ffi::CStr;

use mayfly_protocol::Errno;
use mayfly_protocol::layout::NAMESPACES_FILE;

use crate::client::attach;
use crate::paths::{in_place, mount_point};
use crate::sys::kernel::{self, Result, sys};
use crate::sys::text::Text;

/// The caller must enter its working directory again afterwards.
pub(crate) fn show_views() -> Result<()> {
    if !mount_point::is_on_fuse() {
        return Err(Errno::ENODEV);
    }
    let mut is_own = false;
    for view in in_place::views() {
        let (served, real) = (in_place::in_mount(view, b"")?, Text::of(&[view])?);
        let stat = |path: &Text| kernel::stat_at(libc::AT_FDCWD, path.c_str());
        let is_bound = stat(&real).is_ok_and(|it| mount_point::inode_on_fuse(&it).is_some());
        // A buffer is missing until the job makes it.
        let Some(top) = stat(&served).ok().filter(|_| !is_bound) else { continue };
        if !core::mem::replace(&mut is_own, true) {
            enter_namespace()?;
        }
        // Write-back may not have made it yet.
        _ = kernel::on_path(libc::SYS_mkdirat, real.c_str(), top.st_mode & 0o7777);
        mount(served.c_str(), real.c_str(), libc::MS_BIND)?;
    }
    Ok(())
}

fn enter_namespace() -> Result<()> {
    if unshare(libc::CLONE_NEWNS).is_err() {
        kernel::stat_at(libc::AT_FDCWD, attach::in_node_dir(NAMESPACES_FILE)?.c_str())?;
        let (user, group) = (kernel::query(libc::SYS_geteuid), kernel::query(libc::SYS_getegid));
        unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
        write(c"/proc/self/setgroups", b"deny")?;
        write(c"/proc/self/uid_map", &same_id(user)?)?;
        write(c"/proc/self/gid_map", &same_id(group)?)?;
    }
    // Mounts come in, as from an automounter, and none goes out.
    mount(c"", c"/", libc::MS_REC | libc::MS_SLAVE)
}

fn same_id(id: u32) -> Result<Text> {
    let id = Text::numbered(b"", id.into())?;
    Text::of(&[&id, b" ", &id, b" 1"])
}

fn write(path: &CStr, text: &[u8]) -> Result<()> {
    kernel::write(kernel::open(path, libc::O_WRONLY)?.0, text).map(drop)
}

fn unshare(flags: i32) -> Result<()> {
    // SAFETY: no memory is involved.
    unsafe { sys!(SYS_unshare, flags) }.map(drop)
}

fn mount(source: &CStr, target: &CStr, flags: u64) -> Result<()> {
    // SAFETY: the kernel only reads the two paths.
    unsafe { sys!(SYS_mount, source.as_ptr(), target.as_ptr(), 0, flags, 0) }.map(drop)
}
