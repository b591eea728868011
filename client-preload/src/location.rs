//! Decides which side of the mount a path is on.
//!
//! The daemon resolves what is inside and the kernel what is outside; a location goes back and
//! forth until one of them can finish. The first guess is made from the text alone. Looking for
//! links from outside into the mount costs system calls, so it is a separate step.

use core::ffi::CStr;
use core::ops::Range;

use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Errno, Ino};

use crate::client::Target;
use crate::descriptors::{self, fact};
use crate::kernel::{self, Result};
use crate::scratch::{self, Text};
use crate::{auditor, memory, mount_point, settings, stand_in, working_directory};

pub(crate) struct Location<'a> {
    pub(crate) directory: i32,
    given: &'a CStr,
    rewritten: Option<Text>,
    /// Whether a link in the last component is followed.
    pub(crate) follow: bool,
    /// It is not followed even if a slash comes after it.
    pub(crate) is_entry: bool,
    /// The inode that the path starts from once this many bytes are skipped.
    inside: Option<(Ino, usize)>,
    links: usize,
}

fn skip_slashes(path: &[u8], from: usize) -> usize {
    from + path[from..].iter().take_while(|&&byte| byte == b'/').count()
}

/// Where the rest of `path` starts, if it begins with the mount's path.
pub(crate) fn below_mount(path: &[u8]) -> Option<usize> {
    let mount = settings::get().mount.to_bytes();
    let whole_name = matches!(path.strip_prefix(mount)?.first(), None | Some(b'/'));
    (whole_name && settings::get().serves_paths).then(|| skip_slashes(path, mount.len()))
}

/// The components of a path, each with the position of its end.
fn components(path: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let mut next = 0;
    let with_end = move |name: &[u8]| {
        next += name.len() + 1;
        next - 1
    };
    let names = || path.split(|&byte| byte == b'/');
    names().zip(names().map(with_end)).filter(|(name, _)| !name.is_empty())
}

/// Where the part of `path` ends that names a descriptor, working directory or program in `/proc`.
fn process_link(path: &[u8]) -> Option<usize> {
    // `/dev/shm` is busy, and not worth taking apart.
    let device = path.starts_with(b"/dev/") && !path.starts_with(b"/dev/shm");
    if !device && !path.starts_with(b"/proc/") {
        return None;
    }
    let mut names = components(path);
    let mut next = || names.next();
    let mut name = match next()?.0 {
        b"dev" => next().filter(|(name, _)| *name == b"fd" || name.starts_with(b"std"))?,
        _ => next().and_then(|_process| next())?,
    };
    if name.0 == b"task" {
        name = next().and_then(|_thread| next())?;
    }
    match name {
        (b"cwd" | b"exe" | b"stdin" | b"stdout" | b"stderr", end) => Some(end),
        (b"fd", _) => next().map(|(_, end)| end),
        _ => None,
    }
}

/// Whether a path is the link to one of this process's descriptors that is known to be outside.
fn is_link_to_elsewhere(path: &[u8]) -> bool {
    let number = path.strip_prefix(b"/proc/self/fd/").and_then(scratch::parse_decimal);
    number.and_then(|fd| fd.try_into().ok()).is_some_and(descriptors::is_elsewhere)
}

/// The inode that a [`process_link`] leads to, if it is in the mount.
fn inode_behind(link: &[u8]) -> Option<Ino> {
    let streams = [&b"stdin"[..], b"stdout", b"stderr"];
    match streams.iter().position(|name| link.ends_with(name)) {
        Some(fd) => descriptors::get(fd as i32).map(|descriptor| descriptor.ino),
        None if is_link_to_elsewhere(link) => None,
        None => stand_in::behind_link(Text::of(&[link]).ok()?.c_str()).map(|(_, ino)| ino),
    }
}

/// Whether a path that starts so is absolute, and names nothing of a process's own.
#[inline(always)]
fn is_ordinary(start: &[u8; 8]) -> bool {
    let own = [&b"/proc/"[..], b"/dev/fd", b"/dev/std", b"/dev//"];
    start[0] == b'/' && !own.iter().any(|own| start.starts_with(own))
}

