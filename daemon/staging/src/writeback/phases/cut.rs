//! Cuts: brings the ledger's picture of the job's tree up to one moment, on all nodes.
//!
//! A directory is listed once, while the job goes on. From then on the daemons' change logs are
//! replayed in the order of their stamps, which also corrects what changed under the listing.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::clock::Stamp;
use mayfly_base::{Error, Result};
use mayfly_cluster::in_dataset;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_server::api::{Binding, Change, GetTime, Name, ReadChanges, SetWatch};
use tokio::task::spawn_local;

use super::{imports, listing};
use crate::mount::{Mount, Scope, real_path};
use crate::paths::{below, is_within, join, split};
use crate::report::{Outcome, Totals};
use crate::writeback::attempt::{BufferTop, Route};
use crate::writeback::ledger::{Cursor, IMPORTS_SEEN, Ledger, ROWS, UNLISTED, Want, rows_below};

/// How often in a row the job may change more than the logs hold while its tree is being listed.
const LISTINGS_MAX: usize = 3;

pub(crate) struct Cut {
    pub time: Stamp,
    /// The transfer's top, from that of the mount, with no links in it.
    pub top: Vec<u8>,
    /// What could not be listed.
    pub missing: Outcome,
    /// The job has changed something since.
    pub is_outdated: bool,
}

/// Where the top hangs in the job's tree.
#[derive(Clone, PartialEq)]
enum Anchor {
    Root,
    Name(Name),
    Nowhere,
}

pub(crate) struct Tracker {
    mount: Rc<Mount>,
    path: Vec<u8>,
    buffer: Option<BufferTop>,
    watch: Option<Watch>,
}

/// A watch on every daemon that answers.
struct Watch {
    mount: Rc<Mount>,
    id: u64,
    ranks: Vec<Rank>,
    /// The ledger has all changes up to here.
    time: Stamp,
    anchor: Anchor,
    buffer: Option<BufferTop>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        let (rpc, ranks) = (self.mount.rpc.clone(), std::mem::take(&mut self.ranks));
        let end = SetWatch { id: self.id, watching: false };
        // One that misses this drops the watch when it overflows.
        spawn_local(async move { _ = rpc.call_each(ranks, end).await });
    }
}

impl Tracker {
    pub(crate) fn new(mount: Rc<Mount>, route: &Route) -> Tracker {
        Tracker { mount, path: route.path.clone(), buffer: route.buffer.clone(), watch: None }
    }

    /// Makes the next cut start from a listing, after which every row counts as changed.
    pub(crate) fn forget(&mut self) {
        self.watch = None;
    }

    /// Takes a cut that holds all that was finished before the call.
    pub(crate) async fn advance(&mut self, ledger: &mut Ledger) -> Result<Cut> {
        for _ in 0..LISTINGS_MAX {
            // If this is interrupted or fails, the ledger is behind its watch.
            let mut watch = match self.watch.take() {
                Some(watch) => watch,
                None => Watch::start(&self.mount, ledger, self.buffer.clone()).await?,
            };
            if let Some(cut) = watch.advance(ledger, &self.path).await? {
                self.watch = cut.missing.is_complete().then_some(watch);
                return Ok(cut);
            }
        }
        Err(Error::new(Errno::EAGAIN, "the job changes its files faster than they can be followed"))
    }
}

impl Watch {
    fn scope(&self) -> Scope {
        if self.buffer.is_some() { Scope::Entries } else { Scope::All }
    }

    async fn start(
        mount: &Rc<Mount>,
        ledger: &mut Ledger,
        buffer: Option<BufferTop>,
    ) -> Result<Watch> {
        let mut rows = Cursor::all(&ROWS);
        while let Some(page) = ledger.tables.page(&mut rows).await? {
            for (path, _) in page {
                ledger.change(&path, Stamp::MAX, |want, _| *want = None).await?;
            }
        }
        ledger.drafted = Totals::default();
        let id = getrandom::u64().map_err(Error::io)?;
        let (rpc, ranks) = (&mount.rpc, mount.rpc.map().ranks().collect());
        let mut watch =
            Watch { mount: mount.clone(), id, ranks, time: 0, anchor: Anchor::Nowhere, buffer };
        let start =
            async |rank| Some((rank, rpc.call(rank, SetWatch { id, watching: true }).await.ok()?));
        let started: Vec<_> = join_all(rpc.map().ranks().map(start)).await;
        watch.ranks = started.iter().flatten().map(|(rank, _)| *rank).collect();
        started.iter().flatten().for_each(|(_, time)| rpc.clock().observe(*time));
        watch.time = rpc.clock().tick();
        // A listing must miss nothing that a slower clock stamps before that time.
        watch.read(watch.time).await;
        if let Some(buffer) = &watch.buffer {
            // Before the listing, which then has each name that the job has not removed.
            imports::catch_up(rpc, ledger, buffer.id).await?;
        }
        Ok(watch)
    }

