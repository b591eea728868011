//! Write-back: brings a destination up to a state that the job's tree really had.
//!
//! Stage-outs and drains are both made of *attempts*, which one daemon leads:
//!
//! 1. [`cut`]: bring the [`ledger`] up to one moment, on all nodes.
//! 2. [`examine`]: find out which of the changed files were finished by then.
//! 3. [`copy`]: have all daemons copy those into drafts, in a hidden [`area`] of the destination.
//! 4. [`holds`]: stop here if a draft is missing, or a folder is in the middle of a rewrite.
//! 5. [`publish`]: give the drafts their names in the job's order, and then follow its [`removals`].
//!
//! Drafts outlast an attempt, so the next one only has to copy what has changed since.

mod area;
mod arrivals;
mod content;
mod copy;
mod cut;
mod destination;
mod ending;
mod examine;
mod export;
mod holds;
mod ledger;
mod listing;
mod posix;
mod publish;
mod ranges;
mod removals;
mod tables;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use mayfly_protocol::Errno;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::area::Area;
use self::cut::{Cut, Tracker};
use self::destination::Destination;
use self::examine::{Findings, Sighting};
pub(crate) use self::export::ExportFile;
use self::holds::Holds;
use self::ledger::{Ledger, NOTES, Note, STEPS};
pub(crate) use self::ranges::WriteRange;
use self::tables::{Cursor, Tables};
use super::manifest::Manifest;
use super::outside::{Folder, Place, join};
use super::{Failure, Outcome, Progress, Totals, printable};
use crate::clock::Stamp;
use crate::error::{Error, Result};
use crate::node::Node;

/// A ledger gets one part in this many of the daemon's memory for changes, and as much for a cache.
const MEMORY_SHARE: u64 = 32;
/// Unless a transfer has a deadline of its own, it gives up after so many of the instance's.
const PATIENCE_IN_DEADLINES: u32 = 3;
const PAUSE_AFTER_CHANGE: Duration = Duration::from_millis(10);
const PAUSE_WHILE_HELD: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE_MIN: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE_MAX: Duration = Duration::from_secs(5);

/// What goes where.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Route {
    pub path: Vec<u8>,
    pub place: Place,
    /// The destination, for people.
    pub label: String,
    /// What the job deletes is removed there too.
    pub deletes: bool,
    pub is_drain: bool,
}

impl Route {
    /// The same for every try at this transfer, over restarts too, and different in another job.
    pub(super) fn tag(&self, node: &Node) -> u64 {
        let parts = [&self.path, &[0, self.is_drain.into()][..], self.label.as_bytes()];
        xxh3_64_with_seed(&parts.concat(), node.identity.birth)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Background,
    /// Somebody waits for all that is finished.
    Awaited,
    /// Takes open files too, trusts nothing that the ledger says of the destination, and gives
    /// folders their modes and times.
    Last,
}

/// Why an attempt has not brought the destination up to its cut.
pub(super) enum Setback {
    /// A folder is being rewritten.
    Held,
    /// Files of the cut were changed or removed before they could be copied.
    Changed(Vec<Vec<u8>>),
    Failed {
        outcome: Box<Outcome>,
        is_transient: bool,
    },
}

impl Setback {
    fn failed(outcome: Outcome, is_transient: bool) -> Setback {
        Setback::Failed { outcome: Box::new(outcome), is_transient }
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Setback {
        let is_transient = error.errno == Errno::EAGAIN;
        Setback::failed(Outcome::refused(error), is_transient)
    }
}

/// What can be read of a write-back while it is at work.
#[derive(Default)]
pub(super) struct Gauges {
    pub published: Cell<Totals>,
    pub pending: Cell<Totals>,
    pub progress: Cell<Progress>,
    /// The destination, during an attempt.
    pub top: RefCell<Option<Folder>>,
}

pub(super) struct WriteBack {
    node: Node,
    pub route: Route,
    pub manifest: Option<Manifest>,
    gauges: Rc<Gauges>,
    tracker: Tracker,
    ledger: Ledger,
    area: Option<Area>,
    /// What dead jobs have left at the destination has been cleared.
    is_swept: bool,
    /// An earlier try has left files in the bucket, which are looked for before any is sent.
    bucket_has_leftovers: bool,
    /// The top of the latest cut, from that of the mount.
    top: Vec<u8>,
    /// When the last copy was asked for.
    began: Stamp,
    sightings: BTreeMap<Vec<u8>, Sighting>,
    holds: Holds,
    /// Old names of renamed files that are not yet saved under their new ones.
    deferred_removals: Vec<Vec<u8>>,
    /// Until one fails, a folder gets its name in one step.
    swaps_folders: bool,
    /// What has arrived since [`WriteBack::report`] was last called.
    outcome: Outcome,
}

impl WriteBack {
    pub(super) fn new(node: &Node, route: Route, gauges: Rc<Gauges>) -> WriteBack {
        let path = node.settings.scratch.join(format!("ledger-{:016x}", route.tag(node)));
        let tables = Tables::open(path, (node.settings.memory_bytes / MEMORY_SHARE) as usize);
        WriteBack {
            node: node.clone(),
            tracker: Tracker::new(node, &route.path),
            top: route.path.clone(),
            route,
            manifest: None,
            gauges,
            ledger: Ledger { tables, drafted: Totals::default() },
            area: None,
            is_swept: false,
            bucket_has_leftovers: false,
            began: 0,
            sightings: BTreeMap::new(),
            holds: Holds::default(),
            deferred_removals: Vec::new(),
            swaps_folders: true,
            outcome: Outcome::default(),
        }
    }

