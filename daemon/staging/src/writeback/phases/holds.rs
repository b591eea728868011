//! Decides whether a cut may be published, and which whole files must not replace their copies.
//!
//! A checkpoint that is saved in place is several files of one directory. They wait for each other
//! while one is being rewritten, and if that one is never finished they all go beside the old ones.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use tokio::time::Instant;

use super::cut::Cut;
use super::examine::{ChangedFile, Findings};
use crate::mount::stale;
use crate::paths::split;
use crate::report::Totals;
use crate::writeback::attempt::{AttemptError, Mode};
use crate::writeback::destination::{Destination, stat_file};
use crate::writeback::ledger::{COPY_TASKS, Ledger, Note, Ready};
use crate::writeback::task::FileState;

/// Files below this size that have invalidated every attempt for so long are left out of the cut:
/// they are status or lock files, and must not keep checkpoints from being saved.
const HOT_FILE_BYTES_MAX: u64 = 1 << 20;
const HOT_TIME: Duration = Duration::from_secs(20);
const HOT_TIME_AT_THE_END: Duration = Duration::from_secs(3);
/// A replacement waits this long for the next file of the same save to be opened.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const SETTLING_TIME_MAX: Duration = Duration::from_secs(3);
/// A file that was begun within this time of another's end belongs to the same save.
const SAVE_GAP: Duration = Duration::from_secs(10);
const COMPANIONS_MAX: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct Holds {
    invalid_since: Option<Instant>,
    settling_since: Option<Instant>,
    latest_replacement: Stamp,
    /// Unfinished files whose whole copies stay, and when they were being written.
    unfinished: BTreeMap<Vec<u8>, Range<Stamp>>,
    /// The whole files that the latest attempt has set aside with them.
    companions: Vec<Vec<u8>>,
}

impl Holds {
    pub(crate) fn observe(&mut self, path: &[u8], ready: &Ready, mode: Mode) {
        let history = &ready.task.facts.history;
        if ready.replaces() {
            self.latest_replacement = self.latest_replacement.max(history.changed);
        }
        let ended = match ready.task.state {
            FileState::Abandoned(at) => at,
            FileState::Damaged(_) | FileState::Empty => history.changed,
            FileState::Open if mode == Mode::Last => Stamp::MAX,
            _ => return,
        };
        if ready.info.beside && ready.info.replaces && !history.appended {
            self.unfinished.insert(path.into(), history.began..ended);
        }
    }

    /// Fails unless every file of the cut has a draft.
    pub(crate) async fn check_whole(
        &mut self,
        ledger: &mut Ledger,
        cut: &Cut,
        findings: &mut Findings,
        mode: Mode,
    ) -> Result<(), AttemptError> {
        if !cut.missing.is_complete() || !findings.failed.is_complete() {
            let mut outcome = cut.missing.clone();
            outcome.merge(std::mem::take(&mut findings.failed));
            let is_transient = cut.missing.is_complete() && !findings.is_permanent;
            return Err(AttemptError::failed(outcome, is_transient));
        }
        let vanished = std::mem::take(&mut findings.vanished);
        if vanished.is_empty() {
            self.invalid_since = None;
            return Ok(());
        }
        let invalid_for = self.invalid_since.get_or_insert_with(Instant::now).elapsed();
        let limit = if mode == Mode::Last { HOT_TIME_AT_THE_END } else { HOT_TIME };
        if invalid_for < limit || vanished.iter().any(|(_, size)| *size >= HOT_FILE_BYTES_MAX) {
            return Err(AttemptError::Changed(
                vanished.into_iter().map(|(path, _)| path).collect(),
            ));
        }
        for (path, _) in vanished.iter().filter(|_| mode == Mode::Last) {
            ledger.tables.set(&COPY_TASKS, path, None);
            ledger.note(path, Note::Refused(stale().to_string())).await?;
        }
        Ok(())
    }

