//! Gives the drafts of a whole cut their names, one after the other in the job's order.
//!
//! A directory that is new to the destination, or that the job has renamed into place, is built in
//! the area and gets its name in one step. S3 has no such step, so there only the order holds.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use mayfly_base::clock::Stamp;
use mayfly_base::{Error, Result};
use mayfly_protocol::Kind;

use super::removals::Remover;
use super::steps::{take_one_step, take_steps};
use super::{arrivals, stubs};
use crate::external::{Dir, PosixDir, hidden_name, is_transient};
use crate::paths::{below, is_within, join, split};
use crate::writeback::attempt::{AttemptError, Mode, Stats};
use crate::writeback::destination::{Destination, Touched, posix};
use crate::writeback::ledger::{Cursor, Ledger, Note, PLACED, Ready, Row, STEPS, Step};
use crate::writeback::task::FileId;

const BATCH_STEPS: usize = 128;
/// A file up to this size that the job has deleted and made again is taken for a marker.
const MARKER_BYTES_MAX: u64 = 1 << 20;
const MARKERS_MAX: usize = 4096;

/// By directory: the markers that the job has deleted and not yet made again, and when.
type Markers = BTreeMap<Vec<u8>, Vec<(Stamp, Vec<u8>)>>;

pub(crate) struct Publisher<'a> {
    pub ledger: &'a mut Ledger,
    pub destination: &'a Destination,
    pub stats: &'a Stats,
    pub mode: Mode,
    /// As in [`Remover`].
    pub deletes: bool,
    /// Until one fails, a directory gets its name in one step.
    pub swaps_dirs: &'a mut bool,
}

