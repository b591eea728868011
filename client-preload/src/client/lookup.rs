//! Finds a file's attributes: in the shared cache if they are there, and otherwise at the daemon.

use mayfly_protocol::message::Request;
use mayfly_protocol::shared_cache::View;
use mayfly_protocol::{Attr, Errno, Ino};

use super::target::{Stop, Target};
use super::{attach, requests};
use crate::sys::kernel::{self, Result};

/// The attributes of a dataset's file that this node holds in full.
pub(crate) fn whole_file(target: Target) -> Option<Attr> {
    let shared_cache = attach::shared_cache().ok().filter(|_| target.start == Ino::ROOT)?;
    shared_cache.whole_file(target.path.strip_prefix(b"./").unwrap_or(target.path))
}

/// Fails if this node knows that a dataset has nothing there.
pub(crate) fn check_not_missing(target: Target) -> Result<()> {
    let path = target.path.strip_prefix(b"./").unwrap_or(target.path);
    match attach::shared_cache().ok().filter(|_| target.start == Ino::ROOT) {
        Some(cache) if cache.missing_names.has(path, kernel::coarse_now_ms) => Err(Errno::ENOENT),
        _ => Ok(()),
    }
}

/// Any other file, or a dataset's directory, whose path this node holds.
pub(crate) fn held_file(target: Target) -> Option<View> {
    let (shared_cache, now_ms) = (attach::shared_cache().ok()?, kernel::coarse_now_ms());
    shared_cache.find(target.start, target.path, |owner| shared_cache.has_lease(owner, now_ms))
}

pub(crate) fn attr_at(target: Target, follow: bool) -> Result<Attr, Stop> {
    match whole_file(target).or_else(|| Some(held_file(target)?.attr)) {
        Some(attr) => Ok(attr),
        None => {
            check_not_missing(target)?;
            Ok(requests::attr_in(requests::ask_at(target, |at| Request::Stat { at, follow })?)?)
        }
    }
}