/// Settles most absolute paths from a few bytes, without a function call. `guess` agrees.
#[inline(always)]
fn is_plainly_outside(path: &[u8], mount: &[u8]) -> bool {
    let may_end_as_mount = |path: &[u8]| path.last_chunk::<2>() == mount.last_chunk();
    path.first_chunk().is_some_and(is_ordinary)
        && !(path.get(..mount.len()).is_some_and(may_end_as_mount)
            || may_end_as_mount(path)
            || matches!(path.last(), Some(b'/' | b'.')))
}

/// A path without the slashes and dots at its end that lead nowhere.
#[inline(always)]
fn trim_end(mut path: &[u8]) -> &[u8] {
    while let [rest @ .., b'/'] | [rest @ .., b'/', b'.'] = path {
        path = rest;
    }
    path
}

/// Whether a path may name the real folder at the mount's path, if a link at its end is not followed.
pub(crate) fn may_name_mount_point(path: &[u8]) -> bool {
    matches!(path.last(), Some(b'/' | b'.')) || path.ends_with(settings::get().mount_name)
}

/// Whether a path that passes no link may name the real folder at the mount's path, or a file in it.
#[inline(always)]
pub(crate) fn may_end_in_mount_point(path: &[u8]) -> bool {
    let name = settings::get().mount_name;
    let is_name = |path: &[u8]| path.last() == name.last() && path.ends_with(name);
    let path = trim_end(path);
    is_name(path) || is_name(trim_end(stand_in::split(path).0))
}

/// Whether the path at `address` is sure to start outside. It may still lead to the real folder at
/// the mount's path. For an absolute path a few bytes tell, without a search for its end.
#[inline(always)]
pub(crate) fn starts_outside(directory: i32, address: usize) -> bool {
    let settings = settings::get();
    let Some((before, mount_end)) = settings.mount.to_bytes().split_last_chunk::<2>() else {
        return false;
    };
    !settings.is_auditor
        && match memory::peek::<8>(address) {
            Some(start @ [b'/', ..]) => {
                is_ordinary(&start)
                    && memory::peek(address + before.len()).is_some_and(|end| end != *mount_end)
            }
            _ => is_relative_to_outside(directory, address),
        }
}

#[inline(always)]
fn is_outside(directory: i32) -> bool {
    match directory {
        libc::AT_FDCWD => working_directory::get().is_none(),
        _ => descriptors::is_elsewhere(directory),
    }
}

/// Whether the path at `address` is one name in a folder outside, and not the mount's. Only a link
/// of that name can then lead in.
#[inline(always)]
pub(crate) fn is_name_outside(directory: i32, address: usize) -> bool {
    let Some(name) = memory::peek_name(address) else { return false };
    let mount_name = settings::get().mount_name;
    // The last byte settles most names without a function call.
    let is_mount_name = name.last() == mount_name.last() && name == mount_name;
    !matches!(name, b"" | b"." | b"..") && !is_mount_name && is_outside(directory)
}

/// Whether a path is relative to something outside, and does not pass the mount's name.
#[inline(never)]
fn is_relative_to_outside(directory: i32, address: usize) -> bool {
    let name = settings::get().mount_name;
    is_outside(directory)
        && memory::path(address).map(CStr::to_bytes).is_ok_and(|path| {
            path.first().is_some_and(|&first| first != b'/')
                && (path.len() < name.len()
                    || path.split(|&byte| byte == b'/').all(|it| it != name))
        })
}

impl<'a> Location<'a> {
    /// An empty path names `directory` itself.
    #[inline(always)]
    pub(crate) fn new(directory: i32, path: &'a CStr, follow: bool) -> Location<'a> {
        let mut location = Location {
            directory,
            given: path,
            rewritten: None,
            follow,
            is_entry: false,
            inside: None,
            links: 0,
        };
        let settings = settings::get();
        if settings.is_auditor || !is_plainly_outside(path.to_bytes(), settings.mount.to_bytes()) {
            location.inside = location.guess();
        }
        location
    }

    pub(crate) fn path(&self) -> &CStr {
        self.rewritten.as_ref().map_or(self.given, Text::c_str)
    }

    pub(crate) fn is_rewritten(&self) -> bool {
        self.rewritten.is_some()
    }

    pub(crate) fn target(&self) -> Option<Target<'_>> {
        self.inside.map(|(start, skip)| Target { start, path: &self.path().to_bytes()[skip..] })
    }