    /// Makes attempts until one succeeds. A destination that is down or full, or files that keep
    /// changing, are given `patience`.
    pub(super) async fn settle(&mut self, mode: Mode, patience: Option<Duration>) -> Outcome {
        let patience = patience.unwrap_or(self.node.settings.deadline * PATIENCE_IN_DEADLINES);
        if mode == Mode::Last {
            self.tracker.forget();
            (self.is_swept, self.began) = (false, self.node.clock.tick());
        }
        let (mut troubled_since, mut looks_twice) = (None, mode == Mode::Awaited);
        let mut pause = PAUSE_AFTER_FAILURE_MIN;
        let mut reconsidered = self.reconsider_refusals().await;
        let (failure, is_transient) = loop {
            let (started, drafted) = (Instant::now(), self.ledger.drafted);
            let attempt = match std::mem::replace(&mut reconsidered, Ok(())) {
                Ok(()) => self.attempt(mode).await,
                Err(error) => Err(error.into()),
            };
            let mut is_over = || {
                let since = if self.ledger.drafted == drafted { started } else { Instant::now() };
                troubled_since.get_or_insert(since).elapsed() >= patience
            };
            match attempt {
                // What a killed writer has left is committed by the first look at it.
                Ok(true) if std::mem::take(&mut looks_twice) => {}
                Ok(_) => return self.report(mode).await,
                Err(Setback::Held) => sleep(PAUSE_WHILE_HELD).await,
                Err(Setback::Changed(paths)) if is_over() => {
                    let failure = |path: &Vec<u8>| self.failure(path, super::inside::stale());
                    break (paths.iter().map(failure).collect(), false);
                }
                Err(Setback::Changed(_)) => sleep(PAUSE_AFTER_CHANGE).await,
                Err(Setback::Failed { outcome, is_transient }) if !is_transient || is_over() => {
                    break (*outcome, is_transient);
                }
                Err(Setback::Failed { .. }) => {
                    sleep(pause).await;
                    pause = (2 * pause).min(PAUSE_AFTER_FAILURE_MAX).min(patience / 4);
                }
            }
        };
        let mut outcome = self.report(mode).await;
        outcome.merge(failure);
        if mode == Mode::Last {
            outcome.waiting = self.give_up(!is_transient).await;
        }
        outcome
    }

