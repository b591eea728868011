//! Gives the drafts of a whole cut their names, one after the other in the job's order.
//!
//! A folder that is new to the destination, or that the job has renamed into place, is built in
//! the area and gets its name in one step. S3 has no such step, so there only the order holds.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};

use mayfly_protocol::Kind;

use super::area::{WAITING, unfinished_name};
use super::destination::Destination;
use super::export::{Draft, Exported, Order, State, version_of};
use super::ledger::{Have, Mark, Note, PLACED, Ready, Row, STEPS, Step, path_of_step};
use super::tables::Cursor;
use super::{Mode, Setback, WriteBack, posix};
use crate::clock::Stamp;
use crate::error::{Error, Result};
use crate::staging::inside::is_within;
use crate::staging::outside::{Directory, Folder, below, hidden_name, is_transient, join, split};
use crate::staging::{Totals, printable};

const TOUCHED_MAX: usize = 1024;
/// A file up to this size that the job has deleted and made again is taken for a marker.
const MARKER_BYTES_MAX: u64 = 1 << 20;
const MARKERS_MAX: usize = 4096;

/// The folders whose names have changed since they were last synced.
#[derive(Default)]
pub(super) struct Touched(BTreeSet<Vec<u8>>);

impl Touched {
    pub(super) async fn add(&mut self, top: &Folder, path: &[u8]) -> io::Result<()> {
        self.0.insert(split(path).0.into());
        if self.0.len() > TOUCHED_MAX { self.sync(top).await } else { Ok(()) }
    }

    pub(super) async fn sync(&mut self, top: &Folder) -> io::Result<()> {
        let (folders, Folder::Posix(top)) = (std::mem::take(&mut self.0), top) else {
            return Ok(());
        };
        let sync = async |path: Vec<u8>| match top
            .with(&path, |top, path| top.descend(path)?.sync())
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound || posix::is_obstacle(&error) => {
                Ok(())
            }
            synced => synced,
        };
        futures::future::join_all(folders.into_iter().map(sync)).await.into_iter().collect()
    }
}

/// By folder: the markers that the job has deleted and not yet made again, and when.
type Markers = BTreeMap<Vec<u8>, Vec<(Stamp, Vec<u8>)>>;

impl WriteBack {
    pub(super) async fn publish(
        &mut self,
        destination: &Destination,
        mode: Mode,
    ) -> Result<(), Setback> {
        let (mut steps, mut touched) = (Cursor::all(&STEPS), Touched::default());
        let mut markers = Markers::new();
        while let Some((path, row)) = self.next_step(&mut steps)? {
            let target = destination.target(&path);
            if row.changes_kind() {
                self.clear_the_way(destination, &path).await?;
            }
            match row.step() {
                Some(Step::File(ready)) => {
                    if ready.replaces() {
                        self.withdraw_markers(destination, &path, &row, &mut markers).await?;
                    }
                    let placed = place(&destination.top, ready, &target).await;
                    if let Some(mark) = self.check_placed(&path, placed)? {
                        self.arrive(destination, &path, ready, mark, mode).await?;
                    }
                }
                Some(&Step::Directory { mode: bits }) => {
                    if let (Folder::Posix(top), Ok(area)) = (&destination.top, &destination.area)
                        && self.goes_whole(top, &path, &row, steps.clone()).await?
                    {
                        self.publish_whole(destination, (top, area), &path, bits, &mut steps, mode)
                            .await?;
                    } else {
                        let made = make_directory(&destination.top, &path, bits).await;
                        if self.check_placed(&path, made)?.is_some() {
                            self.record_directory(&path)?;
                        }
                    }
                }
                Some(Step::Remove) | None => {}
            }
            touched.add(&destination.top, &target).await.map_err(|it| self.setback(&path, it))?;
            self.ledger.tables.pause().await;
        }
        touched.sync(&destination.top).await.map_err(|error| self.setback(b"", error))
    }

