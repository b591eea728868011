//! The ledger: for each path, what the job has there, what the destination has, and what is to do.
//!
//! Paths are from the transfer's top, which has the empty one. Every index follows from the rows,
//! and [`Ledger::update`] keeps them in step.

mod rows;
mod tables;

use mayfly_base::clock::Stamp;
use mayfly_base::{Error, Result, Wire};
use mayfly_protocol::Ino;
use mayfly_server::api::Binding;

pub(crate) use self::rows::{
    CONFLICTS, COPY_TASKS, DIRS, DIRTY, EVICTABLE, Have, IMPORTS_SEEN, Note, PLACED, RESTORED,
    ROWS, Ready, Row, SPARE_DRAFTS, STEPS, Step, UNLISTED, UNMIRRORED, Want, path_of_step,
    rows_below,
};
use self::rows::{NOTES, Pending, REPLACING, SAVED, WANTED};
use self::tables::Table;
pub(crate) use self::tables::{Cursor, PAGE, Tables};
use super::attempt::{AttemptError, Mode};
use super::task::Draft;
use crate::external::is_transient;
use crate::paths::join;
use crate::report::{Failure, Outcome, Totals, shown};

pub(super) struct Ledger {
    pub tables: Tables,
    /// The files that have a step.
    pub drafted: Totals,
    /// The top of the latest cut, from that of the mount.
    pub top: Vec<u8>,
    /// What has arrived since [`Ledger::report`] was last called.
    pub outcome: Outcome,
    pub has_mirror: bool,
}

impl Ledger {
    pub(crate) fn new(tables: Tables, top: Vec<u8>) -> Ledger {
        Ledger {
            tables,
            drafted: Totals::default(),
            top,
            outcome: Outcome::default(),
            has_mirror: false,
        }
    }

    pub(super) async fn row(&self, path: &[u8]) -> Result<Row> {
        Ok(self.tables.get(&ROWS, path).await?.unwrap_or_default())
    }

    pub(crate) async fn update<T>(
        &mut self,
        path: &[u8],
        change: impl FnOnce(&mut Row) -> T,
    ) -> Result<T> {
        let mut row = self.row(path).await?;
        let (old_keys, old) = (row.index_keys(path), row.drafted());
        let saved = self.has_mirror.then(|| (row.have.clone(), row.beside.clone()));
        let result = change(&mut row);
        if saved.is_some_and(|(have, beside)| have != row.have || beside != row.beside) {
            self.tables.set(&UNMIRRORED, path, Some(&()));
        }
        let keys = row.index_keys(path);
        for (table, key) in old_keys.iter().filter(|key| !keys.contains(key)) {
            self.tables.set(table, key, None);
        }
        for (table, key) in keys.iter().filter(|key| !old_keys.contains(key)) {
            self.tables.set(table, key, Some(&()));
        }
        self.drafted.files = self.drafted.files.saturating_sub(old.files);
        self.drafted.bytes = self.drafted.bytes.saturating_sub(old.bytes);
        self.drafted += row.drafted();
        let is_saved = row.saved().is_some();
        if row.want.is_none() && !is_saved && !keys.is_empty() {
            keys.iter().for_each(|(table, key)| self.tables.set(table, key, None));
        }
        self.tables.set(&ROWS, path, Some(&row).filter(|row| row.want.is_some() || is_saved));
        Ok(result)
    }

    /// Makes a change that the destination lacks. Any step of the row has to be planned anew.
    pub(crate) async fn change(
        &mut self,
        path: &[u8],
        at: Stamp,
        change: impl FnOnce(&mut Option<Want>, &mut Pending),
    ) -> Result<()> {
        let step = self
            .update(path, |row| {
                let pending =
                    row.pending.get_or_insert(Pending { since: at, vacated: None, step: None });
                pending.since = pending.since.min(at);
                change(&mut row.want, pending);
                row.note = None;
                pending.step.take()
            })
            .await?;
        if let Some((_, Step::File(ready))) = step {
            self.spare(&ready.draft);
        }
        Ok(())
    }

    pub(super) async fn reconsider(&mut self, path: &[u8]) -> Result<()> {
        self.change(path, Stamp::MAX, |_, _| ()).await
    }

