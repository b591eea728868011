//! Decides whether a cut may be published, and which whole files must not replace their copies.
//!
//! A checkpoint that is saved in place is several files of one folder. They wait for each other
//! while one is being rewritten, and if that one is never finished they all go beside the old ones.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::cut::Cut;
use super::destination::Destination;
use super::examine::{Findings, OpenFile};
use super::export::{State, stat_file};
use super::ledger::{Note, ORDERS, Ready};
use super::{Mode, Setback, WriteBack};
use crate::clock::Stamp;
use crate::error::Result;
use crate::staging::Totals;
use crate::staging::inside::stale;
use crate::staging::outside::split;

/// Files below this size that have spoilt every attempt for so long are left out of the cut: they
/// are status or lock files, and must not keep checkpoints from being saved.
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
pub(super) struct Holds {
    spoilt_since: Option<Instant>,
    settling_since: Option<Instant>,
    latest_replacement: Stamp,
    /// Unfinished files whose whole copies stay, and when they were being written.
    unfinished: BTreeMap<Vec<u8>, Range<Stamp>>,
    /// The whole files that the latest attempt has set aside with them.
    companions: Vec<Vec<u8>>,
}

impl Holds {
    pub(super) fn observe(&mut self, path: &[u8], ready: &Ready, mode: Mode) {
        let history = &ready.order.facts.history;
        if ready.replaces() {
            self.latest_replacement = self.latest_replacement.max(history.changed);
        }
        let ended = match ready.order.state {
            State::Abandoned(at) => at,
            State::Damaged(_) | State::Empty => history.changed,
            State::Open if mode == Mode::Last => Stamp::MAX,
            _ => return,
        };
        if ready.exported.beside && ready.exported.replaces && !history.appended {
            self.unfinished.insert(path.into(), history.began..ended);
        }
    }
}

impl WriteBack {
    /// Fails unless every file of the cut has a draft.
    pub(super) fn check_whole(
        &mut self,
        cut: &Cut,
        findings: &mut Findings,
        mode: Mode,
    ) -> Result<(), Setback> {
        if !cut.missing.is_complete() || !findings.failed.is_complete() {
            let mut outcome = cut.missing.clone();
            outcome.merge(std::mem::take(&mut findings.failed));
            let is_transient = cut.missing.is_complete() && !findings.is_hopeless;
            return Err(Setback::failed(outcome, is_transient));
        }
        let vanished = std::mem::take(&mut findings.vanished);
        if vanished.is_empty() {
            self.holds.spoilt_since = None;
            return Ok(());
        }
        let spoilt = self.holds.spoilt_since.get_or_insert_with(Instant::now).elapsed();
        let limit = if mode == Mode::Last { HOT_TIME_AT_THE_END } else { HOT_TIME };
        if spoilt < limit || vanished.iter().any(|(_, size)| *size >= HOT_FILE_BYTES_MAX) {
            return Err(Setback::Changed(vanished.into_iter().map(|(path, _)| path).collect()));
        }
        for (path, _) in vanished.iter().filter(|_| mode == Mode::Last) {
            self.ledger.tables.set(&ORDERS, path, None);
            self.note(path, Note::Refused(stale().to_string()))?;
        }
        Ok(())
    }

    /// Fails while a file is being rewritten that what is to be published may depend on.
    pub(super) async fn check_rewrites(
        &mut self,
        destination: &Destination,
        cut: &Cut,
        findings: &Findings,
        mode: Mode,
    ) -> Result<(), Setback> {
        for file in findings.open.iter().filter(|file| !file.lingers) {
            if self.holds_back(destination, file).await? {
                return Err(Setback::Held);
            }
        }
        let age = Duration::from_nanos(cut.time.saturating_sub(self.holds.latest_replacement));
        if mode == Mode::Background
            && age < SETTLING_TIME
            && self.holds.settling_since.get_or_insert_with(Instant::now).elapsed()
                < SETTLING_TIME_MAX
        {
            return Err(Setback::Held);
        }
        self.holds.settling_since = None;
        Ok(())
    }

    async fn holds_back(&self, destination: &Destination, file: &OpenFile) -> Result<bool> {
        let OpenFile { path, row, facts, .. } = file;
        if facts.history.appended {
            return Ok(false);
        }
        // Its earlier content never arrived, and a marker for that may be among the drafts.
        if row.pending.as_ref().is_some_and(|pending| facts.history.began > pending.since) {
            return Ok(true);
        }
        if self.ledger.replacements_in(split(path).0, 2)?.iter().all(|other| other == path) {
            return Ok(false);
        }
        Ok(match &row.have {
            Some(have) => have.whole && !have.is_start_of(facts),
            None => {
                matches!(stat_file(&destination.top, &destination.target(path)).await, Ok(Some(_)))
            }
        })
    }

    /// Orders the files that were saved with an unfinished one anew, to go beside their old copies.
    /// Returns whether there are any.
    pub(super) fn set_companions_aside(&mut self, findings: &mut Findings) -> Result<bool> {
        for (path, span) in self.holds.unfinished.clone() {
            let row = self.ledger.row(&path)?;
            let is_published = row.pending.is_none() && row.note.is_some();
            if !is_published && !row.ready().is_some_and(|ready| ready.exported.beside) {
                self.holds.unfinished.remove(&path);
                continue;
            }
            let mut others = Vec::new();
            for other in self.ledger.replacements_in(split(&path).0, COMPANIONS_MAX)? {
                let ready = self.ledger.row(&other)?.ready().cloned();
                let ready = ready.filter(|ready| ready.order.state == State::Whole);
                others.extend(ready.map(|ready| (other, ready)));
            }
            others.sort_by_key(|(_, ready)| std::cmp::Reverse(ready.order.facts.history.changed));
            let mut start = span.start;
            for (other, Ready { mut order, draft, .. }) in others {
                let (began, ended) = (order.facts.history.began, order.facts.history.changed);
                let came_before = began < span.start && ended + SAVE_GAP.as_nanos() as u64 > start;
                let came_alongside = span.contains(&began) && are_numbered_alike(&path, &other);
                if came_before || came_alongside {
                    start = start.min(began);
                    (order.state, order.spare) = (State::Accompanying, Some(draft));
                    self.ledger.update(&other, |row| row.pending.as_mut()?.step.take())?;
                    self.ledger.tables.set(&ORDERS, &other, Some(&order));
                    findings.ordered += Totals::file(order.facts.attr.size);
                    self.holds.companions.push(other);
                }
            }
        }
        Ok(!self.holds.companions.is_empty())
    }

    /// The unfinished file may be saved again, whole, before its companions have been published.
    pub(super) fn reconsider_companions(&mut self) -> Result<()> {
        for path in std::mem::take(&mut self.holds.companions) {
            if self.ledger.row(&path)?.pending.is_some() {
                self.ledger.reconsider(&path)?;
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
