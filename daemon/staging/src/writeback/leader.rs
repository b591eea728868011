//! The daemon that leads a write-back: it makes attempts, and takes each through its phases.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::clock::Stamp;
use mayfly_base::{Error, Result};
use mayfly_protocol::Errno;
use mayfly_server::api::Settle;
use mayfly_storage::metadata::MetadataStore;
use tokio::time::{Instant, sleep};

use super::attempt::{AttemptError, BufferTop, Mode, Route, Stall, Stats};
use super::destination::{Destination, Opener};
use super::eviction;
use super::ledger::{DIRS, Ledger, STEPS, Tables};
use super::manifest::Manifest;
use super::mirror::{LEADER, Mirror};
use super::names::WAITING;
use super::phases::{
    Copier, Cut, Examiner, Findings, Finisher, Holds, OpenFiles, Publisher, Remover, Tracker,
    keep_outsiders_files, remove_spare_drafts, set_drafts_aside,
};
use crate::external::{DirAddress, blocking};
use crate::job::Jobs;
use crate::location::{Location, Options};
use crate::mount::{Mount, stale};
use crate::paths::as_path;
use crate::report::{Outcome, Progress, Totals, printable};
use crate::settings::Settings;

/// A ledger gets one part in this many of the daemon's memory for changes, and as much for a cache.
const MEMORY_SHARE: u64 = 32;
/// Unless a transfer has a deadline of its own, it gives up after so many of the instance's.
const TIMEOUT_IN_DEADLINES: u32 = 3;
const PAUSE_AFTER_CHANGE: Duration = Duration::from_millis(10);
const PAUSE_WHILE_HELD: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE_MIN: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE_MAX: Duration = Duration::from_secs(5);

/// What every write-back on this daemon is made from.
#[derive(Clone)]
pub(crate) struct WriteBacks {
    pub mount: Rc<Mount>,
    pub metadata: Rc<MetadataStore>,
    pub jobs: Rc<Jobs>,
    pub settings: Rc<Settings>,
    pub memory_bytes: u64,
}

impl WriteBacks {
    pub(super) async fn route(
        &self,
        path: &[u8],
        to: &Location,
        options: &Options,
        is_drain: bool,
        buffer: Option<BufferTop>,
    ) -> anyhow::Result<Route> {
        let address = DirAddress::of(to, options, &self.settings.secret).await?;
        let deletes = is_drain && options.drain_deletes || buffer.is_some();
        Ok(Route { path: path.into(), address, label: to.to_string(), deletes, is_drain, buffer })
    }

    /// Takes up the ledger that an earlier run of the daemon has saved for this route, if any.
    pub(super) fn open(&self, route: Route) -> WriteBack {
        let (Settings { scratch, secret, store_id, .. }, rpc) = (&*self.settings, &self.mount.rpc);
        // A node that leads a drain for the second time starts afresh.
        let term = rpc.map().copies_of(LEADER).primary.id.0 * u32::from(route.is_drain);
        let (tag, has_mirror) =
            (route.tag(store_id ^ u64::from(term)), route.is_drain && rpc.map().has_replicas());
        let (file, memory_bytes) =
            (scratch.join(format!("ledger-{tag:016x}")), self.memory_bytes / MEMORY_SHARE);
        let tables = Tables::open(self.metadata.clone(), file, memory_bytes as usize);
        WriteBack {
            mount: self.mount.clone(),
            settings: self.settings.clone(),
            default_timeout: self.mount.rpc.deadline() * TIMEOUT_IN_DEADLINES,
            tracker: Tracker::new(self.mount.clone(), &route),
            ledger: Ledger { has_mirror, ..Ledger::new(tables, route.path.clone()) },
            mirror: has_mirror.then(|| Mirror::new(rpc, &route, tag)),
            opener: Opener::new(self.jobs.clone(), *secret, tag),
            route,
            manifest: None,
            stats: Rc::default(),
            steps_left: u64::MAX,
            began: 0,
            open_files: OpenFiles::new(),
            holds: Holds::default(),
            deferred_removals: Vec::new(),
            swaps_dirs: true,
            has_had_top: false,
        }
    }
}