    /// Fails while a file is being rewritten that what is to be published may depend on.
    pub(crate) async fn check_rewrites(
        &mut self,
        ledger: &Ledger,
        destination: &Destination,
        cut: &Cut,
        findings: &Findings,
        mode: Mode,
    ) -> Result<(), AttemptError> {
        for file in findings.open.iter().filter(|file| !file.lingers) {
            if Holds::holds_back(ledger, destination, file).await? {
                return Err(AttemptError::Held);
            }
        }
        let age = Duration::from_nanos(cut.time.saturating_sub(self.latest_replacement));
        if mode == Mode::Background
            && age < SETTLING_TIME
            && self.settling_since.get_or_insert_with(Instant::now).elapsed() < SETTLING_TIME_MAX
        {
            return Err(AttemptError::Held);
        }
        self.settling_since = None;
        Ok(())
    }

    async fn holds_back(
        ledger: &Ledger,
        destination: &Destination,
        file: &ChangedFile,
    ) -> Result<bool> {
        let ChangedFile { path, row, facts, .. } = file;
        if facts.history.appended {
            return Ok(false);
        }
        // Its earlier content never arrived, and a marker for that may be among the drafts.
        if row.pending.as_ref().is_some_and(|pending| facts.history.began > pending.since) {
            return Ok(true);
        }
        if ledger.replacements_in(split(path).0, 2).await?.iter().all(|other| other == path) {
            return Ok(false);
        }
        Ok(match &row.have {
            Some(have) => have.whole && !have.is_start_of(facts),
            None => {
                matches!(stat_file(&destination.top, &destination.target(path)).await, Ok(Some(_)))
            }
        })
    }

    /// Queues the files that were saved with an unfinished one anew, to go beside their old copies.
    /// Returns whether there are any.
    pub(crate) async fn set_companions_aside(
        &mut self,
        ledger: &mut Ledger,
        findings: &mut Findings,
    ) -> Result<bool> {
        for (path, span) in self.unfinished.clone() {
            let row = ledger.row(&path).await?;
            let is_published = row.pending.is_none() && row.note.is_some();
            if !is_published && !row.ready().is_some_and(|ready| ready.info.beside) {
                self.unfinished.remove(&path);
                continue;
            }
            let mut others = Vec::new();
            for other in ledger.replacements_in(split(&path).0, COMPANIONS_MAX).await? {
                let ready = ledger.row(&other).await?.ready().cloned();
                let ready = ready.filter(|ready| ready.task.state == FileState::Whole);
                others.extend(ready.map(|ready| (other, ready)));
            }
            others.sort_by_key(|(_, ready)| std::cmp::Reverse(ready.task.facts.history.changed));
            let mut start = span.start;
            for (other, Ready { mut task, draft, .. }) in others {
                let (began, ended) = (task.facts.history.began, task.facts.history.changed);
                let came_before = began < span.start && ended + SAVE_GAP.as_nanos() as u64 > start;
                let came_alongside = span.contains(&began) && are_numbered_alike(&path, &other);
                if came_before || came_alongside {
                    start = start.min(began);
                    (task.state, task.spare) = (FileState::Accompanying, Some(draft));
                    ledger.clear_step(&other).await?;
                    ledger.tables.set(&COPY_TASKS, &other, Some(&task));
                    findings.queued += Totals::file(task.facts.attr.size);
                    self.companions.push(other);
                }
            }
        }
        Ok(!self.companions.is_empty())
    }

    /// The unfinished file may be saved again, whole, before its companions have been published.
    pub(crate) async fn reconsider_companions(&mut self, ledger: &mut Ledger) -> Result<()> {
        for path in std::mem::take(&mut self.companions) {
            if ledger.row(&path).await?.pending.is_some() {
                ledger.reconsider(&path).await?;
            }
        }
        Ok(())
    }
}

/// Whether two names differ only in their numbers, as the shards of one checkpoint do.
fn are_numbered_alike(one: &[u8], other: &[u8]) -> bool {
    let letters =
        |path: &[u8]| Vec::from_iter(path.iter().copied().filter(|it| !it.is_ascii_digit()));
    letters(one) == letters(other)
}
