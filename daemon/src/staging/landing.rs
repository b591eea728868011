//! Where a copy out would land, checked as it starts.
//!
//! The command has checked each destination at the job's start. But only now is it known what the
//! job has written, and which links have appeared since.

use std::ffi::OsStr;

use anyhow::bail;
use mayfly_protocol::{Attr, Kind};

use super::inside::{self, Shares};
use super::outside::{blocking, join};
use super::walk::Pages;
use super::{Location, printable};
use crate::node::Node;

/// Refuses a copy of `path` of which any part would land in the mount, in scratch, or on a file
/// that an earlier one of the job's transfers writes.
pub(crate) async fn check_landing(
    node: &Node,
    path: &[u8],
    destination: &Location,
    manifest: Option<&OsStr>,
) -> anyhow::Result<()> {
    if let Some(manifest) = manifest {
        real(node, &Location::Path(manifest.into())).await?;
    }
    let paths = node.staging.paths();
    let own_destination = real(node, destination).await?;
    for own in paths.own_directories() {
        let Some(below) = Location::Path(own.into()).below(&own_destination) else { continue };
        let colliding = join(path, &below);
        if inside::resolve(node, &colliding).await.is_ok() {
            bail!(
                "the copy of {} would land in {}, which is removed when the job ends; rename it, \
                 or choose another destination",
                printable(&colliding),
                own.display()
            );
        }
    }
    let place = paths.exports.iter().position(|it| (&it.0[..], &it.1) == (path, destination));
    for (other_path, other) in &paths.exports[..place.unwrap_or(0)] {
        let Ok(other) = real(node, other).await else { continue };
        let (ours, theirs) = match (other.below(&own_destination), own_destination.below(&other)) {
            (Some(below), _) => (join(path, &below), other_path.clone()),
            (_, Some(below)) => (path.to_vec(), join(other_path, &below)),
            _ => continue,
        };
        if let Some(below) = first_collision(node, &ours, &theirs).await {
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

async fn real(node: &Node, location: &Location) -> anyhow::Result<Location> {
    let (paths, location) = (node.staging.paths(), location.clone());
    blocking(move || paths.check_outside(&location)).await
}

/// A path that two trees of the mount both have, unless it is a directory in both.
async fn first_collision(node: &Node, one: &[u8], other: &[u8]) -> Option<Vec<u8>> {
    let follow = async |path| inside::follow(node, path).await.ok().map(|(_, attr)| attr);
    let mut pairs: Vec<(Vec<u8>, Attr, Attr)> =
        vec![(Vec::new(), follow(one).await?, follow(other).await?)];
    while let Some((path, one, other)) = pairs.pop() {
        if one.ino == other.ino {
            continue;
        }
        if (one.kind(), other.kind()) != (Kind::Directory, Kind::Directory) {
            return Some(path);
        }
        // What cannot be listed or found is the copy's to report.
        let mut names = Shares::new(node, one);
        while let Some(page) = names.next_page().await {
            for listed in page.unwrap_or_default() {
                if let Ok(other) = inside::lookup(node, other.ino, &listed.name).await
                    && let Ok(one) = inside::lookup(node, one.ino, &listed.name).await
                {
                    pairs.push((join(&path, &listed.name), one, other));
                }
            }
        }
    }
    None
}