    /// Returns whether there is more to look at without any signal from the change logs.
    pub(super) async fn attempt(&mut self, mode: Mode) -> Result<bool, Setback> {
        self.reconsider_companions()?;
        let cut = self.tracker.advance(&mut self.ledger).await?;
        self.top.clone_from(&cut.top);
        if mode != Mode::Last && !cut.missing.is_complete() {
            return Err(Setback::failed(cut.missing, true));
        }
        let mut findings = self.examine(&cut, mode).await?;
        let mut open = Totals::default();
        findings.open.iter().for_each(|file| open += Totals::file(file.facts.attr.size));
        let mut pending = self.ledger.drafted;
        pending += findings.ordered;
        pending += open;
        self.gauges.pending.set(pending);
        let has_more = cut.is_outdated || !findings.open.is_empty();
        let is_ending = mode == Mode::Last && self.ledger.has_folders_to_finish()?;
        if findings.ordered.files == 0
            && !self.ledger.has_any(&STEPS)?
            && self.area.is_none()
            && !is_ending
        {
            self.check_whole(&cut, &mut findings, mode)?;
            return Ok(has_more);
        }
        let destination = self.open_destination(false).await?;
        let gauges = self.gauges.clone();
        let found = Totals { files: pending.files - open.files, bytes: pending.bytes - open.bytes };
        gauges.progress.set(Progress {
            done: self.ledger.drafted,
            found,
            surveyed: true,
            waits_for_s3: false,
        });
        gauges.top.replace(Some(destination.top.clone()));
        destination
            .coordinator
            .job
            .count(|tally| (tally.done, tally.found) = (self.ledger.drafted, found));
        destination.coordinator.surveyed.set(true);
        let work = Box::pin(self.deliver(&destination, &cut, findings, mode));
        // The daemons' first answers come after the first report.
        let report = |it: &Progress| {
            gauges.progress.update(|old| if it.found.files > 0 { *it } else { old })
        };
        let result = destination.coordinator.supervise(work, report).await;
        gauges.top.take();
        if self.route.is_drain {
            self.ledger.tables.save().await;
        }
        result?;
        gauges.pending.set(open);
        Ok(has_more)
    }

    async fn deliver(
        &mut self,
        destination: &Destination,
        cut: &Cut,
        mut findings: Findings,
        mode: Mode,
    ) -> Result<(), Setback> {
        self.remove_spare_drafts(destination).await?;
        self.copy(destination, &mut findings, mode).await?;
        self.check_whole(cut, &mut findings, mode)?;
        if self.set_companions_aside(&mut findings)? {
            self.copy(destination, &mut findings, mode).await?;
            self.check_whole(cut, &mut findings, mode)?;
        }
        if mode != Mode::Last {
            self.check_rewrites(destination, cut, &findings, mode).await?;
        }
        self.publish(destination, mode).await?;
        self.follow_removals(destination).await?;
        self.close_area(destination).await?;
        if mode == Mode::Last {
            self.finish(destination).await?;
        }
        Ok(())
    }

    /// Has the next attempt try again what the destination has refused.
    pub(super) async fn reconsider_refusals(&mut self) -> Result<()> {
        let mut notes = Cursor::all(&NOTES);
        while let Some(page) = self.ledger.tables.page(&mut notes).await? {
            for (path, ()) in page {
                if let Some(Note::Refused(_)) = self.ledger.row(&path)?.note {
                    self.ledger.reconsider(&path)?;
                }
            }
        }
        Ok(())
    }

    /// What has arrived since the last call, and all that is still wrong with single files.
    pub(super) async fn report(&mut self, mode: Mode) -> Outcome {
        let (mut outcome, mut notes) = (std::mem::take(&mut self.outcome), Cursor::all(&NOTES));
        let listed = async {
            while let Some(page) = self.ledger.tables.page(&mut notes).await? {
                let mut part = Outcome::default();
                for (path, ()) in page {
                    let (list, reason) = match self.ledger.row(&path)?.note {
                        Some(Note::Refused(reason)) => (&mut part.failed, reason),
                        Some(Note::Damaged(reason)) if mode == Mode::Last => {
                            (&mut part.failed, reason)
                        }
                        Some(Note::Damaged(reason) | Note::Unfinished(reason)) => {
                            (&mut part.unfinished, reason)
                        }
                        None => continue,
                    };
                    list.push(Failure { path: printable(&join(&self.top, &path)), reason });
                }
                part.failed_count = part.failed.len() as u64;
                outcome.merge(part);
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = listed.await {
            outcome.merge(Outcome::refused(error));
        }
        outcome
    }

    /// Frees the ledger's room in scratch.
    pub(super) fn close(self) {
        self.ledger.tables.remove();
    }

    fn failure(&self, path: &[u8], reason: impl std::fmt::Display) -> Outcome {
        Outcome::failure(&join(&self.top, path), reason)
    }

    /// The setback for an error of the destination at one path.
    fn setback(&self, path: &[u8], error: std::io::Error) -> Setback {
        let is_transient = super::outside::is_transient(&error);
        Setback::failed(self.failure(path, error), is_transient)
    }

    /// Ends a row's change with something that the user has to be told.
    fn note(&mut self, path: &[u8], note: Note) -> Result<()> {
        let (Note::Refused(reason) | Note::Damaged(reason) | Note::Unfinished(reason)) = &note;
        tracing::warn!(path = printable(&join(&self.top, path)), reason, "not staged whole");
        self.ledger.update(path, |row| (row.pending, row.note) = (None, Some(note)))
    }
}
