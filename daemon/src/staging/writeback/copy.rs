//! Deals the files of a cut out to the daemons that copy them, and enters the drafts in the ledger.

use std::collections::VecDeque;

use futures::future::join_all;
use futures::stream::{self, FuturesUnordered, StreamExt};
use mayfly_protocol::{Errno, Kind};

use super::destination::Destination;
use super::examine::Findings;
use super::export::{Arrival, Draft, ExportFile, Order, draft_key, draft_path, version_of};
use super::ledger::{Mark, Note, ORDERS, Ready, SPARE_DRAFTS, Step};
use super::tables::{Cursor, PAGE};
use super::{Mode, WriteBack, posix};
use crate::error::Result;
use crate::fs::OpenFile;
use crate::staging::inside::caller;
use crate::staging::outside::{Folder, Place, split};
use crate::staging::{LANES, Totals};

/// Few, to leave the daemons to the job.
const BACKGROUND_COPIES_PER_NODE: usize = 8;
const COPIES_MAX: usize = 4096;
/// After so many files have found the destination down or full, no more are tried.
const TRANSIENT_FAILURES_MAX: usize = 256;
/// A copy of this size takes long enough for the job to delete files that are waiting their turn.
const PINNED_COPY_BYTES_MIN: u64 = 16 << 20;
const PINS_MAX: usize = 1024;
const REMOVALS_AT_ONCE: usize = 32;

impl WriteBack {
    /// Carries out the orders. Those that fail stay, and are entered in `findings`.
    pub(super) async fn copy(
        &mut self,
        destination: &Destination,
        findings: &mut Findings,
        mode: Mode,
    ) -> Result<()> {
        let _pins = self.pin(findings.ordered).await?;
        let per_node =
            if mode == Mode::Background { BACKGROUND_COPIES_PER_NODE } else { LANES as usize };
        let width = COPIES_MAX.min(per_node * usize::from(self.node.settings.nodes));
        let (mut orders, mut queue) = (Cursor::all(&ORDERS), VecDeque::new());
        let (mut running, mut transient_failures) = (FuturesUnordered::new(), 0);
        loop {
            while running.len() < width && transient_failures < TRANSIENT_FAILURES_MAX {
                if queue.is_empty() {
                    queue.extend(self.ledger.tables.page(&mut orders).await?.unwrap_or_default());
                }
                let Some((path, mut order)) = queue.pop_front() else { break };
                order.clears = self.has_own_obstacle(&path)?;
                let folder = self.ledger.row(split(&path).0)?;
                order.reopens = matches!(folder.step(), Some(Step::Directory { mode }) if mode & libc::S_IWUSR == 0);
                let saved = self.saved_elsewhere(&path, &order)?;
                running.push(async move {
                    let target = destination.target(&path);
                    let arrival = export(destination, &path, target, &mut order, saved).await;
                    (path, order, arrival)
                });
            }
            let Some((path, order, arrival)) = running.next().await else { return Ok(()) };
            match arrival {
                Ok(arrival) => self.enter(&path, order, arrival, mode)?,
                Err(error) if error.errno == Errno::ESTALE => {
                    findings.vanished.push((path, order.facts.attr.size))
                }
                Err(error) => {
                    transient_failures += usize::from(error.errno == Errno::EAGAIN);
                    findings.is_hopeless |= error.errno != Errno::EAGAIN;
                    findings.failed.merge(self.failure(&path, error));
                }
            }
        }
    }

    /// Keeps the files of a long copy from being freed, or a job that deletes old checkpoints
    /// faster than they leave would never have one saved. Not if the job may need the room.
    async fn pin(&self, ordered: Totals) -> Result<Vec<OpenFile>> {
        let (node, space) = (&self.node, self.node.own_space());
        if ordered.bytes < PINNED_COPY_BYTES_MIN || space.free_bytes < space.total_bytes / 2 {
            return Ok(Vec::new());
        }
        let orders = self.ledger.tables.read(&mut Cursor::all(&ORDERS), PINS_MAX)?;
        let caller = caller(node);
        let opens =
            orders.iter().map(|(_, it)| node.open(&caller, it.facts.attr.ino, libc::O_PATH));
        Ok(join_all(opens).await.into_iter().flatten().collect())
    }

    fn has_own_obstacle(&self, mut path: &[u8]) -> Result<bool> {
        let have = self.ledger.row(path)?.have;
        let mut found = have.is_some_and(|have| Kind::of(have.binding.mode) != Kind::File);
        while !found && !path.is_empty() {
            path = split(path).0;
            found = self.ledger.row(path)?.changes_kind();
        }
        Ok(found)
    }

