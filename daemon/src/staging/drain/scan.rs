//! A scan: what lies below a drained path now. The job goes on meanwhile, so it is no snapshot.

use std::collections::BTreeMap;

use futures::stream::{self, FuturesUnordered, StreamExt};
use mayfly_protocol::{Attr, Errno, Kind};

use crate::error::Error;
use crate::node::Node;
use crate::staging::Outcome;
use crate::staging::inside::{self, Shares};
use crate::staging::outside::join;
use crate::staging::walk::Pages;

const DIRECTORIES_AT_ONCE: usize = 8;
const LOOKUPS_AT_ONCE: usize = 32;

/// Attributes by path from the drained one, which itself has the empty path.
pub(super) type Tree = BTreeMap<Vec<u8>, Attr>;

#[derive(Default)]
pub(super) struct Scan {
    pub tree: Tree,
    /// What could not be read.
    pub outcome: Outcome,
    /// Something moved or vanished under the scan, which may therefore have missed it.
    pub disturbed: bool,
}

impl Scan {
    fn note(&mut self, path: &[u8], error: Error) {
        match error.errno {
            Errno::ENOENT | Errno::ESTALE | Errno::ENOTDIR => self.disturbed = true,
            _ => self.outcome.merge(Outcome::failure(path, error)),
        }
    }
}

pub(super) async fn scan(node: &Node, top: &[u8]) -> Scan {
    let mut scan = Scan::default();
    let attr = match inside::resolve(node, top).await {
        Ok(attr) => attr,
        Err(error) if error.errno == Errno::ENOENT => return scan,
        Err(error) => return Scan { outcome: Outcome::failure(top, error), ..scan },
    };
    scan.tree.insert(Vec::new(), attr);
    let mut waiting =
        Vec::from_iter((attr.kind() == Kind::Directory).then_some((Vec::new(), attr)));
    let mut running = FuturesUnordered::new();
    loop {
        while running.len() < DIRECTORIES_AT_ONCE
            && let Some((path, attr)) = waiting.pop()
        {
            running.push(scan_directory(node, top, path, attr));
        }
        let Some(part) = running.next().await else { return scan };
        let directories = part.tree.iter().filter(|(_, attr)| attr.kind() == Kind::Directory);
        waiting.extend(directories.map(|(path, attr)| (path.clone(), *attr)));
        scan.tree.extend(part.tree);
        scan.outcome.merge(part.outcome);
        scan.disturbed |= part.disturbed;
    }
}

async fn scan_directory(node: &Node, top: &[u8], path: Vec<u8>, directory: Attr) -> Scan {
    let (mut scan, mut pages) = (Scan::default(), Shares::new(node, directory));
    while let Some(page) = pages.next_page().await {
        let page = page.unwrap_or_else(|error| {
            scan.note(&join(top, &path), error);
            Vec::new()
        });
        let lookups = stream::iter(page).map(async |listed| {
            (join(&path, &listed.name), inside::lookup(node, directory.ino, &listed.name).await)
        });
        let mut lookups = lookups.buffer_unordered(LOOKUPS_AT_ONCE);
        while let Some((path, found)) = lookups.next().await {
            match found {
                Ok(attr) if attr.kind() == Kind::Special => {}
                Ok(attr) => _ = scan.tree.insert(path, attr),
                Err(error) => scan.note(&join(top, &path), error),
            }
        }
    }
    scan
}
