//! Gives the drafts of a whole cut their names, one after the other in the job's order.
//!
//! A folder that is new to the destination, or that the job has renamed into place, is built in
//! the area and gets its name in one step. S3 has no such step, so there only the order holds.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};

use mayfly_protocol::Kind;

use super::destination::Destination;
use super::export::Draft;
use super::ledger::{Mark, Note, PLACED, Ready, Row, STEPS, Step, path_of_step};
use super::tables::Cursor;
use super::{Mode, Setback, WriteBack, posix};
use crate::clock::Stamp;
use crate::error::{Error, Result};
use crate::staging::inside::is_within;
use crate::staging::outside::{
    Bucket, Directory, Folder, below, hidden_name, is_transient, join, split,
};

const BATCH_STEPS: usize = 128;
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
            if row.changes_kind() {
                self.clear_the_way(destination, &path).await?;
            }
            if row.ready().is_some_and(Ready::replaces) {
                self.withdraw_markers(destination, &path, &row, &mut markers).await?;
            }
            touched.add(&destination.top, &path).await.map_err(|it| self.setback(&path, it))?;
            if let Some(&Step::Directory { mode: bits }) = row.step()
                && let (Folder::Posix(top), Ok(area)) = (&destination.top, &destination.area)
                && self.goes_whole(top, &path, &row, steps.clone()).await?
            {
                self.publish_whole(destination, (top, area), &path, bits, &mut steps, mode).await?;
                continue;
            }
            // Files go with this step unless a marker may have to be withdrawn before them.
            let (folder, mut batch) = (split(&path).0.to_vec(), vec![(path, row)]);
            let is_unguarded = |path: &[u8]| {
                split(path).0 == folder && markers.get(&folder).is_some_and(Vec::is_empty)
            };
            let follows = |path: &[u8], row: &Row| {
                !row.changes_kind()
                    && row.ready().is_some_and(|it| !it.replaces() || is_unguarded(path))
            };
            batch.extend(self.next_steps(&mut steps, follows)?);
            let results =
                take_steps(&destination.top, steps_of(&batch, |it| destination.target(it))).await;
            for ((path, row), placed) in batch.iter().zip(results) {
                match (self.check_placed(path, placed)?, row.ready()) {
                    (Some(mark), Some(ready)) => {
                        self.arrive(destination, path, ready, mark, mode).await?
                    }
                    (Some(_), None) => self.record_directory(path)?,
                    (None, _) => {}
                }
                touched.add(&destination.top, path).await.map_err(|it| self.setback(path, it))?;
            }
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

    /// A batch of the next steps, as far as they are `wanted`.
    fn next_steps(
        &self,
        steps: &mut Cursor<()>,
        wanted: impl Fn(&[u8], &Row) -> bool,
    ) -> Result<Vec<(Vec<u8>, Row)>> {
        let (mut ahead, mut batch) = (steps.clone(), Vec::new());
        while batch.len() < BATCH_STEPS
            && let Some(step) = self.next_step(&mut ahead)?.filter(|(path, row)| wanted(path, row))
        {
            batch.push(step);
            steps.clone_from(&ahead);
        }
        Ok(batch)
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
            // Somebody has cleared the draft away, or changed the log that it follows.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                self.ledger.update(path, |row| {
                    if row.ready().is_some_and(|ready| ready.draft.follows.is_some()) {
                        row.have = None;
                    }
                    row.pending.as_mut()?.step.take()
                })?;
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
        let next = self.next_step(&mut steps.clone())?.filter(|(next, _)| is_within(next, path));
        if path.is_empty() || !self.swaps_folders || next.is_none() {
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
        while let Some((_, row)) =
            self.next_step(&mut steps)?.filter(|(next, _)| is_within(next, path))
        {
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
            let made = place(&destination.top, Step::Directory { mode: bits }, built).await;
            made.map_err(|error| self.setback(folder, error))?;
            while let batch @ [_, ..] =
                &self.next_steps(steps, |path, _| is_within(path, folder))?[..]
            {
                let targets = steps_of(batch, |path| join(built, below(path, folder)));
                for ((path, _), placed) in
                    batch.iter().zip(take_steps(&destination.top, targets).await)
                {
                    if let Some(mark) = self.check_placed(path, placed)? {
                        self.ledger.tables.set(&PLACED, path, Some(&mark));
                        count += 1;
                    }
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
        for taken in 0..count {
            let Some((path, row)) = self.next_step(&mut again)? else { break };
            let mark = self.ledger.tables.get(&PLACED, &path)?.unwrap_or_default();
            self.ledger.tables.set(&PLACED, &path, None);
            match row.ready() {
                _ if swapped.is_err() => self.ledger.reconsider(&path)?,
                Some(ready) => self.arrive(destination, &path, ready, mark, mode).await?,
                None => self.record_directory(&path)?,
            }
            if taken % BATCH_STEPS == 0 {
                self.ledger.tables.pause().await;
            }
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
}

/// Takes the steps in turn, each at its target, up to the first that fails and may be tried again.
/// One thread does them all, so that they follow each other closely.
async fn take_steps(top: &Folder, steps: Vec<(Step, Vec<u8>)>) -> Vec<io::Result<Mark>> {
    let mut results = Vec::new();
    let has_failed = |results: &[io::Result<Mark>]| matches!(results.last(), Some(Err(it)) if !posix::is_refusal(it));
    match top {
        Folder::Posix(top) => {
            let take = move |top: &Directory, _: &[u8]| {
                for (step, target) in steps {
                    if !has_failed(&results) {
                        results.push(take_step(top, step, &target));
                    }
                }
                results
            };
            top.with(b"", take).await
        }
        Folder::S3(bucket, _) => {
            for (step, target) in steps {
                if !has_failed(&results) {
                    results.push(take_step_in_s3(bucket, step, &target).await);
                }
            }
            results
        }
    }
}

fn take_step(top: &Directory, step: Step, target: &[u8]) -> io::Result<Mark> {
    match step {
        Step::File(ready) => match (&ready.draft, ready.name(target)) {
            (Draft { path, follows: Some(mark), .. }, name) => {
                posix::append(top, path, &name, *mark)
            }
            (Draft { path, shared, .. }, name) => posix::place(top, path, *shared, &name),
        },
        Step::Directory { mode } if !target.is_empty() => {
            let (parent, name) = split(target);
            posix::make_folders(top, parent)?.make_directory(name, mode).map(|_| Mark::default())
        }
        _ => Ok(Mark::default()),
    }
}

async fn take_step_in_s3(bucket: &Bucket, step: Step, target: &[u8]) -> io::Result<Mark> {
    let Step::File(ready) = step else { return Ok(Mark::default()) };
    let (name, Ready { draft, exported, .. }) = (ready.name(target), *ready);
    match draft.upload {
        Some((upload, receipts)) => bucket.complete(&name, &upload, receipts).await?,
        None if draft.path != name => bucket.copy(&draft.path, &name).await?,
        None => {}
    }
    Ok(Mark { size: exported.size, mtime_ns: exported.mtime_ns, inode: 0 })
}

/// Takes one step at `target`.
pub(super) async fn place(top: &Folder, step: Step, target: &[u8]) -> io::Result<Mark> {
    take_steps(top, vec![(step, target.into())]).await.remove(0)
}

/// The step of each row, with its target.
fn steps_of(rows: &[(Vec<u8>, Row)], target: impl Fn(&[u8]) -> Vec<u8>) -> Vec<(Step, Vec<u8>)> {
    rows.iter().filter_map(|(path, row)| Some((row.step()?.clone(), target(path)))).collect()
}