    /// What is left of the path for the daemon or the kernel.
    pub(crate) fn rest(&self) -> &[u8] {
        self.target().map_or(self.path().to_bytes(), |target| target.path)
    }

    /// Where the last name lies in [`Self::rest`].
    pub(crate) fn last_name(&self) -> Range<usize> {
        let path = self.rest();
        let end = path.iter().rposition(|&byte| byte != b'/').map_or(path.len(), |last| last + 1);
        end - stand_in::split(&path[..end]).1.len()..end
    }

    fn guess(&self) -> Option<(Ino, usize)> {
        let path = self.path().to_bytes();
        let absolute = path.starts_with(b"/");
        if absolute {
            if let Some(skip) = below_mount(path) {
                return Some((Ino::ROOT, skip));
            }
            if let Some((origin, end)) = auditor::below_origin(path) {
                return Some((origin, skip_slashes(path, end)));
            }
            if let Some(end) = process_link(path).filter(|&end| self.follow || end < path.len()) {
                return Some((inode_behind(&path[..end])?, skip_slashes(path, end)));
            }
        } else if let Some(start) = self.start() {
            return Some((start, 0));
        }
        // Any other way in without a link passes the mount's own name. An absolute path seldom
        // takes one, and is caught by `follow_links` if it goes on from there.
        let name = settings::get().mount_name;
        if absolute && !trim_end(path).ends_with(name) {
            return None;
        }
        let (_, end) = components(path).find(|&(component, end)| {
            component == name
                && self.stat(end).is_ok_and(|stat| mount_point::is_described_by(&stat))
        })?;
        Some((Ino::ROOT, skip_slashes(path, end)))
    }

    /// The inode that a relative path starts from, if that is in the mount.
    fn start(&self) -> Option<Ino> {
        if self.directory == libc::AT_FDCWD {
            return working_directory::get();
        }
        let descriptor = mount_point::mended(self.directory)?;
        let usable = self.given.is_empty() || descriptor.is(fact::DIRECTORY | fact::PATH_ONLY);
        usable.then_some(descriptor.ino)
    }

    /// Describes the first `end` bytes of the path.
    fn stat(&self, end: usize) -> Result<libc::stat> {
        kernel::stat_at(self.directory, Text::of(&[&self.path().to_bytes()[..end]])?.c_str())
    }

    fn rewrite(&mut self, path: Text) -> Result<()> {
        self.links += 1;
        if self.links > SYMLINK_DEPTH_MAX {
            return Err(Errno::ELOOP);
        }
        self.rewritten = Some(path);
        self.inside = self.guess();
        Ok(())
    }

    /// Goes on with what the daemon could not resolve.
    pub(crate) fn escape(&mut self, rest: Text) -> Result<()> {
        let Some(after_parent) = rest.strip_prefix(b"..") else { return self.rewrite(rest) };
        let (parent, _) = stand_in::split(settings::get().mount.to_bytes());
        self.rewrite(Text::of(&[parent, b"/.", after_parent])?)
    }

    /// As [`Self::follow_links`], for a call that FUSE serves as well as the shim would.
    pub(crate) fn follow_hidden_links(&mut self) -> bool {
        self.inside.is_some() || !mount_point::kernel_finds_way() && self.follow_links()
    }

    /// Looks for a way from an outside path into the mount, and takes it if there is one.
    ///
    /// The kernel sees an empty folder there, so it is enough to look at the last component that
    /// exists: that is the folder itself, or a link that seems to dangle.
    pub(crate) fn follow_links(&mut self) -> bool {
        if self.inside.is_some() {
            return true;
        }
        if is_link_to_elsewhere(self.path().to_bytes()) {
            return false;
        }
        let mut trial = Location { rewritten: None, ..*self };
        if let Some(path) = &self.rewritten {
            trial.rewritten = Text::of(&[path]).ok();
        }
        while trial.inside.is_none() {
            if trial.follow_last_link().is_none() {
                return false;
            }
        }
        *self = trial;
        true
    }