pub(super) struct WriteBack {
    pub route: Route,
    pub manifest: Option<Manifest>,
    pub stats: Rc<Stats>,
    pub ledger: Ledger,
    mount: Rc<Mount>,
    settings: Rc<Settings>,
    pub default_timeout: Duration,
    tracker: Tracker,
    opener: Opener,
    mirror: Option<Mirror>,
    holds: Holds,
    /// What the latest attempt has left to do: a file is copied, and then gets its name.
    steps_left: u64,
    // What the phases keep from one attempt to the next.
    began: Stamp,
    open_files: OpenFiles,
    deferred_removals: Vec<Vec<u8>>,
    swaps_dirs: bool,
    has_had_top: bool,
}

impl WriteBack {
    /// Makes attempts until one succeeds. A destination that is down or full, or files that keep
    /// changing, are given `timeout` since the last progress.
    pub(crate) async fn settle(&mut self, mode: Mode, timeout: Option<Duration>) -> Outcome {
        let timeout = timeout.unwrap_or(self.default_timeout);
        if mode == Mode::Last {
            self.tracker.forget();
            (self.opener.is_swept, self.began) = (false, self.mount.rpc.clock().tick());
        }
        let (mut stall, mut looks_twice) = (Stall::new(timeout), mode == Mode::Awaited);
        let mut pause = PAUSE_AFTER_FAILURE_MIN;
        let mut reconsidered = self.ledger.reconsider_refusals().await;
        let (failure, is_transient) = loop {
            let (started, drafted) = (Instant::now(), self.ledger.drafted);
            let attempt = match std::mem::replace(&mut reconsidered, Ok(())) {
                Ok(()) => self.attempt(mode).await,
                Err(error) => Err(error.into()),
            };
            let since = if self.ledger.drafted == drafted { started } else { Instant::now() };
            let mut is_over = || stall.is_too_long(since, self.steps_left);
            match attempt {
                // What a killed writer has left is committed by the first look at it.
                Ok(true) if std::mem::take(&mut looks_twice) => {}
                Ok(_) => {
                    if mode == Mode::Last {
                        self.remove_top_if_gone().await;
                    }
                    return self.ledger.report(mode).await;
                }
                Err(AttemptError::Held) => sleep(PAUSE_WHILE_HELD).await,
                Err(AttemptError::Changed(paths)) if is_over() => {
                    let failure = |path: &Vec<u8>| self.ledger.failure(path, stale());
                    break (paths.iter().map(failure).collect(), false);
                }
                Err(AttemptError::Changed(_)) => sleep(PAUSE_AFTER_CHANGE).await,
                Err(AttemptError::Failed { outcome, is_transient })
                    if !is_transient || is_over() =>
                {
                    break (*outcome, is_transient);
                }
                Err(AttemptError::Failed { .. }) => {
                    sleep(pause).await;
                    pause = (2 * pause).min(PAUSE_AFTER_FAILURE_MAX).min(timeout / 4);
                }
            }
        };
        let mut outcome = self.ledger.report(mode).await;
        outcome.merge(failure);
        if mode == Mode::Last {
            outcome.waiting = self.give_up(!is_transient).await;
        }
        outcome
    }

    /// Returns whether there is more to look at without any signal from the change logs.
    pub(crate) async fn attempt(&mut self, mode: Mode) -> Result<bool, AttemptError> {
        match self.take_over(mode).await {
            // The results must get out with whatever nodes are left.
            Err(_) if mode == Mode::Last => self.mirror = None,
            taken => taken.map_err(|error| Error::new(Errno::EAGAIN, error))?,
        }
        let attempt = Box::pin(self.take_phases(mode)).await;
        if let Some(mirror) = self.mirror.as_mut().filter(|_| mode != Mode::Last) {
            // The next attempt sends what is left.
            _ = mirror.save(&mut self.ledger, self.stats.published.get()).await;
        }
        attempt
    }

