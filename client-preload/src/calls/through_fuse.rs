//! Leaves to FUSE, where it is mounted, what only the kernel can do with a file in the mount.

use mayfly_patcher::Call;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Errno, Ino};

use super::names;
use crate::client::{self, Target};
use crate::files::descriptors;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::paths::{mount_point, working_directory};
use crate::sys::kernel::{self, Fd, Result};
use crate::sys::memory;
use crate::sys::text::Text;

/// Opens an inode through FUSE, if a path leads to it there.
pub(crate) fn open(ino: Ino, flags: i32) -> Option<Fd> {
    let path = mount_point::is_on_fuse().then(|| client::path_of(ino).ok())??;
    let file = kernel::open(path.c_str(), flags | libc::O_NOFOLLOW).ok()?;
    let found = mount_point::inode_on_fuse(&kernel::stat_at(file.0, c"").ok()?);
    (found == Some(ino)).then_some(file)
}

fn absolute(target: Target) -> Result<Text> {
    let mut path = client::path_of(target.start)?;
    path.push(if target.path.is_empty() { b"" } else { b"/" })?;
    path.push(target.path).map(|()| path)
}

/// Serves a call on the path in its second argument, which fails with `EOPNOTSUPP` without FUSE.
pub(crate) fn on_path(call: &Call, operand: Operand) -> Outcome {
    if !mount_point::is_on_fuse() {
        return names::refuse(call, operand, libc::EOPNOTSUPP);
    }
    route::look_first(call, operand, |target| {
        // This also finds a path that leaves the mount again.
        let ino = client::attr_at(target, operand.follows())?.ino;
        if call.number == libc::SYS_inotify_add_watch {
            client::ask(Request::Watch { ino })?;
        }
        let (path, mut call) = (absolute(target)?, *call);
        call.args[1] = path.c_str().as_ptr() as usize;
        Ok(kernel::run(&call)?)
    })
}

/// Makes an `openat2` with rules. They are about the way that the path takes, so it stays as it is.
pub(crate) fn open_with_rules(call: &Call, resolve: u64) -> Outcome {
    let is_absolute = memory::load(call.args[1]) == Ok(b'/');
    let start = match call.args[0] as i32 {
        _ if is_absolute && resolve & libc::RESOLVE_IN_ROOT == 0 => None,
        libc::AT_FDCWD => working_directory::get(),
        directory => descriptors::get(directory).map(|directory| directory.ino),
    };
    let Some(start) = start else { return Outcome::Pass };
    let Some(start) = open(start, libc::O_PATH) else { return Outcome::Served(Err(Errno::ENOENT)) };
    let mut call = *call;
    call.args[0] = start.0 as usize;
    Outcome::Served(kernel::run(&call))
}
