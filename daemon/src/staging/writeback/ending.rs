//! The end of a copy: what follows a complete one, and what is left of one that is given up.

use std::io::ErrorKind;
use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::Ino;

use super::area::{self, WAITING, area_name, unfinished_name};
use super::destination::Destination;
use super::export::{Arrival, State};
use super::ledger::{FOLDERS, ROWS, Ready, STEPS, Step};
use super::publish::place;
use super::tables::Cursor;
use super::{Setback, WriteBack, copy, posix};
use crate::error::{Error, Result};
use crate::staging::outside::{Directory, Folder, failure, join};
use crate::staging::{manifest, printable};

const HEIGHT_BYTES: usize = size_of::<u32>();

impl WriteBack {
    /// Removes the area, in which nothing is needed any more.
    pub(super) async fn close_area(&mut self, destination: &Destination) -> Result<(), Setback> {
        self.remove_spare_drafts(destination).await?;
        match self.area.take() {
            Some(area) => area.remove().await.map_err(|error| self.setback(b"", error)),
            None => {
                // A full destination may have let only a part of it be made.
                if let Folder::Posix(top) = &destination.top {
                    _ = top.with(&area_name(self.route.tag(&self.node)), posix::remove_tree).await;
                }
                Ok(())
            }
        }
    }

    /// Writes the manifest, and gives the folders their modes and times, the deepest first.
    pub(super) async fn finish(&mut self, destination: &Destination) -> Result<(), Setback> {
        let written = self.write_manifest(destination).await;
        written.map_err(|error| Error::io(format!("cannot write the manifest: {error}")))?;
        let own = area_name(self.route.tag(&self.node));
        if let Folder::S3(bucket, _) = &destination.top {
            // What a killed daemon has left there, no step knows of.
            _ = area::clear_prefix(bucket, &own, Duration::ZERO).await;
        }
        let mut folders = Cursor::all(&FOLDERS);
        while let Some(page) = self.ledger.tables.page(&mut folders).await? {
            for level in
                page.chunk_by(|(one, _), (other, _)| one[..HEIGHT_BYTES] == other[..HEIGHT_BYTES])
            {
                let Folder::Posix(top) = &destination.top else { break };
                let finish = level
                    .iter()
                    .map(|(key, ino)| self.finish_folder(top, &key[HEIGHT_BYTES..], *ino));
                join_all(finish).await.into_iter().collect::<Result<(), Setback>>()?;
            }
            page.iter().for_each(|(key, _)| self.ledger.tables.set(&FOLDERS, key, None));
        }
        Ok(())
    }

    async fn finish_folder(&self, top: &Directory, path: &[u8], ino: Ino) -> Result<(), Setback> {
        // The mount's own mode is not one that the job chose.
        let attr = self.node.get_attr(ino).await.ok().filter(|_| ino != Ino::ROOT);
        let finish = move |top: &Directory, path: &[u8]| {
            let folder = top.descend(path)?;
            if !path.is_empty() {
                area::sweep(&folder, b"");
            }
            attr.map_or_else(|| folder.sync(), |attr| folder.finish(attr.mode, attr.mtime_ns))
        };
        match top.with(path, finish).await {
            // A name that was refused has been reported.
            Err(error) if error.kind() == ErrorKind::NotFound || posix::is_refusal(&error) => {
                Ok(())
            }
            finished => finished.map_err(|error| self.setback(path, error)),
        }
    }

    async fn write_manifest(&mut self, destination: &Destination) -> Result<()> {
        let Some(mut file) = self.manifest.take() else { return Ok(()) };
        let mut rows = Cursor::all(&ROWS);
        while let Some(page) = self.ledger.tables.page(&mut rows).await? {
            let mut lines = Vec::new();
            for (path, row) in page.into_iter().filter(|(_, row)| row.want.is_some()) {
                let target = destination.target(&path);
                let beside = row.beside.map(|have| (unfinished_name(&target), have));
                for (name, have) in row.have.map(|have| (target, have)).into_iter().chain(beside) {
                    let listed = have.digest.map(|it| manifest::lines(&name, have.mark.size, &it));
                    lines.extend(listed.unwrap_or_default());
                }
            }
            file.append(lines).await.map_err(failure)?;
        }
        file.publish().await.map_err(failure)
    }

    /// Leaves the drafts where a person or a retry finds them, and says where that is. Unless the
    /// destination `works`, nothing more is sent to it.
    pub(crate) async fn give_up(&mut self, works: bool) -> Option<String> {
        if self.ledger.drafted.files == 0 && self.area.is_none() {
            return None;
        }
        let destination = self.open_destination(true).await.ok()?;
        let coordinator = &destination.coordinator;
        let shelved =
            coordinator.supervise(Box::pin(self.shelve(&destination, works)), |_| ()).await;
        let name = match shelved {
            Ok(0) => return None,
            Ok(_) => WAITING.to_vec(),
            Err(error) => {
                tracing::warn!(
                    "cannot give the copied files their names in {}: {error}",
                    printable(WAITING)
                );
                destination.area.clone().ok()?
            }
        };
        let label = &self.route.label;
        let folder = match coordinator.job.plan.file {
            Some(_) => label.rsplit_once('/').map_or("", |(folder, _)| folder),
            None => label,
        };
        Some(format!("{folder}/{}", printable(&name)))
    }

    /// Returns the number of files that now wait.
    async fn shelve(&mut self, destination: &Destination, works: bool) -> Result<u64> {
        let (mut steps, mut count, mut trouble) = (Cursor::all(&STEPS), 0, None);
        while let Some((path, row)) = self.next_step(&mut steps)? {
            let Some(ready) = row.ready() else { continue };
            let target = join(WAITING, &destination.target(&path));
            let placed = match (&ready.draft.upload, &trouble) {
                _ if ready.draft.follows.is_some() => Ok(0),
                // The drafts stay in the area, but no upload outlasts its transfer.
                (None, Some(_)) => continue,
                (None, None) => {
                    place(&destination.top, Step::File(Box::new(ready.clone())), &target)
                        .await
                        .map(|_| 1)
                        .map_err(failure)
                }
                (Some(_), None) if works => upload_again(destination, &path, ready, target).await,
                (Some(_), _) => Ok(0),
            };
            match placed {
                Ok(placed) => count += placed,
                Err(error) => trouble = Some(error),
            }
            if ready.draft.path.starts_with(WAITING) {
                self.ledger.update(&path, |row| row.pending.as_mut()?.step.take())?;
            } else if trouble.is_none() || ready.draft.upload.is_some() {
                self.ledger.reconsider(&path)?;
            }
            self.ledger.tables.pause().await;
        }
        self.remove_spare_drafts(destination).await?;
        if let Some(error) = trouble {
            self.area = None;
            return Err(error);
        }
        if let Some(area) = self.area.take() {
            area.remove().await.map_err(failure)?;
        }
        Ok(count)
    }
}

/// An upload is bound to its final key, so what is to wait under another has to be sent again.
async fn upload_again(
    destination: &Destination,
    path: &[u8],
    ready: &Ready,
    target: Vec<u8>,
) -> Result<u64> {
    let mut order = ready.order.clone();
    order.state = if ready.exported.beside { State::Accompanying } else { order.state };
    match copy::export(destination, path, target.clone(), &mut order, None).await? {
        Arrival::Drafted(draft, exported) => {
            place(
                &destination.top,
                Step::File(Box::new(Ready { order, draft, exported })),
                &target,
            )
            .await
            .map_err(failure)?;
            Ok(1)
        }
        Arrival::Present(..) => Ok(1),
        Arrival::Refused(_) => Ok(0),
    }
}
