//! Lets a program be linked against libraries in the mount.
//!
//! ld.so looks for a program's libraries before it runs any preloaded code, but it runs an auditor
//! first. So such a program, and no other, gets the shim through `LD_AUDIT`. That copy of the shim
//! does all the work, and the preloaded one stays idle.

use core::ffi::c_uint;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mayfly_protocol::Ino;

use crate::client::{self, Target};
use crate::location::{self, Location};
use crate::scratch::Text;
use crate::{calls, settings, stand_in};

pub(crate) const AUDIT_VARIABLE: &str = "LD_AUDIT";

/// The directory that the running program is in, if it runs as a copy.
static ORIGIN: AtomicU64 = AtomicU64::new(0);

/// All that ld.so asks of an auditor.
#[unsafe(no_mangle)]
extern "C" fn la_version(version: c_uint) -> c_uint {
    version
}

/// Call from the auditor's constructor.
pub(crate) fn find_origin() -> Option<()> {
    let (_, program) = stand_in::behind_link(c"/proc/self/exe")?;
    let path = client::path_of(program).ok()?;
    let (folder, _) = stand_in::split(&path[location::below_mount(&path)?..]);
    let attr = calls::status::attr_at(Target { start: Ino::ROOT, path: folder }, true).ok()?;
    ORIGIN.store(attr.ino.0, Relaxed);
    Some(())
}

/// ld.so takes the folder of the program's copy for `$ORIGIN`. If `path` starts so, this returns
/// the directory that was meant, and the length of what stands for it.
#[inline]
pub(crate) fn below_origin(path: &[u8]) -> Option<(Ino, usize)> {
    let origin = Some(Ino(ORIGIN.load(Relaxed))).filter(|origin| origin.0 != 0)?;
    let folder = stand_in::image_folder().ok()?;
    let rest = path.strip_prefix(&*folder).filter(|rest| matches!(rest, [] | [b'/', ..]))?;
    stand_in::parse(rest).is_none().then_some((origin, folder.len()))
}

/// Whether ld.so would look in the mount, given a list of its folders or libraries.
pub(crate) fn lists_mount(list: &[u8], origin_is_inside: bool) -> bool {
    let leads_inside = |entry: &[u8]| match entry {
        [b'$', ..] => origin_is_inside,
        _ => Text::of(&[entry])
            .is_ok_and(|path| Location::new(libc::AT_FDCWD, path.c_str(), true).follow_links()),
    };
    settings::libraries(list).any(leads_inside)
}

/// Whether ld.so would look in the mount for a library with one of these names.
pub(crate) fn names_mount(names: &[u8], origin_is_inside: bool) -> bool {
    settings::libraries(names)
        .any(|name| name.contains(&b'/') && lists_mount(name, origin_is_inside))
}