    /// Takes over an outside path on which the kernel would end up in the mount, through FUSE.
    pub(crate) fn take_from_fuse(&mut self) {
        if self.inside.is_some() {
            return;
        }
        let path = self.path().to_bytes();
        let (end, dot) =
            if self.is_entry { (self.last_name().start, &b"."[..]) } else { (path.len(), &[][..]) };
        let stat = Text::of(&[&path[..end], dot])
            .and_then(|path| kernel::describe(self.directory, path.c_str(), self.follow));
        self.inside = stat.ok().and_then(|stat| Some((mount_point::inode_on_fuse(&stat)?, end)));
    }

    fn follow_last_link(&mut self) -> Option<()> {
        let path = self.path().to_bytes();
        let without_slashes = |end: usize| path[..end].iter().rposition(|&byte| byte != b'/');
        let name_start = |end: usize| end - stand_in::split(&path[..end]).1.len();
        let mut end = without_slashes(path.len())? + 1;
        if !self.follow && (self.is_entry || end == path.len()) {
            end = without_slashes(name_start(end))? + 1;
        }
        let stat = loop {
            match self.stat(end) {
                Err(Errno::ENOENT) => end = without_slashes(name_start(end))? + 1,
                result => break result.ok()?,
            }
        };
        if mount_point::is_described_by(&stat) {
            self.inside = Some((Ino::ROOT, skip_slashes(path, end)));
            return Some(());
        }
        if stat.st_mode & libc::S_IFMT != libc::S_IFLNK {
            return None;
        }
        let link = Text::of(&[&path[..end]]).ok()?;
        let target =
            Text::filled(|room| kernel::read_link_at(self.directory, link.c_str(), room)).ok()?;
        if let Some((_, ino)) = stand_in::identify(&target) {
            self.inside = Some((ino, skip_slashes(path, end)));
            return Some(());
        }
        let folder = if target.starts_with(b"/") { &[] } else { &path[..name_start(end)] };
        let path = Text::of(&[folder, &target, &path[end..]]).ok()?;
        self.rewrite(path).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_that_needs_a_closer_look_is_plainly_outside() {
        for (path, mount, outside) in [
            ("/usr/lib/libc.so", "/tmp/mayfly", true),
            ("/dev/shm/file", "/dev/shm/m", true),
            ("/tmp/mayfli/file", "/tmp/mayfly", true),
            ("/tmp/mayfly/file", "/tmp/mayfly", false),
            ("/tmp/mayfly", "/tmp/mayfly", false),
            ("/m/folder/file", "/m", false),
            ("/usr/../m", "/m", false),
            ("/link/to/mayfly/", "/tmp/mayfly", false),
            ("/tmp//mayfly/.", "/tmp/mayfly", false),
            ("/proc/self/cwd", "/m", false),
            ("/dev/stdin", "/m", false),
            ("/dev/fd/3", "/m", false),
            ("/dev//fd/3", "/m", false),
            ("/dev/urandom", "/m", true),
            ("relative/path", "/m", false),
        ] {
            assert_eq!(is_plainly_outside(path.as_bytes(), mount.as_bytes()), outside, "{path}");
        }
    }

    #[test]
    fn process_links_are_found_with_or_without_a_rest() {
        for (path, link) in [
            ("/proc/self/fd/3", Some("/proc/self/fd/3")),
            ("/proc/12/task/13/fd//3/a/b", Some("/proc/12/task/13/fd//3")),
            ("/proc/thread-self/cwd/a", Some("/proc/thread-self/cwd")),
            ("/dev/fd/63", Some("/dev/fd/63")),
            ("/proc/self/fd/", None),
            ("/proc/self/maps", None),
            ("/dev/stdin", Some("/dev/stdin")),
            ("/dev/null", None),
            ("/process/self/cwd", None),
        ] {
            assert_eq!(process_link(path.as_bytes()).map(|end| &path[..end]), link);
        }
    }
}
