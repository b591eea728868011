//! Checks, as a copy out starts, that it would not land on what must be left alone.
//!
//! The command has checked each destination at the job's start. But only now is it known what the
//! job has written, and which links have appeared since.

use std::ffi::OsStr;

use anyhow::bail;
use mayfly_protocol::Kind;

use crate::external::blocking;
use crate::location::Location;
use crate::mount::{Mount, Part, Scope, follow_symlinks};
use crate::paths::join;
use crate::report::printable;

pub(crate) async fn check_conflicts(
    mount: &Mount,
    path: &[u8],
    destination: &Location,
    manifest: Option<&OsStr>,
) -> anyhow::Result<()> {
    if let Some(manifest) = manifest {
        real(mount, &Location::Path(manifest.into())).await?;
    }
    let paths = mount.paths();
    let own_destination = real(mount, destination).await?;
    for own in paths.own_directories() {
        let Some(below) = Location::Path(own.into()).below(&own_destination) else { continue };
        let colliding = join(path, &below);
        if mount.resolve(&colliding).await.is_ok() {
            bail!(
                "the copy of {} would land in {}, which is removed when the job ends; rename it, \
                 or choose another destination",
                printable(&colliding),
                own.display()
            );
        }
    }
    let index = paths.exports.iter().position(|it| (&it.0[..], &it.1) == (path, destination));
    for (other_path, other) in &paths.exports[..index.unwrap_or(0)] {
        let Ok(other) = real(mount, other).await else { continue };
        let (ours, theirs) = match (other.below(&own_destination), own_destination.below(&other)) {
            (Some(below), _) => (join(path, &below), other_path.clone()),
            (_, Some(below)) => (path.to_vec(), join(other_path, &below)),
            _ => continue,
        };
        if let Some(below) = first_collision(mount, &ours, &theirs).await {
            bail!(
                "{} and {} would become the same file there; rename one, or choose another \
                 destination",
                printable(&join(&ours, &below)),
                printable(&join(&theirs, &below))
            );
        }
    }
    Ok(())
}

async fn real(mount: &Mount, location: &Location) -> anyhow::Result<Location> {
    let (paths, location) = (mount.paths(), location.clone());
    blocking(move || paths.check_outside(&location)).await
}

/// A path that two trees of the mount both have, unless it is a directory in both.
async fn first_collision(mount: &Mount, one: &[u8], other: &[u8]) -> Option<Vec<u8>> {
    let follow =
        async |path| follow_symlinks(mount, path).await.ok().map(|(_, it)| (it.ino, it.mode));
    let mut pairs = vec![(Vec::new(), follow(one).await?, follow(other).await?)];
    while let Some((path, (one, one_mode), (other, other_mode))) = pairs.pop() {
        if one == other {
            continue;
        }
        if [one_mode, other_mode].map(Kind::of) != [Kind::Directory; 2] {
            return Some(path);
        }
        let mut parts = vec![Part::first(one)];
        while let Some(part) = parts.pop() {
            // What cannot be listed or found is the copy's to report.
            let (names, next) =
                mount.list_part(one, part, Scope::Entries).await.unwrap_or_default();
            parts.extend(next);
            for (name, binding) in names {
                if let Ok(attr) = mount.lookup(other, &name).await {
                    pairs.push((
                        join(&path, &name),
                        (binding.ino, binding.mode),
                        (attr.ino, attr.mode),
                    ));
                }
            }
        }
    }
    None
}