    /// Goes on from earlier leaders of a drain, and lets later ones know of this one.
    async fn take_over(&mut self, mode: Mode) -> Result<()> {
        let Some(mirror) = &mut self.mirror else { return Ok(()) };
        if let Some(header) = mirror.restore(&mut self.ledger).await? {
            self.opener.succeed(&header.tags);
            self.stats.published.update(|own| if own.files > 0 { own } else { header.published });
        }
        match mirror.is_signed() || mode == Mode::Last {
            true => Ok(()),
            false => mirror.save(&mut self.ledger, self.stats.published.get()).await,
        }
    }

    async fn take_phases(&mut self, mode: Mode) -> Result<bool, AttemptError> {
        self.holds.reconsider_companions(&mut self.ledger).await?;
        let mut cut = self.tracker.advance(&mut self.ledger).await?;
        if self.mount.rpc.is_salvaging() && cut.missing.is_complete() {
            cut.missing =
                Outcome::refused("too few nodes answer to be sure that these files are the latest");
        }
        self.ledger.top.clone_from(&cut.top);
        let top = self.ledger.row(b"").await?;
        if let Some(BufferTop { name, .. }) = &self.route.buffer
            && !self.has_had_top
            && (top.want.is_some() || top.have.is_some())
        {
            // The last copy must get by without a lost node, and no lookup follows it.
            if mode != Mode::Last {
                let rpc = &self.mount.rpc;
                rpc.call(name.owner(rpc.placement()), Settle(name.clone())).await?;
            }
            self.has_had_top = true;
        }
        if mode != Mode::Last && !cut.missing.is_complete() {
            return Err(AttemptError::failed(cut.missing, true));
        }
        let WriteBack { mount, ledger, open_files, began, .. } = self;
        let in_s3 = matches!(self.route.address, DirAddress::S3 { .. });
        let buffer = self.route.buffer_id();
        let skips_stubs = self.settings.is_rescue && buffer.is_none();
        let mut findings = Examiner {
            mount,
            ledger,
            open_files,
            cut: &cut,
            mode,
            began: *began,
            in_s3,
            buffer,
            skips_stubs,
        }
        .run()
        .await?;
        let mut open = Totals::default();
        findings.open.iter().for_each(|file| open += Totals::file(file.facts.attr.size));
        let mut pending = self.ledger.drafted;
        pending += findings.queued;
        pending += open;
        self.stats.pending.set(pending);
        let has_more = cut.is_outdated || !findings.open.is_empty();
        let is_ending = mode == Mode::Last && self.ledger.has_any(&DIRS).await?;
        if findings.queued.files == 0
            && !self.ledger.has_any(&STEPS).await?
            && self.opener.area.is_none()
            && !is_ending
        {
            self.holds.check_whole(&mut self.ledger, &cut, &mut findings, mode).await?;
            return Ok(has_more);
        }
        let destination =
            Destination { is_last: mode == Mode::Last, ..self.open_destination(false).await? };
        let (stats, coordinator) = (self.stats.clone(), &destination.coordinator);
        let found = Totals { files: pending.files - open.files, bytes: pending.bytes - open.bytes };
        let done = self.ledger.drafted;
        stats.progress.set(Progress { done, found, surveyed: true, waits_for_s3: false });
        stats.top.replace(Some(destination.top.clone()));
        coordinator.job.count(|counts| (counts.done, counts.found) = (done, found));
        coordinator.surveyed.set(true);
        let work = Box::pin(self.deliver(&destination, &cut, &mut findings, mode));
        // The daemons' first answers come after the first report.
        let report =
            |it: &Progress| stats.progress.update(|old| if it.found.files > 0 { *it } else { old });
        let result = coordinator.supervise(work, report).await;
        stats.top.take();
        self.steps_left = 2 * findings.queued.files + self.ledger.drafted.files;
        if self.route.is_drain {
            self.ledger.tables.save().await;
        }
        result?;
        stats.pending.set(open);
        Ok(has_more)
    }

