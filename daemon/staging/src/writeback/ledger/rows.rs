//! The ledger's rows, and the indexes that follow from them.

use mayfly_base::clock::Stamp;
use mayfly_protocol::Ino;
use mayfly_server::api::{Binding, Facts, Stub};
use rkyv::{Archive, Deserialize, Serialize};

use super::tables::{Cursor, Table};
use crate::paths::split;
use crate::report::Totals;
use crate::writeback::names::unfinished_name;
use crate::writeback::task::{CopyInfo, CopyTask, Draft, FileId};

pub(crate) const ROWS: Table<Row> = Table::new(0);
/// By inode and path: the names that it has in the job's tree, and at the destination.
pub(super) const WANTED: Table<()> = Table::new(1);
pub(super) const SAVED: Table<()> = Table::new(2);
/// Directories whose names have yet to be read.
pub(crate) const UNLISTED: Table<()> = Table::new(3);
/// Rows that have changed, and have no step yet.
pub(crate) const DIRTY: Table<()> = Table::new(4);
/// By [`Position`] and path.
pub(crate) const STEPS: Table<()> = Table::new(5);
/// By directory and name: steps that replace a file at the destination.
pub(super) const REPLACING: Table<()> = Table::new(6);
pub(super) const NOTES: Table<()> = Table::new(7);
/// The files that the current attempt has to copy.
pub(crate) const COPY_TASKS: Table<CopyTask> = Table::new(8);
/// By [`Draft::key`]: drafts that no step needs any more.
pub(crate) const SPARE_DRAFTS: Table<Draft> = Table::new(9);
/// The deepest first: directories that get their mode and time at the end.
pub(crate) const DIRS: Table<Ino> = Table::new(10);
/// What has been put into a directory that has yet to get its name.
pub(crate) const PLACED: Table<FileId> = Table::new(11);
/// By age and path: a buffer's files that are safe, and still take space in the pool.
pub(crate) const EVICTABLE: Table<()> = Table::new(12);
/// One record: the ledger has had all of a buffer's imports up to this time.
pub(crate) const IMPORTS_SEEN: Table<Stamp> = Table::new(13);
/// Rows whose saved copies have changed since the mirror got them.
pub(crate) const UNMIRRORED: Table<()> = Table::new(15);
/// One record: the ledger has had what was in the mirror.
pub(crate) const RESTORED: Table<()> = Table::new(16);
/// What has become of other people's changes at a buffer's source.
pub(crate) const CONFLICTS: Table<String> = Table::new(14);

#[derive(Archive, Serialize, Deserialize, Clone, Default)]
pub(crate) struct Row {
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
pub(crate) struct Want {
    pub binding: Binding,
    /// When it came to have this path, by its own name or by that of a directory above it.
    pub placed: Stamp,
    /// The size, if the change log has told it.
    pub size: Option<u64>,
    pub unlisted: bool,
}

/// What this job has put, or found equal, at the destination.
#[derive(PartialEq, Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Have {
    pub binding: Binding,
    pub version: u64,
    pub rewrites: u32,
    pub finished: Stamp,
    pub whole: bool,
    pub file_id: FileId,
    pub digest: Option<[u8; 32]>,
    pub is_evictable: bool,
}

impl Have {
    pub(super) fn of_directory(binding: Binding) -> Have {
        let file_id = FileId::default();
        Have {
            binding,
            version: 0,
            rewrites: 0,
            finished: 0,
            whole: true,
            file_id,
            digest: None,
            is_evictable: false,
        }
    }

    /// What a buffer's source had before the job.
    pub(crate) fn of_stub(binding: Binding, stub: &Stub, (version, rewrites): (u64, u32)) -> Have {
        Have { version, rewrites, file_id: FileId::of(&stub.stat), ..Have::of_directory(binding) }
    }

    pub(crate) fn id_of_file(&self) -> Option<FileId> {
        Some(self.file_id).filter(|_| !self.binding.is_directory())
    }

