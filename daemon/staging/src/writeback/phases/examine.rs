//! Examines what has changed: which files are finished and have to be copied, which are still
//! being written, and which were left unfinished.

use std::collections::BTreeMap;
use std::time::Duration;

use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_cluster::is_imported;
use mayfly_protocol::{Ino, Kind};
use mayfly_server::api::{Facts, Stub, Writer};
use tokio::time::Instant;

use super::cut::Cut;
use crate::mount::Mount;
use crate::paths::components;
use crate::report::{Outcome, Totals};
use crate::writeback::attempt::Mode;
use crate::writeback::ledger::{
    COPY_TASKS, Cursor, DIRS, DIRTY, Have, Ledger, Row, STEPS, Step, Want,
};
use crate::writeback::task::{CopyTask, FileState, draft_key};

/// An open log is copied this often, and less often as it gets large.
const LOG_INTERVAL: Duration = Duration::from_secs(4);
const LOG_INTERVAL_MAX: Duration = Duration::from_secs(20);
const LOG_BYTES_PER_SECOND: u64 = 16 << 20;
/// An open file that has not grown by this much in this time is no checkpoint that is about to be
/// finished. Nor is one that has been open for the longer time.
const LINGERING_BYTES: u64 = 16 << 20;
const LINGERING_TIME: Duration = Duration::from_secs(20);
const WRITING_TIME_MAX: Duration = Duration::from_secs(900);
/// A lingering file is a log if it has been written over at least this long, and only ever slowly.
const LOG_SPAN: Duration = Duration::from_secs(5);
const DIRECTORY_MODE: u32 = libc::S_IFDIR | 0o755;

#[derive(Default)]
pub(crate) struct Findings {
    /// The files in [`COPY_TASKS`].
    pub queued: Totals,
    /// The files that were being written at the time of the cut.
    pub open: Vec<ChangedFile>,
    /// The sizes of files that were gone before they could be copied.
    pub vanished: Vec<(Vec<u8>, u64)>,
    pub failed: Outcome,
    /// One of those failures will not pass by itself.
    pub is_permanent: bool,
}

/// A file of the cut that the destination lacks.
pub(crate) struct ChangedFile {
    pub path: Vec<u8>,
    pub row: Row,
    pub facts: Facts,
    pub lingers: bool,
    is_log: bool,
}

/// When a file was first found open, and when it was last copied as a log.
#[derive(Clone, Copy)]
pub(crate) struct OpenTimes {
    first: Instant,
    copied: Instant,
    /// When it last grew markedly, and to which size.
    grown: (Instant, u64),
}

pub(crate) type OpenFiles = BTreeMap<Vec<u8>, OpenTimes>;

pub(crate) struct Examiner<'a> {
    pub mount: &'a Mount,
    pub ledger: &'a mut Ledger,
    /// Of the files that earlier attempts have found open.
    pub open_files: &'a mut OpenFiles,
    pub cut: &'a Cut,
    pub mode: Mode,
    /// When the last copy was asked for.
    pub began: Stamp,
    pub in_s3: bool,
    /// Names the buffer, if the destination is the source of one.
    pub buffer: Option<Ino>,
    /// What only stands for a file at some other source is left out.
    pub skips_stubs: bool,
}