    /// The phases that write to the destination.
    async fn deliver(
        &mut self,
        destination: &Destination,
        cut: &Cut,
        findings: &mut Findings,
        mode: Mode,
    ) -> Result<(), AttemptError> {
        let WriteBack { mount, ledger, holds, stats, swaps_dirs, .. } = self;
        let (deletes, wants_digests) = (self.route.deletes, self.manifest.is_some());
        remove_spare_drafts(ledger, destination).await?;
        for is_first in [true, false] {
            Copier { mount, ledger, holds, destination, mode, wants_digests }.run(findings).await?;
            holds.check_whole(ledger, cut, findings, mode).await?;
            if is_first && !holds.set_companions_aside(ledger, findings).await? {
                break;
            }
        }
        if mode != Mode::Last {
            holds.check_rewrites(ledger, destination, cut, findings, mode).await?;
        }
        if destination.buffer.is_some() {
            keep_outsiders_files(ledger, &destination.top).await?;
        }
        Publisher { ledger, destination, stats, mode, deletes, swaps_dirs }.run().await?;
        Remover { ledger, destination, deletes }.run(&mut self.deferred_removals).await?;
        remove_spare_drafts(ledger, destination).await?;
        self.opener.remove_area(&destination.top).await.map_err(|it| ledger.error_at(b"", it))?;
        if mode == Mode::Last {
            Finisher { mount, ledger, destination }.run(self.manifest.take()).await?;
        }
        Ok(())
    }

    async fn open_destination(&mut self, briefly: bool) -> Result<Destination> {
        let row = self.ledger.row(b"").await?;
        let binding = row.want.map(|want| want.binding).or(row.have.map(|have| have.binding));
        let is_file = binding.is_some_and(|binding| !binding.is_directory());
        self.opener.open(&self.route, &self.ledger.top, is_file, briefly).await.map_err(|error| {
            let label = &self.route.label;
            Error::new(error.errno, format!("cannot write to the destination {label}: {error}"))
        })
    }

    /// Leaves the drafts where a person or a retry finds them, and says where that is. Unless the
    /// destination `works`, nothing more is sent to it.
    pub(super) async fn give_up(&mut self, works: bool) -> Option<String> {
        if self.ledger.drafted.files == 0 && self.opener.area.is_none() {
            return None;
        }
        let destination = self.open_destination(true).await.ok()?;
        let Destination { coordinator, label, .. } = &destination;
        let salvage =
            set_drafts_aside(&mut self.ledger, &mut self.opener.area, &destination, works);
        let name = match coordinator.supervise(Box::pin(salvage), |_| ()).await {
            Ok(0) => return None,
            Ok(_) => WAITING.to_vec(),
            Err(error) => {
                let waiting = printable(WAITING);
                tracing::warn!("cannot give the copied files their names in {waiting}: {error}");
                destination.area.clone().ok()?
            }
        };
        let dir = match coordinator.job.spec.file {
            Some(_) => label.rsplit_once('/').map_or("", |(dir, _)| dir),
            None => label,
        };
        Some(format!("{dir}/{}", printable(&name)))
    }

    /// Removes a buffer's source if the job has removed the buffer's top, and it is empty.
    async fn remove_top_if_gone(&self) {
        if let (Some(_), DirAddress::Posix { path, .. }) =
            (&self.route.buffer, self.route.address.clone())
            && self.ledger.row(b"").await.is_ok_and(|row| row.want.is_none())
            && self.has_had_top
        {
            _ = blocking(move || std::fs::remove_dir(as_path(&path))).await;
        }
    }

    /// Has a buffer's saved files evicted, the oldest first, until they have given up `bytes`.
    /// Returns whether any has.
    pub(super) async fn evict(&mut self, bytes: u64) -> bool {
        let evicted = eviction::evict(
            &self.mount.rpc,
            &mut self.ledger,
            &self.route,
            &self.settings.secret,
            bytes,
        );
        evicted.await.unwrap_or_else(|error| {
            tracing::warn!("cannot evict what is saved in {}: {error}", self.route.label);
            false
        })
    }

    /// Frees the ledger's space in scratch.
    pub(super) async fn close(&mut self) {
        self.ledger.tables.remove().await;
    }
}
