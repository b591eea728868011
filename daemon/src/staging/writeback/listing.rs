//! Lists directories into the ledger, daemon by daemon, so that one that is down costs only its
//! own share.

use std::collections::{BTreeMap, VecDeque};

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_protocol::{Errno, Ino, Rank};

use super::cut::bind;
use super::ledger::{Ledger, UNLISTED, Want};
use super::tables::{Cursor, PAGE};
use crate::cache::SourceNames;
use crate::clock::Stamp;
use crate::error::Result;
use crate::home::{Binding, ListBindings, Members, Name};
use crate::node::Node;
use crate::placement::in_dataset;
use crate::staging::outside::join;
use crate::staging::{Outcome, inside};

const PAGES_AT_ONCE: usize = 32;

/// The next part of a directory to read.
#[derive(Clone, Copy)]
enum Part {
    Members,
    Share(Rank, u64),
    Dataset(u64),
}

/// Names, and the parts that follow.
type Page = (Vec<(Vec<u8>, Binding)>, Vec<Part>);

/// Lists every directory that is waiting for it, and those below. Returns what is missing.
pub(super) async fn list_all(
    node: &Node,
    ledger: &mut Ledger,
    top: &[u8],
    at: Stamp,
) -> Result<Outcome> {
    let mut missing = Outcome::default();
    let (mut queue, mut running) = (VecDeque::new(), FuturesUnordered::new());
    // The directories under way, each with the number of its parts that are.
    let mut open = BTreeMap::<Vec<u8>, (Want, usize)>::new();
    let mut unlisted = Cursor::all(&UNLISTED);
    loop {
        if queue.is_empty() {
            let mut found = ledger.tables.read(&mut unlisted, PAGES_AT_ONCE)?;
            if found.is_empty() && running.is_empty() {
                unlisted = Cursor::all(&UNLISTED);
                found = ledger.tables.read(&mut unlisted, PAGES_AT_ONCE)?;
            }
            for (path, ()) in found {
                let Some(want) = ledger.row(&path)?.want else { continue };
                let first =
                    if in_dataset(want.binding.ino) { Part::Dataset(0) } else { Part::Members };
                open.insert(path.clone(), (want, 1));
                queue.push_back((path, want.binding.ino, first));
            }
        }
        while running.len() < PAGES_AT_ONCE
            && let Some((path, ino, part)) = queue.pop_front()
        {
            running.push(async move { (path, read(node, ino, part).await) });
        }
        let Some((path, page)) = running.next().await else { return Ok(missing) };
        let (names, parts) = page.unwrap_or_else(|error| {
            // If it has been removed, the change log says so.
            if !matches!(error.errno, Errno::ENOENT | Errno::ESTALE) || path_is_fixed(&open, &path)
            {
                let reason = format!("this folder could not be listed in full: {error}");
                missing.merge(Outcome::failure(&join(top, &path), reason));
            }
            Page::default()
        });
        let Some((want, left)) = open.get_mut(&path) else { continue };
        for (name, binding) in &names {
            bind(ledger, &join(&path, name), *binding, want.placed, at, true)?;
        }
        *left = *left + parts.len() - 1;
        parts.into_iter().for_each(|part| queue.push_front((path.clone(), want.binding.ino, part)));
        if *left == 0 {
            open.remove(&path);
            ledger.update(&path, |row| row.want.iter_mut().for_each(|it| it.unlisted = false))?;
        }
        if !names.is_empty() {
            ledger.tables.pause().await;
        }
    }
}

fn path_is_fixed(open: &BTreeMap<Vec<u8>, (Want, usize)>, path: &[u8]) -> bool {
    open.get(path).is_some_and(|(want, _)| in_dataset(want.binding.ino))
}

async fn read(node: &Node, directory: Ino, part: Part) -> Result<Page> {
    match part {
        Part::Members => {
            let members = Members { directory, first: Rank(0), limit: u16::MAX };
            let ranks = match node.call(directory.owner(), members).await {
                Err(error) if error.errno == Errno::EIO => node.placement.ranks().collect(),
                ranks => ranks?,
            };
            Ok((Vec::new(), ranks.into_iter().map(|rank| Part::Share(rank, 0)).collect()))
        }
        Part::Share(rank, cursor) => {
            let call = ListBindings { directory, cursor, limit: PAGE as u32 };
            let (mut names, next) = node.call(rank, call).await?;
            for (name, binding) in &mut names {
                *binding = uncover(node, &Name::new(directory, name), *binding).await?;
            }
            Ok((names, next.map(|cursor| Part::Share(rank, cursor)).into_iter().collect()))
        }
        Part::Dataset(cursor) => {
            let page = node.list(directory, cursor).await?;
            let next = page.next.and(page.entries.last()).map(|last| Part::Dataset(last.cursor));
            let lookups = page.entries.into_iter().map(async |entry| {
                let attr = inside::lookup(node, directory, &entry.name).await?;
                Ok((entry.name, Binding::fixed(attr.ino, attr.mode)))
            });
            let names = join_all(lookups).await.into_iter().collect::<Result<_>>()?;
            Ok((names, next.into_iter().collect()))
        }
    }
}

pub(super) async fn find(node: &Node, name: &Name) -> Result<Option<Binding>> {
    let (directory, cursor) = name.key();
    if in_dataset(directory) {
        let attr = inside::find(node, directory, &name.bytes).await?;
        return Ok(attr.map(|attr| Binding::fixed(attr.ino, attr.mode)));
    }
    let call = ListBindings { directory, cursor, limit: 1 };
    let (names, _) = node.call(node.home_of(name), call).await?;
    match names.into_iter().find(|(found, _)| *found == name.bytes) {
        Some((_, binding)) => uncover(node, name, binding).await.map(Some),
        None => Ok(None),
    }
}

/// The top of a dataset in place of the entry that it covers, and any other binding as it is.
pub(super) async fn uncover(node: &Node, name: &Name, binding: Binding) -> Result<Binding> {
    let top = node.lookup_in_dataset(name).await?.map(|top| top.inode.attr);
    Ok(top.map_or(binding, |attr| Binding::fixed(attr.ino, attr.mode)))
}
