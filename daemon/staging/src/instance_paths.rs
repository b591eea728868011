//! Where an instance lies in a machine's own tree, and where a path on that machine leads.
//!
//! What lies in the mount or in scratch ends with the instance, so it is neither a source nor a
//! destination. Nothing here looks into a mount, whose daemon may be the caller.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use serde::{Deserialize, Serialize};

use crate::location::Location;
use crate::paths::{components, join};

/// All paths are absolute, and those of the instance's own directories have no links in them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InstancePaths {
    /// Where programs see the mount. The first is the same on all machines.
    pub mounts: Vec<PathBuf>,
    /// Directories that are removed with the instance: each node's scratch, and runtime files.
    pub private: Vec<PathBuf>,
    /// The job's drains and stage-outs, in their order: a path in the mount, and its destination.
    pub exports: Vec<(Vec<u8>, Location)>,
    /// The job's datasets: a path in the mount, and its source.
    pub datasets: Vec<(Vec<u8>, Location)>,
}

/// Where a path leads.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Resolved {
    /// Into the mount. This much of the path remains, from the mount's top.
    Mount(Vec<u8>),
    /// Into this private directory.
    Private(PathBuf),
    /// To this path, which has no links in it and need not exist.
    Outside(PathBuf),
}

impl InstancePaths {
    /// Where `location` leads through whatever links, unless into the mount or scratch. It blocks.
    pub fn check_outside(&self, location: &Location) -> anyhow::Result<Location> {
        let Some(path) = location.path() else { return Ok(location.clone()) };
        let shown = path.display();
        match self.resolve(path).with_context(|| format!("cannot follow {shown}"))? {
            Resolved::Outside(real) => Ok(Location::Path(real.into())),
            Resolved::Mount(_) => bail!("{shown} is inside the mount, and must be outside it"),
            Resolved::Private(directory) => bail!(
                "{shown} is inside Mayfly's own scratch folder {}, which is removed when the job \
                 ends; choose a place outside it",
                directory.display()
            ),
        }
    }

    /// Whether `path`, which has no links in it, is a mount or a private directory. It blocks.
    pub(crate) fn is_own(&self, path: &Path) -> bool {
        self.own_directories().any(|own| is_same(own, path))
    }

    pub(crate) fn own_directories(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.iter().chain(&self.private)
    }

    /// Follows an absolute path and every link in it, dangling ones too. It blocks.
    pub(crate) fn resolve(&self, path: &Path) -> io::Result<Resolved> {
        self.walk(Path::new("/"), path.as_os_str().as_bytes(), true, |_| ())
    }

    /// Follows `path` from the directory `start`, and shows `visit` each place on the way.
    pub(crate) fn walk(
        &self,
        start: &Path,
        path: &[u8],
        follow_last: bool,
        mut visit: impl FnMut(&Path),
    ) -> io::Result<Resolved> {
        let mut here = start.to_owned();
        let mut ahead = Vec::new();
        let enter = |here: &mut PathBuf, ahead: &mut Vec<Vec<u8>>, path: &[u8]| {
            if path.starts_with(b"/") {
                *here = "/".into();
            }
            ahead.extend(components(path).filter(|name| *name != b".").map(<[u8]>::to_vec).rev());
        };
        enter(&mut here, &mut ahead, path);
        let mut links_followed = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                here.pop();
                visit(&here);
                continue;
            }
            here.push(OsStr::from_bytes(&name));
            visit(&here);
            if self.is_own(&here) {
                if ahead.last().is_some_and(|next| next == b"..") {
                    continue;
                }
                let rest = ahead.iter().rev().fold(Vec::new(), |rest, name| join(&rest, name));
                let is_mount = self.mounts.iter().any(|mount| is_same(mount, &here));
                return Ok(if is_mount { Resolved::Mount(rest) } else { Resolved::Private(here) });
            }
            // Whatever keeps this from being read as a link keeps it from being followed.
            if (follow_last || !ahead.is_empty())
                && let Ok(target) = here.read_link()
            {
                links_followed += 1;
                if links_followed > SYMLINK_DEPTH_MAX {
                    return Err(io::Error::from_raw_os_error(libc::ELOOP));
                }
                here.pop();
                enter(&mut here, &mut ahead, &target.into_os_string().into_vec());
            }
        }
        Ok(Resolved::Outside(here))
    }
}

/// Compares the parents by identity, since a bind mount gives a directory a second path.
fn is_same(own: &Path, path: &Path) -> bool {
    let parent = |path: &Path| path.parent()?.metadata().map(|it| (it.dev(), it.ino())).ok();
    own.file_name() == path.file_name()
        && (own == path || parent(own).is_some_and(|identity| Some(identity) == parent(path)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_spelling_hides_the_mount_or_scratch() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        let paths = InstancePaths {
            mounts: vec![top.join("mount")],
            private: vec![top.join("scratch/node0")],
            ..InstancePaths::default()
        };
        std::fs::create_dir_all(top.join("scratch/other")).unwrap();
        symlink("mount/a", top.join("dangling")).unwrap();
        symlink(top.join("scratch/other"), top.join("other")).unwrap();
        symlink("loop", top.join("loop")).unwrap();
        let resolve = |path: &str| paths.resolve(&top.join(path)).unwrap();

        assert_eq!(resolve("mount"), Resolved::Mount(Vec::new()));
        assert_eq!(resolve("new/../dangling/b"), Resolved::Mount(b"a/b".into()));
        assert_eq!(resolve("other/../node0/x"), Resolved::Private(top.join("scratch/node0")));
        assert_eq!(resolve("mount/../other/x"), Resolved::Outside(top.join("scratch/other/x")));
        assert_eq!(resolve("other/mount"), Resolved::Outside(top.join("scratch/other/mount")));
        assert!(paths.resolve(&top.join("loop/x")).is_err());
    }
}
