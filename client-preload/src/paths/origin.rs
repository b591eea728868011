//! `$ORIGIN` for a program that runs from a copy in scratch.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_protocol::Ino;

use crate::client::{self, Target};
use crate::files::placeholder;
use crate::process::settings;
use crate::sys::text::split_path;

/// The directory that the running program is in, once that is known.
static ORIGIN: AtomicU64 = AtomicU64::new(0);

fn origin() -> Option<Ino> {
    if let known @ 1.. = ORIGIN.load(Relaxed) {
        return Some(Ino(known));
    }
    let (_, program) = placeholder::behind_link(c"/proc/self/exe")?;
    let path = client::path_of(program).ok()?;
    let (dir, _) = split_path(&path[settings::below_mount(&path)?..]);
    let attr = client::attr_at(Target { start: Ino::ROOT, path: dir }, true).ok()?;
    ORIGIN.store(attr.ino.0, Relaxed);
    Some(attr.ino)
}

/// ld.so takes the directory of the program's copy for `$ORIGIN`. If `path` starts so, this returns
/// the directory that was meant, and the length of what stands for it.
#[inline]
pub(super) fn below(path: &[u8]) -> Option<(Ino, usize)> {
    if !settings::get().is_auditor {
        return None;
    }
    let dir = placeholder::backing_dir().ok()?;
    let rest = path.strip_prefix(&*dir).filter(|rest| matches!(rest, [] | [b'/', ..]))?;
    if placeholder::parse(rest).is_some() { None } else { Some((origin()?, dir.len())) }
}