    /// Where the destination has this version under another name.
    fn saved_elsewhere(&self, path: &[u8], order: &Order) -> Result<Option<(Vec<u8>, Mark)>> {
        let (attr, version) = (&order.facts.attr, version_of(&order.facts));
        for other in self.ledger.saved_paths(attr.ino)? {
            let have = self.ledger.row(&other)?.have.filter(|have| have.version == version);
            if let Some(have) = have.filter(|_| other != path && attr.kind() == Kind::File) {
                return Ok(Some((other, have.mark)));
            }
        }
        Ok(None)
    }

    fn enter(&mut self, path: &[u8], mut order: Order, arrival: Arrival, mode: Mode) -> Result<()> {
        self.ledger.tables.set(&ORDERS, path, None);
        let is_used =
            |spare: &Draft| matches!(&arrival, Arrival::Drafted(draft, _) if draft == spare);
        order.spare.take().filter(|spare| !is_used(spare)).inspect(|it| self.ledger.spare(it));
        match arrival {
            Arrival::Refused(reason) => self.note(path, Note::Refused(reason)),
            Arrival::Present(mark, exported) => {
                self.outcome.unchanged += Totals::file(exported.size);
                self.record(path, &order, &exported, mark, mode)
            }
            Arrival::Drafted(draft, exported) => {
                let ready = Ready { order, draft, exported };
                self.holds.observe(path, &ready, mode);
                self.ledger.update(path, |row| {
                    let Some(want) = row.want else { return };
                    let changed = ready.order.facts.history.changed;
                    let position =
                        (want.placed.max(changed), want.binding.stamp.max(changed).max(1));
                    row.set_step(position, Step::File(Box::new(ready)));
                })
            }
        }
    }

    /// An earlier draft of this version, which is then no longer spare.
    pub(super) fn take_spare(&mut self, path: &[u8], version: u64) -> Result<Option<Draft>> {
        let key = draft_key(version, matches!(self.route.place, Place::S3 { .. }).then_some(path));
        let draft = self.ledger.tables.get(&SPARE_DRAFTS, &key)?;
        if draft.is_some() {
            self.ledger.tables.set(&SPARE_DRAFTS, &key, None);
        }
        Ok(draft)
    }

    /// Frees their room at the destination, before more is copied there.
    pub(super) async fn remove_spare_drafts(&mut self, destination: &Destination) -> Result<()> {
        loop {
            let page = self.ledger.tables.read(&mut Cursor::all(&SPARE_DRAFTS), PAGE)?;
            if page.is_empty() {
                return Ok(());
            }
            let remove =
                async |(_, draft): &(_, Draft)| remove_draft(&destination.top, draft).await;
            stream::iter(&page).for_each_concurrent(REMOVALS_AT_ONCE, remove).await;
            page.iter().for_each(|(key, _)| self.ledger.tables.set(&SPARE_DRAFTS, key, None));
            self.ledger.tables.pause().await;
        }
    }
}

/// Has the file's home make a draft. `saved` is a copy at the destination that can serve as one.
pub(super) async fn export(
    destination: &Destination,
    path: &[u8],
    target: Vec<u8>,
    order: &mut Order,
    saved: Option<(Vec<u8>, Mark)>,
) -> Result<Arrival> {
    let Destination { coordinator, top, area, has_waiting } = destination;
    if let (Folder::Posix(top), Ok(area), Some((from, mark))) = (top, area, saved) {
        let draft = draft_path(area, &order.facts.attr, version_of(&order.facts));
        let link = move |top: &_, from: &[u8]| posix::link_draft(top, from, mark, &draft);
        order.is_renamed = top.with(&from, link).await;
    }
    let (job, home) = (&coordinator.job, order.facts.attr.ino.owner());
    let call = ExportFile {
        plan: job.plan.clone(),
        area: area.clone(),
        has_waiting: *has_waiting,
        path: path.into(),
        target,
        order: order.clone(),
    };
    job.delegate(home, call).await?
}

async fn remove_draft(top: &Folder, draft: &Draft) {
    let removed = match (top, &draft.upload) {
        (Folder::Posix(top), _) => top.with(&draft.path, posix::remove_draft).await,
        (Folder::S3(bucket, _), Some((upload, _))) => bucket.abort(&draft.path, upload).await,
        (Folder::S3(bucket, _), None) => bucket.remove(&draft.path).await,
    };
    if let Err(error) = removed {
        tracing::debug!("cannot remove a draft: {error}");
    }
}
