//! Lets a program be linked against libraries in the mount.
//!
//! ld.so looks for a program's libraries before it runs any preloaded code, but it runs an auditor
//! first. So such a program, and no other, gets the shim through `LD_AUDIT`. That copy of the shim
//! does all the work, and the preloaded one stays idle.
//!
//! The auditor must get its libc without a search of the program's directories, which ld.so would
//! find missing and never try again. So it is named by a link, beside another that its `RPATH`
//! names.

use core::ffi::c_uint;

use mayfly_protocol::Errno;

use crate::client::attach;
use crate::paths::location::Location;
use crate::process::settings;
use crate::sys::kernel::{self, Result};
use crate::sys::text::{Text, split_path};

pub(crate) const AUDIT_VARIABLE: &str = "LD_AUDIT";
pub(super) const TUNABLES_VARIABLE: &str = "GLIBC_TUNABLES";
/// With an auditor, ld.so sizes static TLS before it has seen the libraries, and jemalloc's does
/// not fit in what it leaves spare.
pub(super) const TUNABLE: &[u8] = b"glibc.rtld.optional_static_tls=16384";
/// How the name of such a directory starts. The node directory has one for each glibc.
const DIR_PREFIX: &str = "auditor-";

/// All that ld.so asks of an auditor.
#[unsafe(no_mangle)]
extern "C" fn la_version(version: c_uint) -> c_uint {
    version
}

/// Whether an entry of `LD_AUDIT` is the shim.
pub(crate) fn is_shim(library: &[u8]) -> bool {
    let name = library.strip_prefix(settings::get().node_dir).and_then(|rest| rest.get(1..));
    name.is_some_and(|name| name.starts_with(DIR_PREFIX.as_bytes()))
}

/// The entry of `LD_AUDIT` for a program that `loader` starts.
pub(super) fn for_loader(loader: &Text) -> Result<Text> {
    let file = kernel::open(loader.c_str(), libc::O_PATH)?;
    let link = Text::numbered(b"/proc/thread-self/fd/", file.0 as u64)?;
    let mut system =
        Text::filled(|space| kernel::read_link_at(libc::AT_FDCWD, link.c_str(), space))?;
    system.truncate(split_path(&system).0.len());

    let mut dir = attach::in_node_dir(DIR_PREFIX)?;
    dir.push_number(kernel::stat_at(file.0, c"")?.st_ino, 10, 1)?;
    let unless_there = |error| if error == Errno::EEXIST { Ok(()) } else { Err(error) };
    kernel::on_path(libc::SYS_mkdirat, dir.c_str(), 0o700).or_else(unless_there)?;
    let make_link = |name: &[u8], target: &Text| {
        let path = Text::of(&[&dir, name])?;
        kernel::symlink(target.c_str(), path.c_str()).or_else(unless_there).map(|()| path)
    };
    make_link(b"/system", &system)?;
    make_link(b"/shim.so", &Text::of(&[settings::get().shim])?)
}

/// Whether ld.so would look in the mount, given a list of its directories or libraries.
pub(super) fn lists_mount(list: &[u8], origin_is_inside: bool) -> bool {
    let leads_inside = |entry: &[u8]| match entry {
        [b'$', ..] => origin_is_inside,
        _ => Text::of(&[entry])
            .is_ok_and(|path| Location::new(libc::AT_FDCWD, path.c_str(), true).follow_links()),
    };
    settings::libraries(list).any(leads_inside)
}

/// Whether ld.so would look in the mount for a library with one of these names.
pub(super) fn names_mount(names: &[u8], origin_is_inside: bool) -> bool {
    settings::libraries(names)
        .any(|name| name.contains(&b'/') && lists_mount(name, origin_is_inside))
}
