//! Enters in the ledger what has got its name at the destination.

use super::area::{WAITING, unfinished_name};
use super::destination::Destination;
use super::export::{Exported, Order, State, version_of};
use super::ledger::{Have, Mark, Note, Ready};
use super::{Mode, WriteBack, posix, removals};
use crate::clock::Stamp;
use crate::error::{Error, Result};
use crate::staging::outside::{Folder, join, split};
use crate::staging::{Totals, printable};

impl WriteBack {
    /// Enters a file that has got its name, and removes what that makes useless.
    pub(super) async fn arrive(
        &mut self,
        destination: &Destination,
        path: &[u8],
        Ready { order, draft, exported }: &Ready,
        mark: Mark,
        mode: Mode,
    ) -> Result<()> {
        let (row, target) = (self.ledger.row(path)?, destination.target(path));
        let earlier = if exported.beside { &row.beside } else { &row.have };
        if !order.is_renamed || order.facts.attr.links > 1 {
            self.outcome.copied += Totals::file(exported.size);
            let mut published = self.gauges.published.get();
            published += match earlier.as_ref().filter(|have| have.is_start_of(&order.facts)) {
                Some(have) => {
                    Totals { files: 0, bytes: exported.size.saturating_sub(have.mark.size) }
                }
                None => Totals::file(exported.size),
            };
            self.gauges.published.set(published);
        }
        self.record(path, order, exported, mark, mode)?;
        if let Some(beside) = row.beside.filter(|_| !exported.beside) {
            let name = unfinished_name(&target);
            if removals::remove(&destination.top, &name, Some(beside.mark)).await.is_ok() {
                self.ledger.update(path, |row| row.beside = None)?;
            }
        }
        if matches!(destination.top, Folder::S3(..)) && draft.upload.is_none() {
            self.ledger.spare(draft);
        }
        if destination.has_waiting {
            let name = if exported.beside { unfinished_name(&target) } else { target };
            let waiting = join(WAITING, &name);
            _ = match &destination.top {
                Folder::Posix(top) => top.with(&waiting, posix::remove_with_folders).await,
                Folder::S3(bucket, _) => bucket.remove(&waiting).await,
            };
        }
        Ok(())
    }

    /// Enters that the destination has a file, under its own name or beside that.
    pub(super) fn record(
        &mut self,
        path: &[u8],
        Order { facts, state, .. }: &Order,
        exported: &Exported,
        mark: Mark,
        mode: Mode,
    ) -> Result<()> {
        self.ledger.update(path, |row| {
            let Some(want) = row.want else { return };
            let have = Have {
                binding: want.binding,
                version: version_of(facts),
                rewrites: facts.history.rewrites,
                finished: facts.history.changed,
                whole: matches!(state, State::Whole | State::Empty),
                mark,
                digest: exported.digest,
            };
            *if exported.beside { &mut row.beside } else { &mut row.have } = Some(have);
            // An open file is looked at until it is closed.
            row.pending = row.pending.take().filter(|_| *state == State::Open);
            row.pending
                .iter_mut()
                .for_each(|pending| (pending.step, pending.since) = (None, Stamp::MAX));
        })?;
        let name = if path.is_empty() { self.route.label.as_bytes() } else { path };
        let place = match exported.beside {
            true => format!("; it is saved as {}", printable(split(&unfinished_name(name)).1)),
            false => "; it is saved as it was left".into(),
        };
        let note = match state {
            State::Whole => return Ok(()),
            State::Open if mode != Mode::Last => return Ok(()),
            State::Open => Note::Unfinished(format!("it was still open for writing{place}")),
            State::Empty if !exported.beside => return Ok(()),
            State::Abandoned(_) | State::Empty => {
                Note::Unfinished(format!("its writer was killed, or could not append to it{place}"))
            }
            State::Accompanying => {
                Note::Unfinished(format!("it was saved together with an unfinished file{place}"))
            }
            State::Damaged(errno) => {
                Note::Damaged(format!("a write to it failed: {}{place}", Error::from(*errno)))
            }
        };
        self.note(path, note)
    }

    pub(super) fn record_directory(&mut self, path: &[u8]) -> Result<()> {
        self.ledger.update(path, |row| {
            row.pending = None;
            row.have = row.want.map(|want| Have::of_directory(want.binding));
        })
    }
}
