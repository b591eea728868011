//! A destination that is ready to be written, with the job that writes it.
//!
//! A daemon that does not see the area's witness has another disk at the same path, and leaves the
//! work to the coordinator.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use super::area::{self, Area, WAITING, area_name};
use super::{WriteBack, posix};
use crate::error::{Error, Result};
use crate::staging::job::{Coordinator, Direction, Plan};
use crate::staging::outside::{Directory, Folder, Place, Witness, blocking, failure, is_transient};

pub(super) struct Destination {
    pub coordinator: Coordinator,
    /// The destination itself, or for a file the folder that holds it.
    pub top: Folder,
    /// The folder for drafts, or why there is none.
    pub area: Result<Vec<u8>>,
    pub has_waiting: bool,
}

impl Destination {
    /// The place of a path of the ledger, from `top`.
    pub(super) fn target(&self, path: &[u8]) -> Vec<u8> {
        match &self.coordinator.job.plan.file {
            Some(name) if path.is_empty() => name.clone(),
            _ => path.into(),
        }
    }
}

impl WriteBack {
    /// With `briefly`, this daemon's requests do not wait out an outage of S3.
    pub(super) async fn open_destination(&mut self, briefly: bool) -> Result<Destination> {
        self.open(briefly).await.map_err(|error| {
            let label = &self.route.label;
            Error::new(error.errno, format!("cannot write to the destination {label}: {error}"))
        })
    }

    async fn open(&mut self, briefly: bool) -> Result<Destination> {
        let row = self.ledger.row(b"")?;
        let binding = row.want.map(|want| want.binding).or(row.have.map(|have| have.binding));
        let (mut place, file) = match binding.is_none_or(|binding| binding.is_directory()) {
            true => (self.route.place.clone(), None),
            false => {
                self.route.place.parent().map(|(up, name)| (up, Some(name))).map_err(Error::io)?
            }
        };
        if let Place::Posix { path, .. } = place.clone() {
            let make = move || make_durably(Path::new(OsStr::from_bytes(&path)));
            blocking(make).await.map_err(failure)?;
        }
        let mut top = place.open(&self.node.settings.secret).await.map_err(failure)?;
        let name = area_name(self.route.tag(&self.node));
        let sweeps = !std::mem::replace(&mut self.is_swept, true);
        let (area, has_waiting) = match &mut top {
            Folder::Posix(top) => {
                if sweeps {
                    top.with(&name, area::sweep).await;
                }
                let witness = self.hold_area(top, &name).await;
                // Where there can be no area, the coordinator tries each file and says why.
                let absent = Witness { name: name.clone(), version: Default::default() };
                place.set_witness(Some(witness.clone().unwrap_or(absent)));
                let waiting = top.with(WAITING, posix::stat).await;
                (witness.map(|_| name), matches!(waiting, Ok(Some(_))))
            }
            Folder::S3(bucket, _) => {
                let brief = Arc::new(bucket.briefly());
                // A policy may allow writing but not listing.
                if sweeps {
                    let swept = area::sweep_bucket(&brief, &name).await;
                    self.bucket_has_leftovers = swept.unwrap_or_else(|error| {
                        tracing::debug!("cannot clear what dead jobs have left: {error}");
                        is_transient(&error)
                    });
                }
                if briefly {
                    *bucket = brief;
                }
                (Ok(name), self.bucket_has_leftovers)
            }
        };
        let mut plan = Plan::new(&self.node, Direction::Out, &self.top, place, file)?;
        plan.manifest = self.manifest.is_some();
        let coordinator = Coordinator::new(&self.node, plan, top.clone());
        Ok(Destination { coordinator, top, area, has_waiting })
    }

    async fn hold_area(&mut self, top: &Directory, name: &[u8]) -> Result<Witness> {
        let area = match self.area.take() {
            Some(area) if area.is_in(top).await => area,
            _ => Area::claim(top, name).await.map_err(failure)?,
        };
        Ok(self.area.insert(area).witness.clone())
    }
}

/// Makes a directory and those above it, and syncs each new name.
fn make_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    std::fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
        _ => error,
    })?;
    path.ancestors().skip(1).take(missing).try_for_each(|folder| Directory::open(folder)?.sync())
}
