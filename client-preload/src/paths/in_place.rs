//! Leads paths into the *views*: the datasets and buffers that are served at their sources' paths.
//!
//! The kernel would find the real folder there, so no call can be tried first. A path that does not
//! start with a view's real path is looked at up to the view's name, and never below it.

use core::ffi::CStr;

use mayfly_protocol::layout::IN_PLACE_DIR;
use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Errno, Ino};

use super::proc_links::process_link;
use crate::client;
use crate::process::settings;
use crate::sys::kernel::{self, Result};
use crate::sys::text::{Text, components, split_path};

#[inline(always)]
pub(crate) fn has_views() -> bool {
    !settings::get().in_place.is_empty()
}

/// The real path of each view.
pub(crate) fn views() -> impl Iterator<Item = &'static [u8]> {
    let mut rest = settings::get().in_place;
    core::iter::from_fn(move || {
        let end = rest.windows(2).position(|pair| pair == b"//").unwrap_or(rest.len());
        let view = &rest[..end];
        rest = rest.get(end + 1..).unwrap_or_default();
        (!view.is_empty()).then_some(view)
    })
}

/// Whether an absolute path starts with a view's real path.
pub(crate) fn covers(path: &[u8]) -> bool {
    views().any(|view| matches!(path.strip_prefix(view), Some([] | [b'/', ..])))
}

pub(super) fn is_view_name(name: &[u8]) -> bool {
    views().any(|view| split_path(view).1 == name)
}

/// The path in the mount for `rest` below the real path `top`.
pub(crate) fn in_mount(top: &[u8], rest: &[u8]) -> Result<Text> {
    Text::of(&[settings::get().mount.to_bytes(), b"/", IN_PLACE_DIR.as_bytes(), top, rest])
}

/// The real path for a path in the mount, if that is in a view.
pub(crate) fn real_path(path: &[u8]) -> Option<&[u8]> {
    let below = &path[settings::below_mount(path)?..];
    below.strip_prefix(IN_PLACE_DIR.as_bytes()).filter(|real| covers(real))
}

/// The absolute path by which programs know an inode.
pub(crate) fn path_of(ino: Ino) -> Result<Text> {
    let path = client::path_of(ino)?;
    real_path(&path).map(|real| Text::of(&[real])).unwrap_or(Ok(path))
}

/// Where a path that starts outside leads.
pub(super) enum Way {
    /// To this path, which starts with the mount's.
    Into(Text),
    /// Nowhere near the mount, and through no link.
    Plain,
    /// Into no view.
    Other,
}

#[inline(never)]
pub(super) fn find_way(directory: i32, path: &CStr, follows_last: bool) -> Way {
    let bytes = path.to_bytes();
    if covers(bytes) {
        return in_mount(bytes, b"").map_or(Way::Other, Way::Into);
    }
    let is_near = |(name, _)| is_view_name(name) || name == settings::get().mount_name;
    if !components(bytes).any(is_near) && passes_no_link(directory, path, follows_last) {
        return Way::Plain;
    }
    walk(directory, bytes, follows_last).map_or(Way::Other, Way::Into)
}

fn passes_no_link(directory: i32, path: &CStr, follows_last: bool) -> bool {
    let flags = libc::O_PATH | libc::O_CLOEXEC | if follows_last { 0 } else { libc::O_NOFOLLOW };
    let opened = kernel::open_with_rules(directory, path, flags, 0, libc::RESOLVE_NO_SYMLINKS);
    matches!(opened, Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR))
}

/// Follows a path name by name, until it comes to a view or starts with the mount's path.
fn walk(directory: i32, path: &[u8], follows_last: bool) -> Option<Text> {
    let (mut path, mut walked) = (Text::of(&[path]).ok()?, 0);
    for _ in 0..=SYMLINK_DEPTH_MAX {
        // A descriptor on the real folder, such as the job's output, stays what it is.
        if process_link(&path).is_some_and(|end| !path[..end].ends_with(b"/cwd")) {
            return None;
        }
        let mut names = components(&path).filter(|&(_, end)| end > walked).peekable();
        let (start, end, target) = loop {
            let (name, end) = names.next()?;
            let start = end - name.len();
            if let Some(view) = view_at(directory, &path[..start], name) {
                return in_mount(view, &path[end..]).ok();
            } else if names.peek().is_none() && !follows_last {
                return None;
            }
            let link = Text::of(&[&path[..end]]).ok()?;
            match Text::filled(|space| kernel::read_link_at(directory, link.c_str(), space)) {
                Err(Errno::EINVAL) => {}
                target => break (start, end, target.ok()?),
            }
        };
        drop(names);
        walked = if target.starts_with(b"/") { 0 } else { start };
        path = Text::of(&[&path[..walked], &target, &path[end..]]).ok()?;
        if covers(&path) {
            return in_mount(&path, b"").ok();
        } else if settings::below_mount(&path).is_some() {
            return Some(path);
        }
    }
    None
}

/// The view that is `name` in the directory `above`, which is empty or ends in a slash.
///
/// Directories are compared by identity, since a bind mount gives one a second path.
fn view_at(directory: i32, above: &[u8], name: &[u8]) -> Option<&'static [u8]> {
    let identity = |above: &[u8]| {
        let stat = kernel::stat_at(directory, Text::of(&[above, b"."]).ok()?.c_str()).ok()?;
        Some((stat.st_dev, stat.st_ino))
    };
    let mut named = views().filter(|view| split_path(view).1 == name).peekable();
    named.peek()?;
    let here = identity(above)?;
    named.find(|view| identity(&view[..view.len() - name.len()]) == Some(here))
}