    /// `None` if changes have been lost.
    async fn advance(&mut self, ledger: &mut Ledger, path: &[u8]) -> Result<Option<Cut>> {
        let (mount, mut missing) = (self.mount.clone(), Outcome::default());
        let (top, anchor) = match &self.buffer {
            Some(buffer) => (path.into(), Anchor::Name(buffer.name.clone())),
            None => find_anchor(&mount, path).await?,
        };
        if anchor != self.anchor {
            unbind(ledger, b"", self.time, false).await?;
            let binding = match &anchor {
                Anchor::Root => Some(Binding::fixed(Ino::ROOT, libc::S_IFDIR)),
                Anchor::Name(name) => mount.find_binding(name, self.scope()).await?,
                Anchor::Nowhere => None,
            };
            if let Some(binding) = binding {
                ledger.bind(b"", binding, 0, self.time, true).await?;
            }
            self.anchor = anchor;
        }
        loop {
            missing
                .merge(listing::list_all(&mount, ledger, (&top, self.scope()), self.time).await?);
            let Some(time) = self.take_time().await else { return Ok(None) };
            let mut is_outdated = false;
            while self.time < time {
                let Some((changes, through, later)) = self.read(time).await else {
                    return Ok(None);
                };
                for (stamp, change) in changes {
                    self.replay(ledger, stamp, change).await?;
                }
                (self.time, is_outdated) = (through, later);
                ledger.tables.pause().await;
            }
            if !ledger.has_any(&UNLISTED).await? {
                if self.buffer.is_some() && missing.is_complete() {
                    ledger.tables.set(&IMPORTS_SEEN, b"", Some(&time));
                }
                return Ok(Some(Cut { time, top, missing, is_outdated }));
            }
        }
    }

    /// A time later than all that any daemon has stamped. `None` if one has come or gone.
    async fn take_time(&self) -> Option<Stamp> {
        let rpc = &self.mount.rpc;
        let times = join_all(rpc.map().ranks().map(|rank| rpc.call(rank, GetTime))).await;
        let answered = rpc.map().ranks().zip(&times).filter(|(_, time)| time.is_ok());
        if !answered.map(|(rank, _)| rank).eq(self.ranks.iter().copied()) {
            return None;
        }
        times.into_iter().flatten().for_each(|time| rpc.clock().observe(time));
        Some(rpc.clock().tick())
    }

    /// The next changes in order, the time up to which they are all, and if any follow `until`.
    async fn read(&self, until: Stamp) -> Option<(Vec<(Stamp, Change)>, Stamp, bool)> {
        let call = ReadChanges { id: self.id, after: self.time, until };
        let pages = self.mount.rpc.call_each(self.ranks.iter().copied(), call).await.ok()?;
        let pages: Vec<_> = pages.into_iter().collect::<Option<_>>()?;
        let through = pages.iter().map(|page| page.through).min().unwrap_or(until);
        let later = pages.iter().any(|page| page.later);
        let changes = pages.into_iter().flat_map(|page| page.changes);
        let mut changes: Vec<_> = changes.filter(|(stamp, _)| *stamp <= through).collect();
        changes.sort_by_key(|(stamp, _)| *stamp);
        Some((changes, through, later))
    }