impl Examiner<'_> {
    pub(crate) async fn run(&mut self) -> Result<Findings> {
        let mut old = Cursor::all(&COPY_TASKS);
        while let Some(page) = self.ledger.tables.page(&mut old).await? {
            for (path, task) in page {
                task.spare.inspect(|draft| self.ledger.spare(draft));
                self.ledger.tables.set(&COPY_TASKS, &path, None);
            }
        }
        let (mut findings, mut dirty) = (Findings::default(), Cursor::all(&DIRTY));
        while let Some(page) = self.ledger.tables.page(&mut dirty).await? {
            let mut wanted = Vec::new();
            for (path, ()) in page {
                let row = self.ledger.row(&path).await?;
                match row.want {
                    Some(want) => wanted.push((path, want, row)),
                    None => self.plan_removal(&path, &row, self.cut.time).await?,
                }
            }
            let inos = wanted.iter().map(|(_, want, _)| want.binding.ino);
            let answers = self.mount.inspect(inos.collect()).await;
            for (path, want, row) in wanted {
                match (&answers[&want.binding.ino], want.binding.is_directory()) {
                    (answer, true) => {
                        let facts = answer.as_ref().ok().and_then(Option::as_ref);
                        let bits = facts.map_or(DIRECTORY_MODE, |(facts, _)| facts.attr.mode);
                        let is_as_imported =
                            facts.is_some_and(|(facts, _)| facts.history.is_as_imported());
                        match self.buffer.is_some() && is_as_imported && want.placed == 0 {
                            true => self.ledger.record_directory(&path).await?,
                            false => self.plan_directory(&path, &want, bits).await?,
                        }
                    }
                    (Ok(Some((facts, writer))), _) => {
                        let file = ChangedFile {
                            path,
                            row,
                            facts: facts.clone(),
                            lingers: false,
                            is_log: false,
                        };
                        self.examine_file(file, *writer, &mut findings).await?
                    }
                    (Ok(None), _) => findings.vanished.push((path, want.size.unwrap_or(0))),
                    (Err(error), _) => {
                        findings.failed.merge(self.ledger.failure(&path, error));
                        findings.is_permanent = true;
                    }
                }
            }
        }
        self.queue_logs(&mut findings).await?;
        Ok(findings)
    }

    async fn plan_removal(&mut self, path: &[u8], row: &Row, now: Stamp) -> Result<()> {
        let vacated = row.pending.as_ref().and_then(|pending| pending.vacated);
        // Of what goes at once, the newest goes first, so that no marker outlasts its shards.
        let place = match &row.have {
            Some(have) if have.binding.is_directory() => u64::MAX - components(path).count() as u64,
            have => (u64::MAX / 2).saturating_sub(have.as_ref().map_or(0, |have| have.finished)),
        };
        let position = (vacated.map_or(now, |(at, _)| at), place);
        self.ledger.update(path, |row| row.set_step(position, Step::Remove)).await
    }

    async fn plan_directory(&mut self, path: &[u8], want: &Want, bits: u32) -> Result<()> {
        if self.mode == Mode::Last {
            let height = u32::MAX - components(path).count() as u32;
            let key = [&height.to_be_bytes(), path].concat();
            self.ledger.tables.set(&DIRS, &key, Some(&want.binding.ino));
        }
        self.ledger
            .update(path, |row| {
                if self.mode != Mode::Last
                    && row.have.as_ref().is_some_and(|it| it.binding == want.binding)
                {
                    row.pending = None;
                }
                row.set_step((want.placed, 0), Step::Directory { mode: bits });
            })
            .await
    }

    async fn examine_file(
        &mut self,
        mut file: ChangedFile,
        writer: Option<Writer>,
        findings: &mut Findings,
    ) -> Result<()> {
        if let Some(stub) = &file.facts.stub {
            if (Some(stub.buffer), &stub.path) == (self.buffer, &file.path) {
                return self.note_untouched(&file, stub).await;
            } else if self.skips_stubs && file.facts.attr.kind() == Kind::File {
                return self.ledger.update(&file.path, |row| row.pending = None).await;
            }
        }
        let Facts { attr, history, failed, .. } = &mut file.facts;
        if attr.kind() == Kind::Special {
            self.ledger.outcome.skipped_count += 1;
            return self.ledger.update(&file.path, |row| row.pending = None).await;
        }
        let is_bare =
            attr.kind() == Kind::File && !attr.immutable && history.changed == history.began;
        let is_in_doubt = writer.is_none() || self.mount.may_have_missed_a_kill(history.began);
        let left_open = history
            .left_open(writer.map(|_| self.mount.vfs.open_writers.run_id()), &self.mount.rpc.map());
        let (abandoned, writer) =
            (history.abandoned().or(left_open), writer.unwrap_or(Writer::None));
        let is_later = history.changed.max(abandoned.unwrap_or(0)) > self.cut.time;
        let has_only_grown = history.appended && history.began <= self.cut.time;
        if is_later && has_only_grown {
            // The lines after the cut may tell of files that are not in it.
            attr.size = attr.size.min(file.row.want.and_then(|it| it.size).unwrap_or(attr.size));
        }
        let state = match (*failed, abandoned, writer) {
            (Some(errno), ..) => FileState::Damaged(errno),
            (_, Some(at), Writer::None) if !is_later => FileState::Abandoned(at),
            (.., Writer::None) if is_bare && is_in_doubt && !is_later => FileState::Empty,
            (.., Writer::None) if !is_later || has_only_grown => FileState::Whole,
            // It was closed after the cut. The next one has it, if there is a next one.
            (.., Writer::None) if self.mode == Mode::Last && history.began <= self.began => {
                findings.vanished.push((file.path, attr.size));
                return Ok(());
            }
            _ => {
                file.is_log = history.appended || writer == Writer::Synced;
                if writer != Writer::None || self.mode != Mode::Last {
                    findings.open.push(file);
                }
                return Ok(());
            }
        };
        self.queue(&file, state, findings).await
    }

    /// Enters a file whose stub stands for its own path.
    async fn note_untouched(
        &mut self,
        ChangedFile { path, facts, .. }: &ChangedFile,
        stub: &Stub,
    ) -> Result<()> {
        self.ledger
            .update(path, |row| {
                let Some(want) = row.want else { return };
                let have =
                    Have::of_stub(want.binding, stub, (facts.version(), facts.history.rewrites));
                // A load that has failed leaves bytes.
                row.have = Some(Have {
                    finished: facts.history.changed,
                    is_evictable: facts.has_bytes,
                    ..have
                });
                row.pending = None;
            })
            .await
    }

    /// Queues the open files that are to be copied as they are.
    async fn queue_logs(&mut self, findings: &mut Findings) -> Result<()> {
        let has_others = findings.queued.files > 0 || self.ledger.has_any(&STEPS).await?;
        let (now, earlier) = (Instant::now(), std::mem::take(self.open_files));
        let mut open = std::mem::take(&mut findings.open);
        for file in &mut open {
            let Facts { attr, history, .. } = &file.facts;
            let new = OpenTimes { first: now, copied: now, grown: (now, attr.size) };
            let mut seen = *earlier.get(&file.path).unwrap_or(&new);
            seen.grown.1 = seen.grown.1.min(attr.size);
            if attr.size - seen.grown.1 >= LINGERING_BYTES {
                seen.grown = new.grown;
            }
            let age = now - seen.first;
            file.lingers = now - seen.grown.0 >= LINGERING_TIME || age >= WRITING_TIME_MAX;
            let is_slow = attr.size < LINGERING_BYTES * age.as_secs() / LINGERING_TIME.as_secs();
            let span = Duration::from_nanos(history.changed.saturating_sub(history.began));
            let is_log =
                file.is_log || file.lingers && is_slow && span >= LOG_SPAN && history.rewrites < 2;
            let interval = LOG_INTERVAL + Duration::from_secs(attr.size / LOG_BYTES_PER_SECOND);
            let is_due = self.mode == Mode::Awaited
                || now - seen.copied >= interval.min(LOG_INTERVAL_MAX)
                // Its earlier lines may have been finished before those others.
                || has_others && history.appended;
            if self.mode == Mode::Last || is_log && is_due {
                seen.copied = now;
                self.queue(file, FileState::Open, findings).await?;
            }
            self.open_files.insert(file.path.clone(), seen);
        }
        findings.open = open;
        Ok(())
    }

    async fn queue(
        &mut self,
        file: &ChangedFile,
        state: FileState,
        findings: &mut Findings,
    ) -> Result<()> {
        let ChangedFile { path, row, facts, .. } = file;
        let (version, whole) = (facts.version(), state == FileState::Whole);
        let is_saved = |have: &Option<Have>| have.as_ref().is_some_and(|it| it.version == version);
        // An old file that is only open has not changed.
        if (self.mode != Mode::Last || facts.history.is_as_imported())
            && state == FileState::Open
            && (is_saved(&row.have) || is_saved(&row.beside))
        {
            return Ok(());
        }
        // What others have done to a buffer's file since stands, as it would without Mayfly.
        if (self.mode != Mode::Last || self.buffer.is_some()) && whole && is_saved(&row.have) {
            return self
                .ledger
                .update(path, |row| {
                    row.pending = None;
                    if let (Some(have), Some(want)) = (&mut row.have, row.want) {
                        (have.whole, have.binding) = (true, want.binding);
                        have.is_evictable =
                            self.buffer.is_some() && facts.has_bytes && !path.is_empty();
                    }
                })
                .await;
        }
        let replaceable = row.have.as_ref().filter(|have| !have.whole || have.is_start_of(facts));
        let mut task = CopyTask::new(facts.clone(), state, replaceable.map(|have| have.file_id));
        // A crash can leave half of an append, which only a log can bear.
        let is_log = facts.history.appended || state == FileState::Open;
        let has_stayed = row.pending.as_ref().is_some_and(|pending| pending.vacated.is_none());
        task.extends =
            is_log && has_stayed && row.have.as_ref().is_some_and(|it| it.is_start_of(facts));
        let ino = facts.attr.ino;
        task.inherits =
            is_imported(ino) && row.have.as_ref().is_some_and(|it| it.binding.ino == ino);
        task.spare =
            self.ledger.take_spare(&draft_key(version, self.in_s3.then_some(path))).await?;
        self.ledger.tables.set(&COPY_TASKS, path, Some(&task));
        findings.queued += Totals::file(facts.attr.size);
        Ok(())
    }
}
