//! Distributes the files of a cut to the daemons that copy them, and enters the drafts in the
//! ledger.

use std::collections::VecDeque;

use futures::future::join_all;
use futures::stream::{self, FuturesUnordered, StreamExt};
use mayfly_base::Result;
use mayfly_protocol::{Errno, Kind};
use mayfly_vfs::OpenFile;

use super::arrivals;
use super::examine::Findings;
use super::holds::Holds;
use crate::external::Dir;
use crate::job::IO_PERMITS;
use crate::mount::Mount;
use crate::paths::split;
use crate::report::Totals;
use crate::writeback::attempt::Mode;
use crate::writeback::destination::{Destination, posix};
use crate::writeback::export::ExportFile;
use crate::writeback::ledger::{COPY_TASKS, Cursor, Ledger, Note, PAGE, Ready, SPARE_DRAFTS, Step};
use crate::writeback::locality;
use crate::writeback::names::draft_path;
use crate::writeback::task::{CopyResult, CopyTask, Draft, FileId};

/// Few, to leave the daemons to the job.
const BACKGROUND_COPIES_PER_NODE: usize = 8;
const COPIES_MAX: usize = 4096;
/// After so many files have found the destination down or full, no more are tried.
const TRANSIENT_FAILURES_MAX: usize = 256;
/// A copy of this size takes long enough for the job to delete files that are waiting their turn.
const PINNED_COPY_BYTES_MIN: u64 = 16 << 20;
const PINS_MAX: usize = 1024;
const REMOVALS_AT_ONCE: usize = 32;

pub(crate) struct Copier<'a> {
    pub mount: &'a Mount,
    pub ledger: &'a mut Ledger,
    pub holds: &'a mut Holds,
    pub destination: &'a Destination,
    pub mode: Mode,
    /// Each file is hashed for a manifest.
    pub wants_digests: bool,
}

impl Copier<'_> {
    /// Carries out the tasks. Those that fail stay, and are entered in `findings`.
    pub(crate) async fn run(&mut self, findings: &mut Findings) -> Result<()> {
        let Copier { destination, mode, wants_digests, .. } = *self;
        let _pins = self.pin(findings.queued).await?;
        let per_node =
            if mode == Mode::Background { BACKGROUND_COPIES_PER_NODE } else { IO_PERMITS as usize };
        let width = COPIES_MAX.min(per_node * usize::from(self.mount.rpc.map().nodes()));
        let (mut tasks, mut queue) = (Cursor::all(&COPY_TASKS), VecDeque::new());
        let (mut running, mut transient_failures) = (FuturesUnordered::new(), 0);
        loop {
            while running.len() < width && transient_failures < TRANSIENT_FAILURES_MAX {
                if queue.is_empty() {
                    queue.extend(self.ledger.tables.page(&mut tasks).await?.unwrap_or_default());
                }
                let Some((path, mut task)) = queue.pop_front() else { break };
                task.clears = self.has_own_obstacle(&path).await?;
                let dir = self.ledger.row(split(&path).0).await?;
                let is_read_only = |mode: &u32| mode & libc::S_IWUSR == 0;
                task.reopens = destination.buffer.is_some()
                    || matches!(dir.step(), Some(Step::Directory { mode }) if is_read_only(mode));
                let saved = self.saved_elsewhere(&path, &task).await?;
                running.push(async move {
                    let target = destination.target(&path);
                    let result =
                        export(destination, &path, target, &mut task, saved, wants_digests).await;
                    (path, task, result)
                });
            }
            let Some((path, task, result)) = running.next().await else { return Ok(()) };
            match result {
                Ok(result) => {
                    findings.queued.files = findings.queued.files.saturating_sub(1);
                    self.enter(&path, task, result).await?
                }
                Err(error) if error.errno == Errno::ESTALE => {
                    findings.vanished.push((path, task.facts.attr.size))
                }
                Err(error) => {
                    transient_failures += usize::from(error.errno == Errno::EAGAIN);
                    findings.is_permanent |= error.errno != Errno::EAGAIN;
                    findings.failed.merge(self.ledger.failure(&path, error));
                }
            }
        }
    }

    /// Keeps the files of a long copy from being freed, or a job that deletes old checkpoints
    /// faster than they leave would never have one saved. Not if the job may need the space.
    async fn pin(&self, queued: Totals) -> Result<Vec<OpenFile>> {
        if queued.bytes < PINNED_COPY_BYTES_MIN || self.mount.is_short_of_space() {
            return Ok(Vec::new());
        }
        let tasks = self.ledger.tables.read(&mut Cursor::all(&COPY_TASKS), PINS_MAX).await?;
        let opens = tasks.iter().map(|(_, it)| self.mount.pin(it.facts.attr.ino));
        Ok(join_all(opens).await.into_iter().flatten().collect())
    }

    async fn has_own_obstacle(&self, mut path: &[u8]) -> Result<bool> {
        let have = self.ledger.row(path).await?.have;
        let mut found = have.is_some_and(|have| Kind::of(have.binding.mode) != Kind::File);
        while !found && !path.is_empty() {
            path = split(path).0;
            found = self.ledger.row(path).await?.changes_kind();
        }
        Ok(found)
    }

    /// Where the destination has this version under another name.
    async fn saved_elsewhere(
        &self,
        path: &[u8],
        task: &CopyTask,
    ) -> Result<Option<(Vec<u8>, FileId)>> {
        let (attr, version) = (&task.facts.attr, task.facts.version());
        for other in self.ledger.saved_paths(attr.ino).await? {
            let have = self.ledger.row(&other).await?.have.filter(|have| have.version == version);
            if let Some(have) = have.filter(|_| other != path && attr.kind() == Kind::File) {
                return Ok(Some((other, have.file_id)));
            }
        }
        Ok(None)
    }

    async fn enter(&mut self, path: &[u8], mut task: CopyTask, result: CopyResult) -> Result<()> {
        self.ledger.tables.set(&COPY_TASKS, path, None);
        let is_used =
            |spare: &Draft| matches!(&result, CopyResult::Drafted(draft, _) if draft == spare);
        task.spare.take().filter(|spare| !is_used(spare)).inspect(|it| self.ledger.spare(it));
        match result {
            CopyResult::Refused(reason) => self.ledger.note(path, Note::Refused(reason)).await,
            CopyResult::Present(file_id, info) => {
                self.ledger.outcome.unchanged += Totals::file(info.size);
                arrivals::record(
                    self.ledger,
                    self.destination,
                    path,
                    &task,
                    &info,
                    file_id,
                    self.mode,
                )
                .await
            }
            CopyResult::Drafted(draft, info) => {
                let ready = Ready { task, draft, info };
                self.holds.observe(path, &ready, self.mode);
                self.ledger
                    .update(path, |row| {
                        let Some(want) = row.want else { return };
                        let changed = ready.task.facts.history.changed;
                        let position =
                            (want.placed.max(changed), want.binding.stamp.max(changed).max(1));
                        row.set_step(position, Step::File(Box::new(ready)));
                    })
                    .await
            }
        }
    }
}