    pub(crate) fn spare(&mut self, draft: &Draft) {
        // Another name of the file may still need it.
        if !draft.shared {
            self.tables.set(&SPARE_DRAFTS, &draft.key, Some(draft));
        }
    }

    pub(super) async fn wanted_paths(&self, ino: Ino) -> Result<Vec<Vec<u8>>> {
        self.paths_of(&WANTED, ino).await
    }

    pub(super) async fn saved_paths(&self, ino: Ino) -> Result<Vec<Vec<u8>>> {
        self.paths_of(&SAVED, ino).await
    }

    async fn paths_of(&self, index: &Table<()>, ino: Ino) -> Result<Vec<Vec<u8>>> {
        let keys =
            self.tables.read(&mut Cursor::new(index, &ino.0.to_be_bytes()), usize::MAX).await?;
        Ok(keys.into_iter().map(|(key, ())| key[size_of::<u64>()..].to_vec()).collect())
    }

    /// Up to `limit` paths in a directory whose steps replace a file.
    pub(super) async fn replacements_in(&self, dir: &[u8], limit: usize) -> Result<Vec<Vec<u8>>> {
        let prefix = [dir, b"\0"].concat();
        let keys = self.tables.read(&mut Cursor::new(&REPLACING, &prefix), limit).await?;
        Ok(keys.into_iter().map(|(key, ())| join(dir, &key[prefix.len()..])).collect())
    }

    /// Enters a name in a directory that has had its path since `parent_placed`.
    pub(super) async fn bind(
        &mut self,
        path: &[u8],
        binding: Binding,
        parent_placed: Stamp,
        at: Stamp,
        unlisted: bool,
    ) -> Result<()> {
        let (placed, unlisted) =
            (binding.stamp.max(parent_placed), unlisted && binding.is_directory());
        self.change(path, at, |want, _| {
            *want = Some(Want { binding, placed, size: None, unlisted })
        })
        .await
    }

    /// The next step that is no removal.
    pub(super) async fn next_step(&self, steps: &mut Cursor<()>) -> Result<Option<(Vec<u8>, Row)>> {
        while let Some((key, ())) = self.tables.read(steps, 1).await?.pop() {
            let row = self.row(path_of_step(&key)).await?;
            if !matches!(row.step(), Some(Step::Remove)) {
                return Ok(Some((path_of_step(&key).into(), row)));
            }
        }
        Ok(None)
    }

    pub(super) async fn record_directory(&mut self, path: &[u8]) -> Result<()> {
        self.update(path, |row| {
            row.pending = None;
            row.have = row.want.map(|want| Have::of_directory(want.binding));
        })
        .await
    }

    pub(super) async fn forget_saved(&mut self, path: &[u8]) -> Result<()> {
        self.update(path, |row| (row.have, row.beside) = (None, None)).await
    }

    /// The earlier draft with this key, which is then no longer spare.
    pub(super) async fn take_spare(&mut self, key: &[u8]) -> Result<Option<Draft>> {
        let draft = self.tables.get(&SPARE_DRAFTS, key).await?;
        if draft.is_some() {
            self.tables.set(&SPARE_DRAFTS, key, None);
        }
        Ok(draft)
    }

    /// Has a row's step planned anew, and leaves its draft to the caller.
    pub(super) async fn clear_step(&mut self, path: &[u8]) -> Result<()> {
        self.update(path, |row| row.pending.iter_mut().for_each(|pending| pending.step = None))
            .await
    }

    /// Has the next attempt try again what the destination has refused.
    pub(super) async fn reconsider_refusals(&mut self) -> Result<()> {
        let mut notes = Cursor::all(&NOTES);
        while let Some(page) = self.tables.page(&mut notes).await? {
            for (path, ()) in page {
                if let Some(Note::Refused(_)) = self.row(&path).await?.note {
                    self.reconsider(&path).await?;
                }
            }
        }
        Ok(())
    }

