//! Decides which side of the mount a path is on.
//!
//! The daemon resolves what is inside and the kernel what is outside; a location goes back and
//! forth until one of them can finish. The first guess is made from the text alone. Looking for
//! links from outside into the mount costs system calls, so it is a separate step.

use core::ffi::CStr;
use core::ops::Range;

use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Errno, Ino};

use super::in_place::{self, Way};
use super::proc_links::{inode_behind, is_link_to_elsewhere, process_link};
use super::screening::{is_plainly_outside, trim_end};
use super::{mount_point, origin, working_directory};
use crate::client::Target;
use crate::files::descriptors::fact;
use crate::files::placeholder;
use crate::process::settings;
use crate::sys::kernel::{self, Result};
use crate::sys::text::{Text, components, skip_slashes, split_path};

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
    /// It is known to stay outside.
    is_plain: bool,
    links: usize,
}

impl<'a> Location<'a> {
    /// An empty path names `directory` itself.
    #[inline(always)]
    pub(crate) fn new(directory: i32, path: &'a CStr, follow: bool) -> Location<'a> {
        Location::of_entry(directory, path, follow, false)
    }

    #[inline(always)]
    pub(super) fn of_entry(
        directory: i32,
        path: &'a CStr,
        follow: bool,
        is_entry: bool,
    ) -> Location<'a> {
        let mut location = Location {
            directory,
            given: path,
            rewritten: None,
            follow,
            is_entry,
            inside: None,
            is_plain: false,
            links: 0,
        };
        let settings = settings::get();
        if settings.is_auditor || !is_plainly_outside(path.to_bytes(), settings.mount.to_bytes()) {
            location.inside = location.guess();
        }
        location.enter_view();
        location
    }

    /// Takes the way into a folder that is served in place, if the path has one.
    #[inline(always)]
    fn enter_view(&mut self) {
        if !in_place::has_views() || self.inside.is_some() || self.path().is_empty() {
            return;
        }
        let follows_last = self.follow || !self.is_entry && self.path().to_bytes().ends_with(b"/");
        match in_place::find_way(self.directory, self.path(), follows_last) {
            Way::Into(path) => {
                self.inside = settings::below_mount(&path).map(|skip| (Ino::ROOT, skip));
                self.rewritten = Some(path);
            }
            Way::Plain => self.is_plain = true,
            Way::Other => {}
        }
    }

    /// The path as the program has given it.
    pub(crate) fn given(&self) -> &CStr {
        self.given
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
        end - split_path(&path[..end]).1.len()..end
    }

    fn guess(&self) -> Option<(Ino, usize)> {
        let path = self.path().to_bytes();
        let absolute = path.starts_with(b"/");
        if absolute {
            if let Some(skip) = settings::below_mount(path) {
                return Some((Ino::ROOT, skip));
            }
            if let Some((origin, end)) = origin::below(path) {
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
        let descriptor = mount_point::checked_descriptor(self.directory)?;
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
        (self.inside, self.is_plain) = (self.guess(), false);
        Ok(())
    }

    /// Goes on with what the daemon could not resolve.
    pub(crate) fn escape(&mut self, rest: Text) -> Result<()> {
        let (parent, _) = split_path(settings::get().mount.to_bytes());
        let path = match rest.strip_prefix(b"..") {
            Some(after_parent) => Text::of(&[parent, b"/.", after_parent])?,
            None => rest,
        };
        self.rewrite(path).map(|()| self.enter_view())
    }

    /// As [`Self::follow_links`], for a call that FUSE serves as well as the shim would.
    pub(crate) fn follow_hidden_links(&mut self) -> bool {
        self.inside.is_some() || !mount_point::kernel_finds_way() && self.follow_links()
    }

    /// Looks for a way from an outside path into the mount, and takes it if there is one.
    ///
    /// The kernel sees an empty directory there, so it is enough to look at the last component that
    /// exists: that is the directory itself, or a link that seems to dangle.
    pub(crate) fn follow_links(&mut self) -> bool {
        if self.inside.is_some() {
            return true;
        }
        if self.is_plain || is_link_to_elsewhere(self.path().to_bytes()) {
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
        let name_start = |end: usize| end - split_path(&path[..end]).1.len();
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
            Text::filled(|space| kernel::read_link_at(self.directory, link.c_str(), space)).ok()?;
        if let Some((_, ino)) = placeholder::identify(&target) {
            self.inside = Some((ino, skip_slashes(path, end)));
            return Some(());
        }
        let dir = if target.starts_with(b"/") { &[] } else { &path[..name_start(end)] };
        let path = Text::of(&[dir, &target, &path[end..]]).ok()?;
        self.rewrite(path).ok()
    }
}
