//! Lists directories into the ledger.

use std::collections::{BTreeMap, VecDeque};

use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_cluster::in_dataset;
use mayfly_protocol::Errno;

use crate::mount::{Mount, Part, PartPage, Scope};
use crate::paths::join;
use crate::report::Outcome;
use crate::writeback::ledger::{Cursor, Ledger, UNLISTED, Want};

const PAGES_AT_ONCE: usize = 32;

/// Lists every directory that is waiting for it, and those below. Returns what is missing.
pub(super) async fn list_all(
    mount: &Mount,
    ledger: &mut Ledger,
    (top, scope): (&[u8], Scope),
    at: Stamp,
) -> Result<Outcome> {
    let mut missing = Outcome::default();
    let (mut queue, mut running) = (VecDeque::new(), FuturesUnordered::new());
    // The directories under way, each with the number of its parts that are.
    let mut open = BTreeMap::<Vec<u8>, (Want, usize)>::new();
    let mut unlisted = Cursor::all(&UNLISTED);
    loop {
        if queue.is_empty() {
            let mut found = ledger.tables.read(&mut unlisted, PAGES_AT_ONCE).await?;
            if found.is_empty() && running.is_empty() {
                unlisted = Cursor::all(&UNLISTED);
                found = ledger.tables.read(&mut unlisted, PAGES_AT_ONCE).await?;
            }
            for (path, ()) in found {
                let Some(want) = ledger.row(&path).await?.want else { continue };
                open.insert(path.clone(), (want, 1));
                queue.push_back((path, want.binding.ino, Part::first(want.binding.ino)));
            }
        }
        while running.len() < PAGES_AT_ONCE
            && let Some((path, ino, part)) = queue.pop_front()
        {
            running.push(async move { (path, mount.list_part(ino, part, scope).await) });
        }
        let Some((path, page)) = running.next().await else { return Ok(missing) };
        let (names, parts) = page.unwrap_or_else(|error| {
            // If it has been removed, the change log says so.
            if !matches!(error.errno, Errno::ENOENT | Errno::ESTALE) || path_is_fixed(&open, &path)
            {
                let reason = format!("this folder could not be listed in full: {error}");
                missing.merge(Outcome::failure(&join(top, &path), reason));
            }
            PartPage::default()
        });
        let Some((want, left)) = open.get_mut(&path) else { continue };
        for (name, binding) in &names {
            ledger.bind(&join(&path, name), *binding, want.placed, at, true).await?;
        }
        *left = *left + parts.len() - 1;
        parts.into_iter().for_each(|part| queue.push_front((path.clone(), want.binding.ino, part)));
        if *left == 0 {
            open.remove(&path);
            ledger
                .update(&path, |row| row.want.iter_mut().for_each(|it| it.unlisted = false))
                .await?;
        }
        if !names.is_empty() {
            ledger.tables.pause().await;
        }
    }
}

fn path_is_fixed(open: &BTreeMap<Vec<u8>, (Want, usize)>, path: &[u8]) -> bool {
    open.get(path).is_some_and(|(want, _)| in_dataset(want.binding.ino))
}
