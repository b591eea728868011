//! Removes from the destination the old names of what the job has renamed, and if that is wanted
//! what it has deleted. A file goes only while it is still the one that this job knows there.

use std::collections::HashSet;
use std::io;

use super::area::unfinished_name;
use super::destination::Destination;
use super::ledger::{Have, Mark, Row, STEPS, path_of_step, rows_below};
use super::posix::{self, Known};
use super::publish::Touched;
use super::tables::Cursor;
use super::{Setback, WriteBack};
use crate::error::{Error, Result};
use crate::staging::outside::{Folder, hidden_name, join, split};

/// A larger folder is removed file by file, and keeps its old files when it is swapped.
const KNOWN_MAX: usize = 1 << 15;

#[derive(PartialEq)]
enum Fate {
    Goes,
    Stays,
    /// It has been renamed, and is not yet saved under its new name.
    Waits,
}

impl WriteBack {
    pub(super) async fn follow_removals(
        &mut self,
        destination: &Destination,
    ) -> Result<(), Setback> {
        let (mut touched, mut tried) = (Touched::default(), HashSet::new());
        let mut paths = std::mem::take(&mut self.deferred_removals);
        let mut steps = Cursor::all(&STEPS);
        loop {
            for path in paths {
                let row = self.ledger.row(&path)?;
                if row.want.is_some() || row.saved().is_none() {
                    continue;
                }
                let fate = self.fate(&row)?;
                if fate == Fate::Goes {
                    let folder = self.unwanted_folder(&path)?.filter(|it| tried.insert(it.clone()));
                    let gone = match folder {
                        Some(folder) if self.discard(destination, &folder).await? => folder,
                        _ => self.remove_saved(destination, &path).await.map(|()| path.clone())?,
                    };
                    touched
                        .add(&destination.top, &gone)
                        .await
                        .map_err(|it| self.setback(&path, it))?;
                }
                self.ledger.update(&path, |row| row.pending = None)?;
                self.deferred_removals.extend((fate == Fate::Waits).then_some(path));
            }
            let Some(page) = self.ledger.tables.page(&mut steps).await? else { break };
            paths = page.iter().map(|(key, ())| path_of_step(key).to_vec()).collect();
        }
        touched.sync(&destination.top).await.map_err(|error| self.setback(b"", error))
    }

    fn fate(&self, row: &Row) -> Result<Fate> {
        let Some(Have { binding, .. }) = row.saved() else { return Ok(Fate::Goes) };
        for path in self.ledger.wanted_paths(binding.ino)? {
            let new = self.ledger.row(&path)?;
            if new.want.is_some_and(|want| want.binding.link == binding.link) {
                let mut copies = new.have.iter().chain(&new.beside);
                let is_saved = copies.any(|have| have.binding.link == binding.link);
                let is_whole = |row: &Row| row.have.as_ref().is_some_and(|have| have.whole);
                // The only whole copy does not give way to an unfinished one.
                let waits = !is_saved || is_whole(row) && !is_whole(&new);
                return Ok(if waits { Fate::Waits } else { Fate::Goes });
            }
        }
        Ok(if self.route.deletes { Fate::Goes } else { Fate::Stays })
    }

    /// The highest folder at or above `path` that the job no longer has, short of the top.
    fn unwanted_folder(&self, mut path: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        while !path.is_empty() {
            let row = self.ledger.row(path)?;
            if row.want.is_some() {
                break;
            }
            found =
                row.have.filter(|it| it.binding.is_directory()).map(|_| path.to_vec()).or(found);
            path = split(path).0;
        }
        Ok(found)
    }

    /// What this job has saved below a folder and no longer has there.
    pub(super) fn unwanted_below(&self, folder: &[u8]) -> Result<Known> {
        let mut known = Known::new();
        for (path, row) in self.ledger.tables.read(&mut rows_below(folder), KNOWN_MAX)? {
            if row.want.is_none() {
                known.extend(row.beside.map(|have| (unfinished_name(&path), Some(have.mark))));
                known.extend(row.have.map(|have| (path, have.mark_of_file())));
            }
        }
        Ok(known)
    }

    /// Takes a folder away in one step, if all that is in it is to go.
    async fn discard(&mut self, destination: &Destination, folder: &[u8]) -> Result<bool> {
        let (Folder::Posix(top), Ok(area)) = (&destination.top, &destination.area) else {
            return Ok(false);
        };
        let rows = self.ledger.tables.read(&mut rows_below(folder), KNOWN_MAX)?;
        for row in rows.iter().map(|(_, row)| row).chain([&self.ledger.row(folder)?]) {
            if self.fate(row)? != Fate::Goes {
                return Ok(false);
            }
        }
        let known = self.unwanted_below(folder)?;
        let trash = join(area, hidden_name().map_err(Error::io)?.as_bytes());
        if top
            .with(folder, move |top, path| posix::discard(top, path, &known, &trash))
            .await
            .is_err()
        {
            return Ok(false);
        }
        rows.iter().try_for_each(|(path, _)| self.forget_saved(path))?;
        self.forget_saved(folder).map(|()| true)
    }

    /// Removes what this job has saved under a name that it has since given to the other kind.
    pub(super) async fn clear_the_way(
        &mut self,
        destination: &Destination,
        path: &[u8],
    ) -> Result<(), Setback> {
        let row = self.ledger.row(path)?;
        if row.have.as_ref().is_some_and(|have| have.binding.is_directory()) {
            let rows = self.ledger.tables.read(&mut rows_below(path), KNOWN_MAX)?;
            for (child, row) in rows.into_iter().rev() {
                // If it was renamed, its draft is made.
                if self.fate(&row)? != Fate::Stays {
                    self.remove_saved(destination, &child).await?;
                }
            }
        }
        self.remove_saved(destination, path).await
    }

    pub(super) async fn remove_saved(
        &mut self,
        destination: &Destination,
        path: &[u8],
    ) -> Result<(), Setback> {
        let (Row { have, beside, .. }, target) = (self.ledger.row(path)?, destination.target(path));
        let beside = beside.map(|have| (unfinished_name(&target), have));
        for (target, have) in beside.into_iter().chain(have.map(|have| (target, have))) {
            if !target.is_empty() {
                remove(&destination.top, &target, have.mark_of_file()).await.map_err(|error| {
                    let reason = format!("its old copy cannot be removed: {error}");
                    self.setback(path, io::Error::new(error.kind(), reason))
                })?;
            }
        }
        Ok(self.forget_saved(path)?)
    }

    pub(super) fn forget_saved(&mut self, path: &[u8]) -> Result<()> {
        self.ledger.update(path, |row| (row.have, row.beside) = (None, None))
    }
}

/// Removes a file if it still has `mark`, or with no mark a folder if it is empty.
pub(super) async fn remove(top: &Folder, path: &[u8], mark: Option<Mark>) -> io::Result<()> {
    match top {
        Folder::Posix(top) => top.with(path, move |top, path| posix::remove(top, path, mark)).await,
        Folder::S3(bucket, _) if mark.is_some() => match bucket.head(path).await {
            Ok(stat) if stat.as_ref().map(Mark::of) == mark => bucket.remove(path).await,
            // What cannot be looked at is not known to be this job's.
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        },
        Folder::S3(..) => Ok(()),
    }
}
