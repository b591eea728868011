//! Lets a program be linked against libraries in the mount.
//!
//! ld.so looks for a program's libraries before it runs any preloaded code, but it runs an auditor
//! first. So such a program, and no other, gets the shim through `LD_AUDIT`. That copy of the shim
//! does all the work, and the preloaded one stays idle.
//!
//! The auditor must get its libc without a search of the program's folders, which ld.so would find
//! missing and never try again. So it is named by a link, beside another that its `RPATH` names.

use core::ffi::c_uint;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mayfly_protocol::{Errno, Ino};

use crate::client::{self, Target};
use crate::kernel::{self, Result, sys};
use crate::location::{self, Location};
use crate::scratch::Text;
use crate::{attach, calls, settings, stand_in};

pub(crate) const AUDIT_VARIABLE: &str = "LD_AUDIT";
pub(crate) const TUNABLES_VARIABLE: &str = "GLIBC_TUNABLES";
/// With an auditor, ld.so sizes static TLS before it has seen the libraries, and jemalloc's does
/// not fit in what it leaves spare.
pub(crate) const TUNABLE: &[u8] = b"glibc.rtld.optional_static_tls=16384";
/// How the name of such a folder starts. The node folder has one for each glibc.
const FOLDER_PREFIX: &str = "auditor-";

/// The directory that the running program is in, once that is known.
static ORIGIN: AtomicU64 = AtomicU64::new(0);

/// All that ld.so asks of an auditor.
#[unsafe(no_mangle)]
extern "C" fn la_version(version: c_uint) -> c_uint {
    version
}

/// Whether an entry of `LD_AUDIT` is the shim.
pub(crate) fn is_shim(library: &[u8]) -> bool {
    let name = library.strip_prefix(settings::get().node_folder).and_then(|rest| rest.get(1..));
    name.is_some_and(|name| name.starts_with(FOLDER_PREFIX.as_bytes()))
}

/// The entry of `LD_AUDIT` for a program that `loader` starts.
pub(crate) fn for_loader(loader: &Text) -> Result<Text> {
    let file = kernel::open(loader.c_str(), libc::O_PATH)?;
    let link = Text::numbered(b"/proc/thread-self/fd/", file.0 as u64)?;
    let mut system = Text::filled(|room| kernel::read_link_at(libc::AT_FDCWD, link.c_str(), room))?;
    system.truncate(stand_in::split(&system).0.len());

    let mut folder = attach::in_node_folder(FOLDER_PREFIX)?;
    folder.push_number(kernel::stat_at(file.0, c"")?.st_ino, 10, 1)?;
    let unless_there = |error| if error == Errno::EEXIST { Ok(()) } else { Err(error) };
    kernel::on_path(libc::SYS_mkdir, folder.c_str(), 0o700).or_else(unless_there)?;
    let make_link = |name: &[u8], target: &Text| {
        let path = Text::of(&[&folder, name])?;
        // SAFETY: the kernel only reads the two strings.
        let made = unsafe { sys!(SYS_symlink, target.as_ptr(), path.as_ptr()) };
        made.map(drop).or_else(unless_there).map(|()| path)
    };
    make_link(b"/system", &system)?;
    make_link(b"/shim.so", &Text::of(&[settings::get().shim])?)
}

fn origin() -> Option<Ino> {
    if let known @ 1.. = ORIGIN.load(Relaxed) {
        return Some(Ino(known));
    }
    let (_, program) = stand_in::behind_link(c"/proc/self/exe")?;
    let path = client::path_of(program).ok()?;
    let (folder, _) = stand_in::split(&path[location::below_mount(&path)?..]);
    let attr = calls::status::attr_at(Target { start: Ino::ROOT, path: folder }, true).ok()?;
    ORIGIN.store(attr.ino.0, Relaxed);
    Some(attr.ino)
}

/// ld.so takes the folder of the program's copy for `$ORIGIN`. If `path` starts so, this returns
/// the directory that was meant, and the length of what stands for it.
#[inline]
pub(crate) fn below_origin(path: &[u8]) -> Option<(Ino, usize)> {
    if !settings::get().is_auditor {
        return None;
    }
    let folder = stand_in::backing_dir().ok()?;
    let rest = path.strip_prefix(&*folder).filter(|rest| matches!(rest, [] | [b'/', ..]))?;
    if stand_in::parse(rest).is_some() { None } else { Some((origin()?, folder.len())) }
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
