//! Removes from the destination the old names of what the job has renamed, and if that is wanted
//! what it has deleted. A file goes only while it is still the one that this job knows there.

use std::collections::HashSet;
use std::io;

use mayfly_base::{Error, Result};

use super::stubs;
use crate::external::{Dir, hidden_name};
use crate::paths::{join, split};
use crate::writeback::attempt::AttemptError;
use crate::writeback::destination::{Destination, Known, Touched, posix, remove_if_ours};
use crate::writeback::ledger::{Cursor, Have, Ledger, Row, STEPS, path_of_step, rows_below};
use crate::writeback::names::unfinished_name;

/// A larger directory is removed file by file, and keeps its old files when it is swapped.
const KNOWN_MAX: usize = 1 << 15;

#[derive(PartialEq)]
enum Fate {
    Goes,
    Stays,
    /// It has been renamed, and is not yet saved under its new name.
    Waits,
}

pub(crate) struct Remover<'a> {
    pub ledger: &'a mut Ledger,
    pub destination: &'a Destination,
    /// What the job has deleted goes too, and not only the old names of what it has renamed.
    pub deletes: bool,
}

impl Remover<'_> {
    /// `deferred` keeps the old names of renamed files that are not yet saved under their new ones.
    pub(crate) async fn run(&mut self, deferred: &mut Vec<Vec<u8>>) -> Result<(), AttemptError> {
        let (mut touched, mut tried) = (Touched::default(), HashSet::new());
        let mut paths = std::mem::take(deferred);
        let mut steps = Cursor::all(&STEPS);
        loop {
            for path in paths {
                let row = self.ledger.row(&path).await?;
                if row.want.is_some() || row.saved().is_none() {
                    continue;
                }
                let fate = self.fate(&row).await?;
                if fate == Fate::Goes {
                    self.destination.coordinator.job.check_standing().await?;
                    let dir = self.unwanted_dir(&path).await?.filter(|it| tried.insert(it.clone()));
                    let gone = match dir {
                        Some(dir) if self.discard(&dir).await? => dir,
                        _ => self.remove_saved(&path).await.map(|()| path.clone())?,
                    };
                    touched
                        .add(&self.destination.top, &gone)
                        .await
                        .map_err(|it| self.ledger.error_at(&path, it))?;
                }
                self.ledger.update(&path, |row| row.pending = None).await?;
                deferred.extend((fate == Fate::Waits).then_some(path));
            }
            let Some(page) = self.ledger.tables.page(&mut steps).await? else { break };
            paths = page.iter().map(|(key, ())| path_of_step(key).to_vec()).collect();
        }
        touched.sync(&self.destination.top).await.map_err(|error| self.ledger.error_at(b"", error))
    }

    async fn fate(&self, row: &Row) -> Result<Fate> {
        let Some(Have { binding, .. }) = row.saved() else { return Ok(Fate::Goes) };
        for path in self.ledger.wanted_paths(binding.ino).await? {
            let new = self.ledger.row(&path).await?;
            if new.want.is_some_and(|want| want.binding.link == binding.link) {
                let mut copies = new.have.iter().chain(&new.beside);
                let is_saved = copies.any(|have| have.binding.link == binding.link);
                let is_whole = |row: &Row| row.have.as_ref().is_some_and(|have| have.whole);
                // The only whole copy does not give way to an unfinished one.
                let waits = !is_saved || is_whole(row) && !is_whole(&new);
                return Ok(if waits { Fate::Waits } else { Fate::Goes });
            }
        }
        Ok(if self.deletes { Fate::Goes } else { Fate::Stays })
    }

    /// The highest directory at or above `path` that the job no longer has, short of the top.
    async fn unwanted_dir(&self, mut path: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        while !path.is_empty() {
            let row = self.ledger.row(path).await?;
            if row.want.is_some() {
                break;
            }
            found =
                row.have.filter(|it| it.binding.is_directory()).map(|_| path.to_vec()).or(found);
            path = split(path).0;
        }
        Ok(found)
    }

    /// What this job has saved below a directory and no longer has there.
    pub(super) async fn unwanted_below(&self, dir: &[u8]) -> Result<Known> {
        let mut known = Known::new();
        for (path, row) in self.ledger.tables.read(&mut rows_below(dir), KNOWN_MAX).await? {
            if row.want.is_none() {
                known.extend(row.beside.map(|have| (unfinished_name(&path), Some(have.file_id))));
                known.extend(row.have.map(|have| (path, have.id_of_file())));
            }
        }
        Ok(known)
    }

    /// Takes a directory away in one step, if all that is in it is to go.
    async fn discard(&mut self, dir: &[u8]) -> Result<bool> {
        let (Dir::Posix(top), Ok(area)) = (&self.destination.top, &self.destination.area) else {
            return Ok(false);
        };
        let rows = self.ledger.tables.read(&mut rows_below(dir), KNOWN_MAX).await?;
        for row in rows.iter().map(|(_, row)| row).chain([&self.ledger.row(dir).await?]) {
            if self.fate(row).await? != Fate::Goes {
                return Ok(false);
            }
        }
        stubs::free_below(self.ledger, self.destination, dir).await?;
        let known = self.unwanted_below(dir).await?;
        let trash = join(area, hidden_name().map_err(Error::io)?.as_bytes());
        if top.with(dir, move |top, path| posix::discard(top, path, &known, &trash)).await.is_err()
        {
            return Ok(false);
        }
        for (path, _) in &rows {
            self.ledger.forget_saved(path).await?;
        }
        self.ledger.forget_saved(dir).await.map(|()| true)
    }

    /// Removes what this job has saved under a name that it has since given to the other kind.
    pub(super) async fn clear_the_way(&mut self, path: &[u8]) -> Result<(), AttemptError> {
        let row = self.ledger.row(path).await?;
        if row.have.as_ref().is_some_and(|have| have.binding.is_directory()) {
            let rows = self.ledger.tables.read(&mut rows_below(path), KNOWN_MAX).await?;
            for (child, row) in rows.into_iter().rev() {
                // If it was renamed, its draft is made.
                if self.fate(&row).await? != Fate::Stays {
                    self.remove_saved(&child).await?;
                }
            }
        }
        self.remove_saved(path).await
    }

    pub(super) async fn remove_saved(&mut self, path: &[u8]) -> Result<(), AttemptError> {
        stubs::free(self.ledger, self.destination, path, path).await?;
        let (Row { have, beside, .. }, target) =
            (self.ledger.row(path).await?, self.destination.target(path));
        let beside = beside.map(|have| (unfinished_name(&target), have));
        for (target, have) in beside.into_iter().chain(have.map(|have| (target, have))) {
            if !target.is_empty() {
                remove_if_ours(&self.destination.top, &target, have.id_of_file()).await.map_err(
                    |error| {
                        let reason = format!("its old copy cannot be removed: {error}");
                        self.ledger.error_at(path, io::Error::new(error.kind(), reason))
                    },
                )?;
            }
        }
        Ok(self.ledger.forget_saved(path).await?)
    }
}