    /// What has arrived since the last call, and all that is still wrong with single files.
    pub(crate) async fn report(&mut self, mode: Mode) -> Outcome {
        let (mut outcome, mut notes) = (std::mem::take(&mut self.outcome), Cursor::all(&NOTES));
        let listed = async {
            while let Some(page) = self.tables.page(&mut notes).await? {
                let mut part = Outcome::default();
                for (path, ()) in page {
                    let (list, reason) = match self.row(&path).await?.note {
                        Some(Note::Refused(reason)) => (&mut part.failed, reason),
                        Some(Note::Damaged(reason)) if mode == Mode::Last => {
                            (&mut part.failed, reason)
                        }
                        Some(Note::Damaged(reason) | Note::Unfinished(reason)) => {
                            (&mut part.unfinished, reason)
                        }
                        None => continue,
                    };
                    list.push(Failure { path: shown(&join(&self.top, &path)), reason });
                }
                part.failed_count = part.failed.len() as u64;
                outcome.merge(part);
            }
            let mut conflicts = Cursor::all(&CONFLICTS);
            while let Some(page) = self.tables.page(&mut conflicts).await? {
                let describe = |(path, reason): (Vec<u8>, _)| Failure {
                    path: shown(&join(&self.top, &path)),
                    reason,
                };
                outcome.merge(Outcome {
                    conflicts: page.into_iter().map(describe).collect(),
                    ..Outcome::default()
                });
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = listed.await {
            outcome.merge(Outcome::refused(error));
        }
        outcome
    }

    pub(crate) fn failure(&self, path: &[u8], reason: impl std::fmt::Display) -> Outcome {
        Outcome::failure(&join(&self.top, path), reason)
    }

    /// The error for an error of the destination at one path.
    pub(super) fn error_at(&self, path: &[u8], error: std::io::Error) -> AttemptError {
        let is_transient = is_transient(&error);
        AttemptError::failed(self.failure(path, error), is_transient)
    }

    /// Ends a row's change with something that the user has to be told.
    pub(crate) async fn note(&mut self, path: &[u8], note: Note) -> Result<()> {
        let (Note::Refused(reason) | Note::Damaged(reason) | Note::Unfinished(reason)) = &note;
        tracing::warn!(path = shown(&join(&self.top, path)), reason, "not staged whole");
        self.update(path, |row| (row.pending, row.note) = (None, Some(note))).await
    }

    pub(super) async fn has_any<V: Wire>(&self, index: &Table<V>) -> Result<bool> {
        Ok(!self.tables.read(&mut Cursor::all(index), 1).await?.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use mayfly_storage::metadata::MetadataStore;

    use super::*;

    #[tokio::test]
    async fn the_indexes_follow_a_row_from_its_creation_to_its_removal() {
        let scratch = tempfile::tempdir().unwrap();
        let metadata = MetadataStore::open(scratch.path(), 1 << 20).unwrap();
        let tables = Tables::open(metadata.into(), scratch.path().join("ledger"), 1 << 20);
        let mut ledger = Ledger::new(tables, b"ckpt".into());
        let binding = Binding::fixed(Ino(7), libc::S_IFDIR);
        ledger.bind(b"a", binding, 0, 1, true).await.unwrap();
        assert_eq!(ledger.wanted_paths(Ino(7)).await.unwrap(), [b"a"]);
        assert!(ledger.has_any(&DIRTY).await.unwrap() && ledger.has_any(&UNLISTED).await.unwrap());

        ledger.note(b"a", Note::Refused("too long".into())).await.unwrap();
        assert!(!ledger.has_any(&DIRTY).await.unwrap());
        let refusal = Failure { path: "ckpt/a".into(), reason: "too long".into() };
        assert_eq!(ledger.report(Mode::Last).await.failed, [refusal]);
        ledger.reconsider_refusals().await.unwrap();
        assert!(
            ledger.has_any(&DIRTY).await.unwrap() && ledger.report(Mode::Last).await.is_complete()
        );

        ledger.change(b"a", 2, |want, _| *want = None).await.unwrap();
        assert!(ledger.wanted_paths(Ino(7)).await.unwrap().is_empty());
        assert!(!ledger.has_any(&DIRTY).await.unwrap() && !ledger.has_any(&ROWS).await.unwrap());
    }
}
