//! The ledger: for each path, what the job has there, what the destination has, and what is to do.
//!
//! Paths are from the transfer's top, which has the empty one. Every index follows from the rows,
//! and [`Ledger::update`] keeps them in step.

use mayfly_protocol::Ino;
use rkyv::{Archive, Deserialize, Serialize};

use super::area::unfinished_name;
use super::export::{Draft, Exported, Order};
use super::tables::{Cursor, Table, Tables};
use crate::clock::Stamp;
use crate::error::Result;
use crate::home::{Binding, Facts};
use crate::staging::Totals;
use crate::staging::outside::{Stat, join, split};

pub(super) const ROWS: Table<Row> = Table::new(0);
/// By inode and path: the names that it has in the job's tree, and at the destination.
const WANTED: Table<()> = Table::new(1);
const SAVED: Table<()> = Table::new(2);
/// Directories whose names have yet to be read.
pub(super) const UNLISTED: Table<()> = Table::new(3);
/// Rows that have changed, and have no step yet.
pub(super) const DIRTY: Table<()> = Table::new(4);
/// By [`Position`] and path.
pub(super) const STEPS: Table<()> = Table::new(5);
/// By folder and name: steps that replace a file at the destination.
const REPLACING: Table<()> = Table::new(6);
pub(super) const NOTES: Table<()> = Table::new(7);
/// The files that the current attempt has to copy.
pub(super) const ORDERS: Table<Order> = Table::new(8);
/// By [`Draft::key`]: drafts that no step needs any more.
pub(super) const SPARE_DRAFTS: Table<Draft> = Table::new(9);
/// The deepest first: directories that get their mode and time at the end.
pub(super) const FOLDERS: Table<Ino> = Table::new(10);
/// What has been put into a folder that has yet to get its name.
pub(super) const PLACED: Table<Mark> = Table::new(11);

#[derive(Archive, Serialize, Deserialize, Clone, Default)]
pub(super) struct Row {
    pub want: Option<Want>,
    /// It outlasts the job's file if deletions are not followed.
    pub have: Option<Have>,
    /// The copy under the name for unfinished files.
    pub beside: Option<Have>,
    pub pending: Option<Pending>,
    pub note: Option<Note>,
}

/// What the job had at a path, at the time of the cut.
#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub(super) struct Want {
    pub binding: Binding,
    /// When it came to have this path, by its own name or by that of a directory above it.
    pub placed: Stamp,
    /// The size, if the change log has told it.
    pub size: Option<u64>,
    pub unlisted: bool,
}

/// What this job has put, or found equal, at the destination.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct Have {
    pub binding: Binding,
    pub version: u64,
    pub rewrites: u32,
    pub finished: Stamp,
    pub whole: bool,
    pub mark: Mark,
    pub digest: Option<[u8; 32]>,
}

impl Have {
    pub(super) fn of_directory(binding: Binding) -> Have {
        let mark = Mark::default();
        Have { binding, version: 0, rewrites: 0, finished: 0, whole: true, mark, digest: None }
    }

    pub(super) fn mark_of_file(&self) -> Option<Mark> {
        Some(self.mark).filter(|_| !self.binding.is_directory())
    }

    /// Whether the file that `facts` describe is this one, with at most more at its end.
    pub(super) fn is_start_of(&self, facts: &Facts) -> bool {
        (self.binding.ino, self.rewrites) == (facts.attr.ino, facts.history.rewrites)
    }
}

/// Tells a file at the destination from one that somebody else has put in its place.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub size: u64,
    pub mtime_ns: i64,
    pub inode: u64,
}

impl Mark {
    pub(super) fn of(stat: &Stat) -> Mark {
        Mark { size: stat.size, mtime_ns: stat.mtime_ns, inode: stat.inode }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct Pending {
    /// The first change that the destination lacks.
    pub since: Stamp,
    /// When the path last lost what it had, and whether by an unlink of this very name.
    pub vacated: Option<(Stamp, bool)>,
    pub step: Option<(Position, Step)>,
}

/// A step's place in the job's order: when its result was there, and when it was finished.
pub(super) type Position = (Stamp, Stamp);

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) enum Step {
    Directory { mode: u32 },
    File(Box<Ready>),
    Remove,
}

/// A file whose draft is complete.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct Ready {
    pub order: Order,
    pub draft: Draft,
    pub exported: Exported,
}

/// What the user has to be told of a path.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) enum Note {
    /// The destination cannot hold it.
    Refused(String),
    /// It was saved, but lacks bytes that its writer had written.
    Damaged(String),
    Unfinished(String),
}

impl Row {
    pub(super) fn saved(&self) -> Option<&Have> {
        self.have.as_ref().or(self.beside.as_ref())
    }

    pub(super) fn step(&self) -> Option<&Step> {
        self.pending.as_ref()?.step.as_ref().map(|(_, step)| step)
    }

    pub(super) fn ready(&self) -> Option<&Ready> {
        if let Step::File(ready) = self.step()? { Some(ready) } else { None }
    }

    pub(super) fn set_step(&mut self, position: Position, step: Step) {
        if let Some(pending) = &mut self.pending {
            pending.step = Some((position, step));
        }
    }

    /// Whether the job has put a directory in place of a file that it has saved, or the reverse.
    pub(super) fn changes_kind(&self) -> bool {
        let both = self.want.as_ref().zip(self.have.as_ref());
        both.is_some_and(|(want, have)| want.binding.is_directory() != have.binding.is_directory())
    }