    /// Whether the file that `facts` describe is this one, with at most more at its end.
    pub(crate) fn is_start_of(&self, facts: &Facts) -> bool {
        (self.binding.ino, self.rewrites) == (facts.attr.ino, facts.history.rewrites)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Pending {
    /// The first change that the destination lacks.
    pub since: Stamp,
    /// When the path last lost what it had, and whether by an unlink of this very name.
    pub vacated: Option<(Stamp, bool)>,
    pub step: Option<(Position, Step)>,
}

/// A step's place in the job's order: when its result was there, and when it was finished.
pub(crate) type Position = (Stamp, Stamp);

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum Step {
    Directory { mode: u32 },
    File(Box<Ready>),
    Remove,
}

/// A file whose draft is complete.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Ready {
    pub task: CopyTask,
    pub draft: Draft,
    pub info: CopyInfo,
}

/// What the user has to be told of a path.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum Note {
    /// The destination cannot hold it.
    Refused(String),
    /// It was saved, but lacks bytes that its writer had written.
    Damaged(String),
    Unfinished(String),
}

impl Row {
    pub(crate) fn saved(&self) -> Option<&Have> {
        self.have.as_ref().or(self.beside.as_ref())
    }

    pub(crate) fn step(&self) -> Option<&Step> {
        self.pending.as_ref()?.step.as_ref().map(|(_, step)| step)
    }

    pub(crate) fn ready(&self) -> Option<&Ready> {
        if let Step::File(ready) = self.step()? { Some(ready) } else { None }
    }

    pub(crate) fn set_step(&mut self, position: Position, step: Step) {
        if let Some(pending) = &mut self.pending {
            pending.step = Some((position, step));
        }
    }

    /// Whether the job has put a directory in place of a file that it has saved, or the reverse.
    pub(crate) fn changes_kind(&self) -> bool {
        let both = self.want.as_ref().zip(self.have.as_ref());
        both.is_some_and(|(want, have)| want.binding.is_directory() != have.binding.is_directory())
    }

    pub(super) fn index_keys(&self, path: &[u8]) -> Vec<(&'static Table<()>, Vec<u8>)> {
        let mut keys = Vec::new();
        let by_inode = |binding: &Binding| [&binding.ino.0.to_be_bytes(), path].concat();
        keys.extend(self.want.iter().map(|want| (&WANTED, by_inode(&want.binding))));
        keys.extend(self.have.iter().map(|have| (&SAVED, by_inode(&have.binding))));
        keys.extend(self.want.iter().filter(|it| it.unlisted).map(|_| (&UNLISTED, path.into())));
        keys.extend(self.note.iter().map(|_| (&NOTES, path.into())));
        match self.pending.as_ref().map(|pending| &pending.step) {
            None => {
                let have = self.have.iter().filter(|have| have.is_evictable && self.want.is_some());
                keys.extend(
                    have.map(|have| (&EVICTABLE, [&have.finished.to_be_bytes(), path].concat())),
                );
            }
            Some(None) => keys.push((&DIRTY, path.into())),
            Some(Some(((placed, finished), _))) => {
                let key = [&placed.to_be_bytes(), &finished.to_be_bytes(), path].concat();
                keys.push((&STEPS, key));
            }
        }
        if self.ready().is_some_and(Ready::replaces) {
            let (dir, name) = split(path);
            keys.push((&REPLACING, [dir, b"\0", name].concat()));
        }
        keys
    }

    pub(crate) fn drafted(&self) -> Totals {
        self.ready().map_or(Totals::default(), |ready| Totals::file(ready.task.facts.attr.size))
    }
}

impl Ready {
    /// The name that it gets if its own is `target`.
    pub(crate) fn name(&self, target: &[u8]) -> Vec<u8> {
        if self.info.beside { unfinished_name(target) } else { target.into() }
    }

    /// Whether it takes the place of other content. A log that has grown does not.
    pub(crate) fn replaces(&self) -> bool {
        self.info.replaces && !self.info.beside && !self.task.facts.history.appended
    }
}

/// The path in a key of [`STEPS`].
pub(crate) fn path_of_step(key: &[u8]) -> &[u8] {
    &key[2 * size_of::<Stamp>()..]
}

/// The rows below `path`, each after its parent.
pub(crate) fn rows_below(path: &[u8]) -> Cursor<Row> {
    let mut cursor =
        Cursor::new(&ROWS, &if path.is_empty() { vec![] } else { [path, b"/"].concat() });
    if path.is_empty() {
        cursor.seek_past(path);
    }
    cursor
}