impl Publisher<'_> {
    pub(crate) async fn run(&mut self) -> Result<(), AttemptError> {
        let (mut steps, mut touched) = (Cursor::all(&STEPS), Touched::default());
        let mut markers = Markers::new();
        while let Some((path, row)) = self.ledger.next_step(&mut steps).await? {
            self.destination.coordinator.job.check_standing().await?;
            if row.changes_kind() {
                self.remover().clear_the_way(&path).await?;
            }
            if row.ready().is_some_and(Ready::replaces) {
                self.withdraw_markers(&path, &row, &mut markers).await?;
            }
            touched
                .add(&self.destination.top, &path)
                .await
                .map_err(|it| self.ledger.error_at(&path, it))?;
            if let Some(&Step::Directory { mode: bits }) = row.step()
                && let (Dir::Posix(top), Ok(area)) = (&self.destination.top, &self.destination.area)
                && self.goes_whole(top, &path, &row, steps.clone()).await?
            {
                self.publish_whole((top, area), &path, bits, &mut steps).await?;
                continue;
            }
            // Files go with this step unless a marker may have to be withdrawn before them.
            let (dir, mut batch) = (split(&path).0.to_vec(), vec![(path, row)]);
            let is_unguarded =
                |path: &[u8]| split(path).0 == dir && markers.get(&dir).is_some_and(Vec::is_empty);
            let follows = |path: &[u8], row: &Row| {
                !row.changes_kind()
                    && row.ready().is_some_and(|it| !it.replaces() || is_unguarded(path))
            };
            batch.extend(self.next_steps(&mut steps, follows).await?);
            let needed = stubs::needed_among(self.destination, &batch).await?;
            // An earlier step may make the copy to which a stub moves.
            for part in batch.chunk_by(|_, (next, _)| !needed.contains(next)) {
                if needed.contains(&part[0].0) {
                    stubs::free(self.ledger, self.destination, &part[0].0, &part[0].0).await?;
                }
                self.publish(part, &mut touched).await?;
            }
            self.ledger.tables.pause().await;
        }
        touched.sync(&self.destination.top).await.map_err(|error| self.ledger.error_at(b"", error))
    }

    async fn publish(
        &mut self,
        batch: &[(Vec<u8>, Row)],
        touched: &mut Touched,
    ) -> Result<(), AttemptError> {
        let top = &self.destination.top;
        let results = take_steps(top, steps_of(batch, |it| self.destination.target(it))).await;
        for ((path, row), placed) in batch.iter().zip(results) {
            match (self.check_placed(path, placed).await?, row.ready()) {
                (Some(file_id), Some(ready)) => self.arrive(path, ready, file_id).await?,
                (Some(_), None) => self.ledger.record_directory(path).await?,
                (None, _) => {}
            }
            touched.add(top, path).await.map_err(|it| self.ledger.error_at(path, it))?;
        }
        Ok(())
    }

    fn remover(&mut self) -> Remover<'_> {
        Remover { ledger: self.ledger, destination: self.destination, deletes: self.deletes }
    }

    async fn arrive(&mut self, path: &[u8], ready: &Ready, file_id: FileId) -> Result<()> {
        let Publisher { destination, stats, mode, .. } = *self;
        arrivals::arrive(self.ledger, destination, stats, path, ready, file_id, mode).await
    }

    /// A batch of the next steps, as far as they are `wanted`.
    async fn next_steps(
        &self,
        steps: &mut Cursor<()>,
        wanted: impl Fn(&[u8], &Row) -> bool,
    ) -> Result<Vec<(Vec<u8>, Row)>> {
        let (mut ahead, mut batch) = (steps.clone(), Vec::new());
        while batch.len() < BATCH_STEPS
            && let Some(step) =
                self.ledger.next_step(&mut ahead).await?.filter(|(path, row)| wanted(path, row))
        {
            batch.push(step);
            steps.clone_from(&ahead);
        }
        Ok(batch)
    }

    /// `None` if the destination can never hold the name, which holds nothing back.
    async fn check_placed<T>(
        &mut self,
        path: &[u8],
        placed: io::Result<T>,
    ) -> Result<Option<T>, AttemptError> {
        match placed {
            Ok(placed) => Ok(Some(placed)),
            Err(error) if posix::is_refusal(&error) => {
                self.ledger.reconsider(path).await?;
                self.ledger.note(path, Note::Refused(error.to_string())).await?;
                Ok(None)
            }
            // Somebody has cleared the draft away, or changed the log that it follows.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                self.ledger
                    .update(path, |row| {
                        if row.ready().is_some_and(|ready| ready.draft.follows.is_some()) {
                            row.have = None;
                        }
                        row.pending.as_mut()?.step.take()
                    })
                    .await?;
                Err(AttemptError::failed(self.ledger.failure(path, error), true))
            }
            Err(error) => Err(self.ledger.error_at(path, error)),
        }
    }

    async fn goes_whole(
        &self,
        top: &PosixDir,
        path: &[u8],
        row: &Row,
        mut steps: Cursor<()>,
    ) -> Result<bool, AttemptError> {
        let next = self
            .ledger
            .next_step(&mut steps.clone())
            .await?
            .filter(|(next, _)| is_within(next, path));
        if path.is_empty() || !*self.swaps_dirs || next.is_none() {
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
            self.ledger.next_step(&mut steps).await?.filter(|(next, _)| is_within(next, path))
        {
            if row.ready().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the step of a directory together with those in it that follow at once.
    async fn publish_whole(
        &mut self,
        (top, area): (&PosixDir, &[u8]),
        dir: &[u8],
        bits: u32,
        steps: &mut Cursor<()>,
    ) -> Result<(), AttemptError> {
        stubs::free_below(self.ledger, self.destination, dir).await?;
        let built = &join(area, hidden_name().map_err(Error::io)?.as_bytes());
        let (mut again, mut count) = (steps.clone(), 0);
        let swapped = async {
            let made =
                take_one_step(&self.destination.top, Step::Directory { mode: bits }, built).await;
            made.map_err(|error| self.ledger.error_at(dir, error))?;
            while let batch @ [_, ..] =
                &self.next_steps(steps, |path, _| is_within(path, dir)).await?[..]
            {
                let targets = steps_of(batch, |path| join(built, below(path, dir)));
                for ((path, _), placed) in
                    batch.iter().zip(take_steps(&self.destination.top, targets).await)
                {
                    if let Some(file_id) = self.check_placed(path, placed).await? {
                        self.ledger.tables.set(&PLACED, path, Some(&file_id));
                        count += 1;
                    }
                }
                self.ledger.tables.pause().await;
            }
            let (dropped, built) = (self.remover().unwanted_below(dir).await?, built.to_vec());
            let swap = move |top: &PosixDir, path: &[u8]| {
                posix::swap(top, &built, path, &dropped).map(|()| dropped)
            };
            top.with(dir, swap).await.map_err(|error| {
                // The next attempt merges the directory into the one that is there.
                *self.swaps_dirs &= is_transient(&error);
                AttemptError::failed(self.ledger.failure(dir, error), true)
            })
        }
        .await;
        if let Ok(dropped) = &swapped {
            self.ledger.record_directory(dir).await?;
            for path in dropped.keys() {
                self.ledger.forget_saved(path).await?;
            }
        }
        for taken in 0..count {
            let Some((path, row)) = self.ledger.next_step(&mut again).await? else { break };
            let file_id = self.ledger.tables.get(&PLACED, &path).await?.unwrap_or_default();
            self.ledger.tables.set(&PLACED, &path, None);
            match row.ready() {
                _ if swapped.is_err() => self.ledger.reconsider(&path).await?,
                Some(ready) => self.arrive(&path, ready, file_id).await?,
                None => self.ledger.record_directory(&path).await?,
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
        path: &[u8],
        row: &Row,
        markers: &mut Markers,
    ) -> Result<(), AttemptError> {
        let dir = split(path).0;
        if !markers.contains_key(dir) {
            let mut found = Vec::new();
            for other in self.ledger.replacements_in(dir, MARKERS_MAX).await? {
                let Row { have, pending, .. } = self.ledger.row(&other).await?;
                if let Some((at, true)) = pending.and_then(|pending| pending.vacated)
                    && have.is_some_and(|have| have.file_id.size <= MARKER_BYTES_MAX)
                {
                    found.push((at, other));
                }
            }
            if markers.len() >= MARKERS_MAX {
                markers.clear();
            }
            markers.insert(dir.into(), found);
        }
        let now = row.ready().map_or(0, |ready| ready.task.facts.history.changed);
        let waiting = markers.get_mut(dir).into_iter();
        let due: Vec<_> = waiting.flat_map(|it| it.extract_if(.., |(at, _)| *at < now)).collect();
        for (_, marker) in due.into_iter().filter(|(_, marker)| marker != path) {
            if self.ledger.row(&marker).await?.ready().is_some() {
                self.remover().remove_saved(&marker).await?;
            }
        }
        Ok(())
    }
}

/// The step of each row, with its target.
fn steps_of(rows: &[(Vec<u8>, Row)], target: impl Fn(&[u8]) -> Vec<u8>) -> Vec<(Step, Vec<u8>)> {
    rows.iter().filter_map(|(path, row)| Some((row.step()?.clone(), target(path)))).collect()
}