    /// The next step that is no removal.
    pub(super) fn next_step(&self, steps: &mut Cursor<()>) -> Result<Option<(Vec<u8>, Row)>> {
        while let Some((key, ())) = self.ledger.tables.read(steps, 1)?.pop() {
            let row = self.ledger.row(path_of_step(&key))?;
            if !matches!(row.step(), Some(Step::Remove)) {
                return Ok(Some((path_of_step(&key).into(), row)));
            }
        }
        Ok(None)
    }

    /// The next step, if it lies within `folder`. Otherwise `steps` stays where it is.
    fn next_step_in(
        &self,
        folder: &[u8],
        steps: &mut Cursor<()>,
    ) -> Result<Option<(Vec<u8>, Row)>> {
        let mut ahead = steps.clone();
        let step = self.next_step(&mut ahead)?.filter(|(path, _)| is_within(path, folder));
        if step.is_some() {
            *steps = ahead;
        }
        Ok(step)
    }

    /// `None` if the destination can never hold the name, which holds nothing back.
    fn check_placed<T>(
        &mut self,
        path: &[u8],
        placed: io::Result<T>,
    ) -> Result<Option<T>, Setback> {
        match placed {
            Ok(placed) => Ok(Some(placed)),
            Err(error) if posix::is_refusal(&error) => {
                self.ledger.reconsider(path)?;
                self.note(path, Note::Refused(error.to_string()))?;
                Ok(None)
            }
            // Somebody has cleared the draft away.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                self.ledger.update(path, |row| row.pending.as_mut()?.step.take())?;
                Err(Setback::failed(self.failure(path, error), true))
            }
            Err(error) => Err(self.setback(path, error)),
        }
    }

    async fn goes_whole(
        &self,
        top: &Directory,
        path: &[u8],
        row: &Row,
        mut steps: Cursor<()>,
    ) -> Result<bool, Setback> {
        if path.is_empty()
            || !self.swaps_folders
            || self.next_step_in(path, &mut steps.clone())?.is_none()
        {
            return Ok(false);
        }
        let Ok(there) = top.with(path, posix::stat).await else { return Ok(false) };
        let is_swapped = row.want.is_some_and(|want| {
            want.binding.renamed
                && row.have.as_ref().is_none_or(|have| have.binding != want.binding)
        });
        match there.map(|stat| stat.kind()) {
            None => return Ok(true),
            Some(Kind::Directory) if is_swapped => {}
            Some(_) => return Ok(false),
        }
        while let Some((_, row)) = self.next_step_in(path, &mut steps)? {
            if row.ready().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the step of a folder together with those in it that follow at once.
    async fn publish_whole(
        &mut self,
        destination: &Destination,
        (top, area): (&Directory, &[u8]),
        folder: &[u8],
        bits: u32,
        steps: &mut Cursor<()>,
        mode: Mode,
    ) -> Result<(), Setback> {
        let built = &join(area, hidden_name().map_err(Error::io)?.as_bytes());
        let (mut again, mut count) = (steps.clone(), 0);
        let swapped = async {
            make_directory(&destination.top, built, bits)
                .await
                .map_err(|it| self.setback(folder, it))?;
            while let Some((path, row)) = self.next_step_in(folder, steps)? {
                let target = join(built, below(&path, folder));
                let placed = match row.step() {
                    Some(Step::File(ready)) => place(&destination.top, ready, &target).await,
                    Some(&Step::Directory { mode }) => {
                        make_directory(&destination.top, &target, mode)
                            .await
                            .map(|()| Mark::default())
                    }
                    _ => continue,
                };
                if let Some(mark) = self.check_placed(&path, placed)? {
                    self.ledger.tables.set(&PLACED, &path, Some(&mark));
                    count += 1;
                }
                self.ledger.tables.pause().await;
            }
            let (dropped, built) = (self.unwanted_below(folder)?, built.to_vec());
            let swap = move |top: &Directory, path: &[u8]| {
                posix::swap(top, &built, path, &dropped).map(|()| dropped)
            };
            top.with(folder, swap).await.map_err(|error| {
                // The next attempt merges the folder into the one that is there.
                self.swaps_folders &= is_transient(&error);
                Setback::failed(self.failure(folder, error), true)
            })
        }
        .await;
        if let Ok(dropped) = &swapped {
            self.record_directory(folder)?;
            dropped.keys().try_for_each(|path| self.forget_saved(path))?;
        }
        for _ in 0..count {
            let Some((path, row)) = self.next_step(&mut again)? else { break };
            let mark = self.ledger.tables.get(&PLACED, &path)?.unwrap_or_default();
            self.ledger.tables.set(&PLACED, &path, None);
            match row.ready() {
                _ if swapped.is_err() => self.ledger.reconsider(&path)?,
                Some(ready) => self.arrive(destination, &path, ready, mark, mode).await?,
                None => self.record_directory(&path)?,
            }
            self.ledger.tables.pause().await;
        }
        if swapped.is_err() {
            _ = top
                .with(built, |top, path| {
                    posix::remove_tree(&top.descend(split(path).0)?, split(path).1)
                })
                .await;
        }
        swapped.map(drop)
    }

    /// Before a file is replaced, removes what the job had deleted beside it by then and has made
    /// again since, so that an old marker does not vouch for a mix of old and new files.
    async fn withdraw_markers(
        &mut self,
        destination: &Destination,
        path: &[u8],
        row: &Row,
        markers: &mut Markers,
    ) -> Result<(), Setback> {
        let folder = split(path).0;
        if !markers.contains_key(folder) {
            let mut found = Vec::new();
            for other in self.ledger.replacements_in(folder, MARKERS_MAX)? {
                let Row { have, pending, .. } = self.ledger.row(&other)?;
                if let Some((at, true)) = pending.and_then(|pending| pending.vacated)
                    && have.is_some_and(|have| have.mark.size <= MARKER_BYTES_MAX)
                {
                    found.push((at, other));
                }
            }
            if markers.len() >= MARKERS_MAX {
                markers.clear();
            }
            markers.insert(folder.into(), found);
        }
        let now = row.ready().map_or(0, |ready| ready.order.facts.history.changed);
        let waiting = markers.get_mut(folder).into_iter();
        let due: Vec<_> = waiting.flat_map(|it| it.extract_if(.., |(at, _)| *at < now)).collect();
        for (_, marker) in due.into_iter().filter(|(_, marker)| marker != path) {
            if self.ledger.row(&marker)?.ready().is_some() {
                self.remove_saved(destination, &marker).await?;
            }
        }
        Ok(())
    }

    /// Enters a file that has got its name, and removes what that makes useless.
    async fn arrive(
        &mut self,
        destination: &Destination,
        path: &[u8],
        Ready { order, draft, exported }: &Ready,
        mark: Mark,
        mode: Mode,
    ) -> Result<()> {
        let (row, target) = (self.ledger.row(path)?, destination.target(path));
        let earlier = if exported.beside { &row.beside } else { &row.have };
        if !order.is_renamed || order.facts.attr.links > 1 {
            self.outcome.copied += Totals::file(exported.size);
            let mut published = self.gauges.published.get();
            published += match earlier.as_ref().filter(|have| have.is_start_of(&order.facts)) {
                Some(have) => {
                    Totals { files: 0, bytes: exported.size.saturating_sub(have.mark.size) }
                }
                None => Totals::file(exported.size),
            };
            self.gauges.published.set(published);
        }
        self.record(path, order, exported, mark, mode)?;
        if let Some(beside) = row.beside.filter(|_| !exported.beside) {
            let name = unfinished_name(&target);
            if super::removals::remove(&destination.top, &name, Some(beside.mark)).await.is_ok() {
                self.ledger.update(path, |row| row.beside = None)?;
            }
        }
        if matches!(destination.top, Folder::S3(..)) && draft.upload.is_none() {
            self.ledger.spare(draft);
        }
        if destination.has_waiting {
            let name = if exported.beside { unfinished_name(&target) } else { target };
            let waiting = join(WAITING, &name);
            _ = match &destination.top {
                Folder::Posix(top) => top.with(&waiting, posix::remove_with_folders).await,
                Folder::S3(bucket, _) => bucket.remove(&waiting).await,
            };
        }
        Ok(())
    }

    /// Enters that the destination has a file, under its own name or beside that.
    pub(super) fn record(
        &mut self,
        path: &[u8],
        Order { facts, state, .. }: &Order,
        exported: &Exported,
        mark: Mark,
        mode: Mode,
    ) -> Result<()> {
        self.ledger.update(path, |row| {
            let Some(want) = row.want else { return };
            let have = Have {
                binding: want.binding,
                version: version_of(facts),
                rewrites: facts.history.rewrites,
                finished: facts.history.changed,
                whole: *state == State::Whole,
                mark,
                digest: exported.digest,
            };
            *if exported.beside { &mut row.beside } else { &mut row.have } = Some(have);
            // An open file is looked at until it is closed.
            row.pending = row.pending.take().filter(|_| *state == State::Open);
            row.pending
                .iter_mut()
                .for_each(|pending| (pending.step, pending.since) = (None, Stamp::MAX));
        })?;
        let name = if path.is_empty() { self.route.label.as_bytes() } else { path };
        let place = match exported.beside {
            true => format!("; it is saved as {}", printable(split(&unfinished_name(name)).1)),
            false => "; it is saved as it was left".into(),
        };
        let note = match state {
            State::Whole => return Ok(()),
            State::Open if mode != Mode::Last => return Ok(()),
            State::Open => Note::Unfinished(format!("it was still open for writing{place}")),
            State::Abandoned(_) => {
                Note::Unfinished(format!("its writer was killed, or could not append to it{place}"))
            }
            State::Accompanying => {
                Note::Unfinished(format!("it was saved together with an unfinished file{place}"))
            }
            State::Damaged(errno) => {
                Note::Damaged(format!("a write to it failed: {}{place}", Error::from(*errno)))
            }
        };
        self.note(path, note)
    }

    fn record_directory(&mut self, path: &[u8]) -> Result<()> {
        self.ledger.update(path, |row| {
            row.pending = None;
            row.have = row.want.map(|want| Have::of_directory(want.binding));
        })
    }
}

async fn make_directory(top: &Folder, path: &[u8], mode: u32) -> io::Result<()> {
    let (Folder::Posix(top), false) = (top, path.is_empty()) else { return Ok(()) };
    let make = move |top: &Directory, path: &[u8]| {
        let (parent, name) = split(path);
        posix::make_folders(top, parent)?.make_directory(name, mode).map(drop)
    };
    top.with(path, make).await
}

/// Gives a draft the name `target`, or the one beside that.
pub(super) async fn place(top: &Folder, ready: &Ready, target: &[u8]) -> io::Result<Mark> {
    let Ready { draft: Draft { path, upload, shared, .. }, exported, .. } = ready;
    let target = if exported.beside { unfinished_name(target) } else { target.into() };
    match (top, upload.clone(), *shared) {
        (Folder::Posix(top), _, shared) => {
            return top
                .with(path, move |top, draft| posix::place(top, draft, shared, &target))
                .await;
        }
        (Folder::S3(bucket, _), Some((upload, receipts)), _) => {
            bucket.complete(path, &upload, receipts).await?
        }
        (Folder::S3(bucket, _), None, _) if *path != target => bucket.copy(path, &target).await?,
        (Folder::S3(..), None, _) => {}
    }
    Ok(Mark { size: exported.size, mtime_ns: exported.mtime_ns, inode: 0 })
}