    async fn replay(&self, ledger: &mut Ledger, at: Stamp, change: Change) -> Result<()> {
        let (name, binding) = match change {
            Change::Name(name, binding) => (name, binding),
            Change::Imported(imported) => {
                let is_ours = self.buffer.as_ref().is_some_and(|it| it.id == imported.stub.buffer);
                return if is_ours { imports::enter(ledger, &imported).await } else { Ok(()) };
            }
            Change::Content(ino, size) => {
                for path in ledger.wanted_paths(ino).await? {
                    ledger
                        .change(&path, at, |want, _| {
                            want.iter_mut().for_each(|want| want.size = Some(size))
                        })
                        .await?;
                }
                return Ok(());
            }
        };
        let mut places = Vec::new();
        if matches!(&self.anchor, Anchor::Name(anchor) if *anchor == name) {
            places.push((Vec::new(), 0));
        }
        // A directory that was moved under a listing is in two places until its move is replayed.
        for dir in ledger.wanted_paths(name.directory).await? {
            let placed = ledger.row(&dir).await?.want.map_or(0, |want| want.placed);
            places.push((join(&dir, &name.bytes), placed));
        }
        for (path, placed) in places {
            match binding {
                Some(binding) => {
                    let binding = self.mount.uncover(&name, binding, self.scope()).await?;
                    // An import is no change that the buffer's source lacks.
                    let at =
                        if binding.stamp == 0 && self.buffer.is_some() { Stamp::MAX } else { at };
                    rebind(ledger, &path, binding, placed, at).await?
                }
                None => unbind(ledger, &path, at, true).await?,
            }
        }
        Ok(())
    }
}

async fn find_anchor(mount: &Mount, path: &[u8]) -> Result<(Vec<u8>, Anchor)> {
    let is_absent = |error: &Error| matches!(error.errno, Errno::ENOENT | Errno::ENOTDIR);
    let top = match real_path(mount, path).await {
        // With a node down, the names that are left are still worth having.
        Err(error) if is_absent(&error) || error.errno == Errno::EIO => path.into(),
        top => top?,
    };
    let anchor = match (split(&top), top.is_empty()) {
        (_, true) => Anchor::Root,
        ((dir, name), _) => match mount.resolve(dir).await {
            Err(error) if is_absent(&error) => Anchor::Nowhere,
            dir => Anchor::Name(Name::new(dir?.ino, name)),
        },
    };
    Ok((top, anchor))
}

/// Replays a name's creation, or both halves of a rename at once, so that no cut falls between.
async fn rebind(
    ledger: &mut Ledger,
    path: &[u8],
    binding: Binding,
    parent_placed: Stamp,
    at: Stamp,
) -> Result<()> {
    let is_same =
        |want: &Want| (want.binding.ino, want.binding.link) == (binding.ino, binding.link);
    if ledger.row(path).await?.want.as_ref().is_some_and(is_same) {
        return Ok(());
    }
    unbind(ledger, path, at, false).await?;
    let mut origin = None;
    for old in ledger.wanted_paths(binding.ino).await? {
        let want = ledger.row(&old).await?.want.filter(|want| binding.renamed && is_same(want));
        origin = origin.or(want.filter(|_| !is_within(path, &old)).map(|want| (old, want)));
    }
    let Some((old, moved)) = origin else {
        let has_content = binding.renamed || in_dataset(binding.ino);
        return ledger.bind(path, binding, parent_placed, at, has_content).await;
    };
    let placed = binding.stamp.max(parent_placed);
    ledger.change(path, at, |want, _| *want = Some(Want { binding, placed, ..moved })).await?;
    let mut rows = rows_below(&old);
    while let Some(page) = ledger.tables.page(&mut rows).await? {
        for (child, moved) in page.into_iter().filter_map(|(child, row)| Some((child, row.want?))) {
            let moved = Want { placed: placed.max(moved.binding.stamp), ..moved };
            ledger
                .change(&join(path, below(&child, &old)), at, |want, _| *want = Some(moved))
                .await?;
        }
    }
    unbind(ledger, &old, at, false).await
}

/// Takes a path, and all below it, out of the job's tree.
async fn unbind(ledger: &mut Ledger, path: &[u8], at: Stamp, is_unlink: bool) -> Result<()> {
    let vacate = async |ledger: &mut Ledger, path: &[u8], is_unlink| {
        ledger
            .change(path, at, |want, pending| {
                (*want, pending.vacated) = (None, Some((at, is_unlink)))
            })
            .await
    };
    let Some(want) = ledger.row(path).await?.want else { return Ok(()) };
    vacate(ledger, path, is_unlink).await?;
    let mut rows = rows_below(path);
    while want.binding.is_directory()
        && let Some(page) = ledger.tables.page(&mut rows).await?
    {
        for (child, _) in page.iter().filter(|(_, row)| row.want.is_some()) {
            vacate(ledger, child, false).await?;
        }
    }
    Ok(())
}