/// Has the node with most of the file, or else its owner, make a draft. `saved` is a copy at the
/// destination that can serve as one.
pub(crate) async fn export(
    destination: &Destination,
    path: &[u8],
    target: Vec<u8>,
    task: &mut CopyTask,
    saved: Option<(Vec<u8>, FileId)>,
    wants_digest: bool,
) -> Result<CopyResult> {
    let Destination { coordinator, top, area, has_waiting, .. } = destination;
    if let (Dir::Posix(top), Ok(area), Some((from, file_id))) = (top, area, saved) {
        let draft = draft_path(area, &task.facts.attr, task.facts.version());
        let link = move |top: &_, from: &[u8]| posix::link_draft(top, from, file_id, &draft);
        task.is_renamed = top.with(&from, link).await;
    }
    let (job, owner) = (&coordinator.job, task.facts.attr.ino.partition());
    let call = ExportFile {
        spec: job.spec.clone(),
        area: area.clone(),
        has_waiting: *has_waiting,
        path: path.into(),
        target,
        task: task.clone(),
        wants_digest,
    };
    let keeper = locality::keeper(&job.rpc, &task.facts, task.facts.attr.size / 2);
    job.delegate(keeper.unwrap_or(job.rpc.map().primary(owner)), call).await?
}

/// Removes the drafts that no step needs, which frees space at the destination.
pub(crate) async fn remove_spare_drafts(
    ledger: &mut Ledger,
    destination: &Destination,
) -> Result<()> {
    loop {
        let page = ledger.tables.read(&mut Cursor::all(&SPARE_DRAFTS), PAGE).await?;
        if page.is_empty() {
            return Ok(());
        }
        let remove = async |(_, draft): &(_, Draft)| remove_draft(&destination.top, draft).await;
        stream::iter(&page).for_each_concurrent(REMOVALS_AT_ONCE, remove).await;
        page.iter().for_each(|(key, _)| ledger.tables.set(&SPARE_DRAFTS, key, None));
        ledger.tables.pause().await;
    }
}

async fn remove_draft(top: &Dir, draft: &Draft) {
    let removed = match (top, &draft.upload) {
        (Dir::Posix(top), _) => top.with(&draft.path, posix::remove_draft).await,
        (Dir::S3(bucket, _), Some((upload, _))) => bucket.abort(&draft.path, upload).await,
        (Dir::S3(bucket, _), None) => bucket.remove(&draft.path).await,
    };
    if let Err(error) = removed {
        tracing::debug!("cannot remove a draft: {error}");
    }
}