    fn index_keys(&self, path: &[u8]) -> Vec<(&'static Table<()>, Vec<u8>)> {
        let mut keys = Vec::new();
        let by_inode = |binding: &Binding| [&binding.ino.0.to_be_bytes(), path].concat();
        keys.extend(self.want.iter().map(|want| (&WANTED, by_inode(&want.binding))));
        keys.extend(self.have.iter().map(|have| (&SAVED, by_inode(&have.binding))));
        keys.extend(self.want.iter().filter(|it| it.unlisted).map(|_| (&UNLISTED, path.into())));
        keys.extend(self.note.iter().map(|_| (&NOTES, path.into())));
        match self.pending.as_ref().map(|pending| &pending.step) {
            None => {}
            Some(None) => keys.push((&DIRTY, path.into())),
            Some(Some(((placed, finished), _))) => {
                let key = [&placed.to_be_bytes(), &finished.to_be_bytes(), path].concat();
                keys.push((&STEPS, key));
            }
        }
        if self.ready().is_some_and(Ready::replaces) {
            let (folder, name) = split(path);
            keys.push((&REPLACING, [folder, b"\0", name].concat()));
        }
        keys
    }

    fn drafted(&self) -> Totals {
        self.ready().map_or(Totals::default(), |ready| Totals::file(ready.order.facts.attr.size))
    }
}

impl Ready {
    /// The name that it gets if its own is `target`.
    pub(super) fn name(&self, target: &[u8]) -> Vec<u8> {
        if self.exported.beside { unfinished_name(target) } else { target.into() }
    }

    /// Whether it takes the place of other content. A log that has grown does not.
    pub(super) fn replaces(&self) -> bool {
        self.exported.replaces && !self.exported.beside && !self.order.facts.history.appended
    }
}

/// The path in a key of [`STEPS`].
pub(super) fn path_of_step(key: &[u8]) -> &[u8] {
    &key[2 * size_of::<Stamp>()..]
}

/// The rows below `path`, each after its parent.
pub(super) fn rows_below(path: &[u8]) -> Cursor<Row> {
    let mut cursor =
        Cursor::new(&ROWS, &if path.is_empty() { vec![] } else { [path, b"/"].concat() });
    if path.is_empty() {
        cursor.seek_past(path);
    }
    cursor
}

pub(super) struct Ledger {
    pub tables: Tables,
    /// The files that have a step.
    pub drafted: Totals,
}

impl Ledger {
    pub(super) fn row(&self, path: &[u8]) -> Result<Row> {
        Ok(self.tables.get(&ROWS, path)?.unwrap_or_default())
    }

    pub(super) fn update<T>(
        &mut self,
        path: &[u8],
        change: impl FnOnce(&mut Row) -> T,
    ) -> Result<T> {
        let mut row = self.row(path)?;
        let (old_keys, old) = (row.index_keys(path), row.drafted());
        let result = change(&mut row);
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
    pub(super) fn change(
        &mut self,
        path: &[u8],
        at: Stamp,
        change: impl FnOnce(&mut Option<Want>, &mut Pending),
    ) -> Result<()> {
        let step = self.update(path, |row| {
            let pending =
                row.pending.get_or_insert(Pending { since: at, vacated: None, step: None });
            pending.since = pending.since.min(at);
            change(&mut row.want, pending);
            row.note = None;
            pending.step.take()
        })?;
        if let Some((_, Step::File(ready))) = step {
            self.spare(&ready.draft);
        }
        Ok(())
    }

    pub(super) fn reconsider(&mut self, path: &[u8]) -> Result<()> {
        self.change(path, Stamp::MAX, |_, _| ())
    }

    pub(super) fn spare(&mut self, draft: &Draft) {
        // Another name of the file may still need it.
        if !draft.shared {
            self.tables.set(&SPARE_DRAFTS, &draft.key, Some(draft));
        }
    }

    pub(super) fn wanted_paths(&self, ino: Ino) -> Result<Vec<Vec<u8>>> {
        self.paths_of(&WANTED, ino)
    }

    pub(super) fn saved_paths(&self, ino: Ino) -> Result<Vec<Vec<u8>>> {
        self.paths_of(&SAVED, ino)
    }

    fn paths_of(&self, index: &Table<()>, ino: Ino) -> Result<Vec<Vec<u8>>> {
        let keys = self.tables.read(&mut Cursor::new(index, &ino.0.to_be_bytes()), usize::MAX)?;
        Ok(keys.into_iter().map(|(key, ())| key[size_of::<u64>()..].to_vec()).collect())
    }

    /// Up to `limit` paths in a folder whose steps replace a file.
    pub(super) fn replacements_in(&self, folder: &[u8], limit: usize) -> Result<Vec<Vec<u8>>> {
        let prefix = [folder, b"\0"].concat();
        let keys = self.tables.read(&mut Cursor::new(&REPLACING, &prefix), limit)?;
        Ok(keys.into_iter().map(|(key, ())| join(folder, &key[prefix.len()..])).collect())
    }

    pub(super) fn has_folders_to_finish(&self) -> Result<bool> {
        Ok(!self.tables.read(&mut Cursor::all(&FOLDERS), 1)?.is_empty())
    }

    pub(super) fn has_any(&self, index: &Table<()>) -> Result<bool> {
        Ok(!self.tables.read(&mut Cursor::all(index), 1)?.is_empty())
    }
}
