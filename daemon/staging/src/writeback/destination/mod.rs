//! A destination that is ready to be written, with the job that writes it.
//!
//! A daemon that does not see the area's sentinel has another disk at the same path, and leaves the
//! work to the coordinator.

pub(crate) mod area;
mod draft;
pub(crate) mod posix;
mod touched;

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use mayfly_base::{Error, Result, assemble};
use mayfly_protocol::Ino;

pub(crate) use self::area::Area;
pub(crate) use self::draft::{LargeFile, put_file, write_extents};
pub(crate) use self::posix::Known;
pub(crate) use self::touched::Touched;
use super::attempt::Route;
use super::names::{WAITING, area_name};
use super::task::FileId;
use crate::external::{Dir, DirAddress, PosixDir, Sentinel, Stat, blocking, failure, is_transient};
use crate::job::{Coordinator, Jobs};
use crate::paths::as_path;

pub(super) struct Destination {
    pub coordinator: Coordinator,
    /// The destination itself, or for a file the directory that holds it.
    pub top: Dir,
    /// The directory for drafts, or why there is none.
    pub area: Result<Vec<u8>>,
    /// An earlier transfer has left files in [`WAITING`].
    pub has_waiting: bool,
    /// The destination, for people.
    pub label: String,
    /// The name that the area has, or would have.
    pub area_name: Vec<u8>,
    /// Names the buffer, if this is the source of one.
    pub buffer: Option<Ino>,
    /// The job has ended, so nothing will read its files.
    pub is_last: bool,
}

impl Destination {
    /// The place of a path of the ledger, from `top`.
    pub(crate) fn target(&self, path: &[u8]) -> Vec<u8> {
        match &self.coordinator.job.spec.file {
            Some(name) if path.is_empty() => name.clone(),
            _ => path.into(),
        }
    }
}

/// Opens the destination for each attempt, and holds its area in between.
pub(super) struct Opener {
    jobs: Rc<Jobs>,
    secret: [u8; 32],
    area_name: Vec<u8>,
    pub area: Option<Area>,
    /// Those of earlier leaders, which must not be able to publish any more.
    former_areas: Vec<Vec<u8>>,
    /// What dead jobs have left at the destination has been cleared.
    pub is_swept: bool,
    /// An earlier try has left files in the bucket, which are looked for before any is sent.
    bucket_has_leftovers: bool,
}

impl Opener {
    /// `tag` is the route's.
    pub(crate) fn new(jobs: Rc<Jobs>, secret: [u8; 32], tag: u64) -> Opener {
        let area_name = area_name(tag);
        assemble!(Opener { jobs, secret, area_name; area, former_areas, is_swept, bucket_has_leftovers })
    }

    /// Has the areas with these tags removed, apart from its own, before anything is written.
    pub(super) fn succeed(&mut self, tags: &[u64]) {
        self.former_areas =
            tags.iter().copied().map(area_name).filter(|it| *it != self.area_name).collect();
    }

    /// Opens the destination of the file or directory at `path` in the mount. With `briefly`, this
    /// daemon's requests do not wait out an outage of S3.
    pub(crate) async fn open(
        &mut self,
        route: &Route,
        path: &[u8],
        is_file: bool,
        briefly: bool,
    ) -> Result<Destination> {
        let (mut address, file) = match is_file {
            true => route.address.parent().map(|(up, name)| (up, Some(name))).map_err(Error::io)?,
            false => (route.address.clone(), None),
        };
        if let DirAddress::Posix { path, .. } = address.clone() {
            blocking(move || make_durably(as_path(&path))).await.map_err(failure)?;
        }
        let mut top = address.open(&self.secret).await.map_err(failure)?;
        for former in &self.former_areas {
            area::retire(&top, former).await.map_err(failure)?;
        }
        self.former_areas.clear();
        let name = self.area_name.clone();
        let sweeps = !std::mem::replace(&mut self.is_swept, true);
        let (area, has_waiting) = match &mut top {
            Dir::Posix(top) => {
                if sweeps {
                    top.with(&name, area::sweep).await;
                }
                let sentinel = self.hold_area(top, &name).await;
                // Where there can be no area, the coordinator tries each file and says why.
                let absent = Sentinel { name: name.clone(), version: Default::default() };
                address.set_sentinel(Some(sentinel.clone().unwrap_or(absent)));
                let waiting = top.with(WAITING, posix::stat).await;
                (sentinel.map(|_| name), matches!(waiting, Ok(Some(_))))
            }
            Dir::S3(bucket, _) => {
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
        let coordinator = Coordinator::start(&self.jobs, path, (address, top.clone()), file)?;
        let (label, area_name) = (route.label.clone(), self.area_name.clone());
        Ok(Destination {
            coordinator,
            top,
            area,
            has_waiting,
            label,
            area_name,
            buffer: route.buffer_id(),
            is_last: false,
        })
    }

    /// Removes the area, in which nothing is needed any more.
    pub(super) async fn remove_area(&mut self, top: &Dir) -> io::Result<()> {
        match (self.area.take(), top) {
            (Some(area), _) => return area.remove().await,
            // A full destination may have let only a part of it be made.
            (None, Dir::Posix(top)) => _ = top.with(&self.area_name, posix::remove_tree).await,
            (None, Dir::S3(..)) => {}
        }
        Ok(())
    }

    async fn hold_area(&mut self, top: &PosixDir, name: &[u8]) -> Result<Sentinel> {
        let area = match self.area.take() {
            Some(area) if area.is_in(top).await => area,
            _ => Area::claim(top, name).await.map_err(failure)?,
        };
        Ok(self.area.insert(area).sentinel.clone())
    }
}

/// Makes a directory and those above it, and syncs each new name.
fn make_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
    std::fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
        _ => error,
    })?;
    path.ancestors().skip(1).take(missing).try_for_each(|dir| PosixDir::open(dir)?.sync())
}

/// What is at a path from the destination's top, in S3 without regard to prefixes.
pub(super) async fn stat_file(top: &Dir, path: &[u8]) -> io::Result<Option<Stat>> {
    match top {
        Dir::Posix(top) => top.with(path, posix::stat).await,
        Dir::S3(bucket, _) => bucket.head(path).await,
    }
}

/// Removes a file if it still has `file_id`, or without one a directory if it is empty.
pub(super) async fn remove_if_ours(
    top: &Dir,
    path: &[u8],
    file_id: Option<FileId>,
) -> io::Result<()> {
    match top {
        Dir::Posix(top) => top.with(path, move |top, path| posix::remove(top, path, file_id)).await,
        Dir::S3(bucket, _) if file_id.is_some() => match bucket.head(path).await {
            Ok(stat) if stat.as_ref().map(FileId::of) == file_id => bucket.remove(path).await,
            // What cannot be looked at is not known to be this job's.
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        },
        Dir::S3(..) => Ok(()),
    }
}
