//! Enters in the ledger what has got its name at the destination.

use mayfly_base::clock::Stamp;
use mayfly_base::{Error, Result};

use crate::external::Dir;
use crate::paths::{join, split};
use crate::report::{Totals, printable};
use crate::writeback::attempt::{Mode, Stats};
use crate::writeback::destination::{Destination, posix, remove_if_ours};
use crate::writeback::ledger::{Have, Ledger, Note, Ready};
use crate::writeback::names::{WAITING, unfinished_name};
use crate::writeback::task::{CopyInfo, CopyTask, FileId, FileState};

/// Enters a file that has got its name, and removes what that makes useless.
pub(super) async fn arrive(
    ledger: &mut Ledger,
    destination: &Destination,
    stats: &Stats,
    path: &[u8],
    Ready { task, draft, info }: &Ready,
    file_id: FileId,
    mode: Mode,
) -> Result<()> {
    let (row, target) = (ledger.row(path).await?, destination.target(path));
    let earlier = if info.beside { &row.beside } else { &row.have };
    if !task.is_renamed || task.facts.attr.links > 1 {
        ledger.outcome.copied += Totals::file(info.size);
        let mut published = stats.published.get();
        published += match earlier.as_ref().filter(|have| have.is_start_of(&task.facts)) {
            Some(have) => Totals { files: 0, bytes: info.size.saturating_sub(have.file_id.size) },
            None => Totals::file(info.size),
        };
        stats.published.set(published);
        let history = &task.facts.history;
        if task.state == FileState::Whole && !history.appended && !history.is_as_imported() {
            let now = destination.coordinator.job.rpc.clock().now();
            stats.checkpoints.borrow_mut().note(path, info.size, history.writing(), now);
        }
    }
    record(ledger, destination, path, task, info, file_id, mode).await?;
    if let Some(beside) = row.beside.filter(|_| !info.beside) {
        let name = unfinished_name(&target);
        if remove_if_ours(&destination.top, &name, Some(beside.file_id)).await.is_ok() {
            ledger.update(path, |row| row.beside = None).await?;
        }
    }
    if matches!(destination.top, Dir::S3(..)) && draft.upload.is_none() {
        ledger.spare(draft);
    }
    if destination.has_waiting {
        let name = if info.beside { unfinished_name(&target) } else { target };
        let waiting = join(WAITING, &name);
        _ = match &destination.top {
            Dir::Posix(top) => top.with(&waiting, posix::remove_with_dirs).await,
            Dir::S3(bucket, _) => bucket.remove(&waiting).await,
        };
    }
    Ok(())
}

/// Enters that the destination has a file, under its own name or beside that.
pub(crate) async fn record(
    ledger: &mut Ledger,
    destination: &Destination,
    path: &[u8],
    CopyTask { facts, state, .. }: &CopyTask,
    info: &CopyInfo,
    file_id: FileId,
    mode: Mode,
) -> Result<()> {
    ledger
        .update(path, |row| {
            let Some(want) = row.want else { return };
            let have = Have {
                binding: want.binding,
                version: facts.version(),
                rewrites: facts.history.rewrites,
                finished: facts.history.changed,
                whole: matches!(state, FileState::Whole | FileState::Empty),
                file_id,
                digest: info.digest,
                is_evictable: destination.buffer.is_some() && facts.has_bytes && !path.is_empty(),
            };
            *if info.beside { &mut row.beside } else { &mut row.have } = Some(have);
            // An open file is looked at until it is closed.
            row.pending = row.pending.take().filter(|_| *state == FileState::Open);
            row.pending
                .iter_mut()
                .for_each(|pending| (pending.step, pending.since) = (None, Stamp::MAX));
        })
        .await?;
    let name = if path.is_empty() { destination.label.as_bytes() } else { path };
    let place = match info.beside {
        true => format!("; it is saved as {}", printable(split(&unfinished_name(name)).1)),
        false => "; it is saved as it was left".into(),
    };
    let note = match state {
        FileState::Whole => return Ok(()),
        FileState::Open if mode != Mode::Last => return Ok(()),
        FileState::Open => Note::Unfinished(format!("it was still open for writing{place}")),
        FileState::Empty if !info.beside => return Ok(()),
        FileState::Abandoned(_) | FileState::Empty => {
            Note::Unfinished(format!("its writer was killed, or could not append to it{place}"))
        }
        FileState::Accompanying => {
            Note::Unfinished(format!("it was saved together with an unfinished file{place}"))
        }
        FileState::Damaged(errno) => {
            Note::Damaged(format!("a write to it failed: {}{place}", Error::from(*errno)))
        }
    };
    ledger.note(path, note).await
}
