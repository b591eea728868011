//! Stores an archive's entries in the mount. No link is ever followed, so none leads out of PATH.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use mayfly_base::{Error, Result};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_storage::blocks;
use mayfly_vfs::{NewInode, OpenFile};
use tokio::sync::mpsc::{self, Receiver};
use tokio::time::sleep;

use super::archive::{self, Entry, EntryKind, Event};
use super::pieces::Pieces;
use crate::external::{Source, Stat, blocking};
use crate::job::{REPORT_INTERVAL, beside};
use crate::location::{Location, Options};
use crate::mount::Mount;
use crate::paths::{components, join, split};
use crate::report::{Outcome, Progress, Totals, human_bytes, printable};
use crate::settings::Settings;
use crate::stage_in::set_mode_and_time;

const EVENTS_AHEAD: usize = 16;
/// Of one chunk at most.
const FILES_AT_ONCE: usize = 32;
/// When more directories are known, all are forgotten.
const DIRECTORIES_MAX: usize = 1 << 16;

pub(crate) async fn run(
    mount: &Mount,
    settings: &Settings,
    location: &Location,
    path: &[u8],
    options: &Options,
    report: impl Fn(&Progress),
) -> anyhow::Result<Outcome> {
    let unreadable = || format!("cannot read the archive {location}");
    let Source { top, file, stat, .. } =
        Source::find(location, options, &settings.secret).await.with_context(unreadable)?;
    let name = file
        .filter(|_| stat.kind() == Kind::File)
        .context("it is not a file")
        .with_context(unreadable)?;
    let free_bytes = mount.vfs.files.space().await?.free_bytes;
    let progress = Cell::default();
    let mut store = Store {
        mount,
        top: mount
            .make_directories(path)
            .await
            .with_context(|| format!("cannot make {}", printable(path)))?,
        free_bytes,
        progress: &progress,
        directories: HashMap::new(),
        unfinished_directories: Vec::new(),
        storing: FuturesUnordered::new(),
        busy_paths: HashSet::new(),
        skipped_count: 0,
    };
    // Headers can make a tar of small files much larger than those, but each takes a block here.
    store.check_fits(stat.size.min(stat.allocated) / 2)?;
    let (sender, events) = mpsc::channel(EVENTS_AHEAD);
    let read = blocking(move || archive::read(Pieces::new(top, name, stat), &sender));
    let tell = async {
        loop {
            sleep(REPORT_INTERVAL).await;
            report(&progress.get());
        }
    };
    let (read, stored) = beside(futures::future::join(read, store.take_all(events)), tell).await;
    stored?;
    read.with_context(unreadable)?;
    Ok(Outcome {
        copied: progress.get().done,
        skipped_count: store.skipped_count,
        ..Outcome::default()
    })
}

struct Store<'a> {
    mount: &'a Mount,
    top: Ino,
    free_bytes: u64,
    progress: &'a Cell<Progress>,
    directories: HashMap<Vec<u8>, Ino>,
    /// They get their modes and times last.
    unfinished_directories: Vec<(Ino, Stat)>,
    /// The small files that are under way, and their paths.
    storing: FuturesUnordered<LocalBoxFuture<'a, (Vec<u8>, Result<()>)>>,
    busy_paths: HashSet<Vec<u8>>,
    skipped_count: u64,
}

impl Store<'_> {
    fn check_fits(&self, bytes: u64) -> anyhow::Result<()> {
        if bytes <= self.free_bytes { Ok(()) } else { Err(self.too_large(bytes)) }
    }

    fn too_large(&self, bytes: u64) -> anyhow::Error {
        anyhow!(
            "it does not fit: it needs at least {}, and the pool had {} free. Give more nodes or --capacity",
            human_bytes(bytes),
            human_bytes(self.free_bytes)
        )
    }

    fn explain(&self, path: &[u8], error: Error) -> anyhow::Error {
        match error.errno {
            Errno::ENOSPC => {
                self.too_large(self.progress.get().done.bytes).context("the pool has filled up")
            }
            Errno::ENOTDIR => anyhow!(
                "its entry {} lies behind a file or a link, and could leave the folder",
                printable(path)
            ),
            _ => anyhow!("cannot store its entry {}: {error}", printable(path)),
        }
    }

    async fn take_all(&mut self, mut events: Receiver<Event>) -> anyhow::Result<()> {
        while let Some(event) = self.next(&mut events).await? {
            match event {
                Event::Expect(found) => {
                    self.check_fits(found.bytes)?;
                    self.progress.update(|progress| Progress { found, surveyed: true, ..progress });
                }
                Event::Entry(entry) => self.take(entry, &mut events).await?,
                Event::Bytes(_) => bail!("bytes came with no file"),
            }
        }
        self.finish_files(0).await?;
        for (ino, stat) in std::mem::take(&mut self.unfinished_directories) {
            set_mode_and_time(self.mount, ino, &stat).await?;
        }
        Ok(())
    }

    /// Keeps the small files going meanwhile.
    async fn next(&mut self, events: &mut Receiver<Event>) -> anyhow::Result<Option<Event>> {
        loop {
            tokio::select! {
                biased;
                Some(stored) = self.storing.next() => self.conclude(stored)?,
                event = events.recv() => return Ok(event),
            }
        }
    }

    fn conclude(&mut self, (path, stored): (Vec<u8>, Result<()>)) -> anyhow::Result<()> {
        self.busy_paths.remove(&path);
        stored.map_err(|error| self.explain(&path, error))
    }

    /// Waits until no more than `count` small files are under way.
    async fn finish_files(&mut self, count: usize) -> anyhow::Result<()> {
        while self.storing.len() > count
            && let Some(stored) = self.storing.next().await
        {
            self.conclude(stored)?;
        }
        Ok(())
    }

    async fn directory(&mut self, path: &[u8]) -> Result<Ino> {
        if self.directories.len() > DIRECTORIES_MAX {
            self.directories.clear();
        }
        let (mut ino, mut walked) = (self.top, Vec::new());
        for name in components(path) {
            walked = join(&walked, name);
            ino = match self.directories.get(&walked) {
                Some(ino) => *ino,
                None if self.busy_paths.contains(&walked) => return Err(Errno::ENOTDIR.into()),
                None => self.mount.make_directory(ino, name).await?,
            };
            self.directories.insert(walked.clone(), ino);
        }
        Ok(ino)
    }

    async fn take(
        &mut self,
        Entry { path, mode, mtime_ns, kind }: Entry,
        events: &mut Receiver<Event>,
    ) -> anyhow::Result<()> {
        let size = if let EntryKind::File { size } = kind { size } else { 0 };
        let is_in_turn = self.busy_paths.contains(&path)
            || size > CHUNK_BYTES
            || matches!(kind, EntryKind::HardLink(_));
        self.finish_files(if is_in_turn { 0 } else { FILES_AT_ONCE - 1 }).await?;
        let stat = |kind| Stat { mode: kind | mode & 0o1777, size, mtime_ns, ..Stat::default() };
        let is_directory = matches!(kind, EntryKind::Directory);
        ensure!(is_directory || !path.is_empty(), "it has a file with no name");
        let directory = self.directory(if is_directory { &path } else { split(&path).0 }).await;
        let directory = directory.map_err(|error| self.explain(&path, error))?;
        let place = Place { mount: self.mount, directory, name: split(&path).1.into() };
        let stored = match kind {
            EntryKind::Directory => {
                self.unfinished_directories
                    .extend((directory != Ino::ROOT).then(|| (directory, stat(libc::S_IFDIR))));
                return Ok(());
            }
            EntryKind::Special => {
                self.skipped_count += 1;
                return Ok(());
            }
            EntryKind::Symlink(target) => place.symlink(target, &stat(libc::S_IFLNK)).await,
            EntryKind::HardLink(first) => match self.directory(split(&first).0).await {
                Ok(above) => place.link(above, split(&first).1).await,
                Err(error) => Err(error),
            },
            EntryKind::File { .. } => {
                self.check_fits(self.progress.get().done.bytes.saturating_add(size))?;
                return self.take_file(place, path, stat(libc::S_IFREG), events).await;
            }
        };
        self.count(Totals::file(0));
        stored.map_err(|error| self.explain(&path, error))
    }

    fn count(&self, more: Totals) {
        self.progress.update(|mut progress| {
            progress.done += more;
            progress.found.files = progress.found.files.max(progress.done.files);
            progress.found.bytes = progress.found.bytes.max(progress.done.bytes);
            progress
        });
    }

    /// If the archive fails within the file, nothing of it stays, and the reader says why.
    async fn take_file(
        &mut self,
        place: Place<'_>,
        path: Vec<u8>,
        stat: Stat,
        events: &mut Receiver<Event>,
    ) -> anyhow::Result<()> {
        if stat.size > CHUNK_BYTES {
            let stored = self.take_large_file(&place, &stat, events).await;
            return stored.map_err(|error| self.explain(&path, error));
        }
        let bytes = match stat.size {
            0 => Bytes::new(),
            _ => match self.next(events).await? {
                Some(Event::Bytes(bytes)) => bytes,
                _ => return Ok(()),
            },
        };
        self.count(Totals::file(stat.size));
        self.busy_paths.insert(path.clone());
        let place = Place { mount: self.mount, ..place };
        self.storing.push(Box::pin(async move { (path, place.fill(bytes, &stat).await) }));
        Ok(())
    }

    async fn take_large_file(
        &self,
        place: &Place<'_>,
        stat: &Stat,
        events: &mut Receiver<Event>,
    ) -> Result<()> {
        let (file, mut offset) = (place.create(stat).await?, 0);
        while offset < stat.size {
            let Some(Event::Bytes(bytes)) = events.recv().await else { return place.clear().await };
            let length = bytes.len() as u64;
            if !blocks::matches(&bytes, blocks::HOLE) {
                self.mount.queue(file.attr.ino, vec![(offset, bytes)]).await?;
            }
            self.count(Totals { files: 0, bytes: length });
            offset += length;
        }
        self.count(Totals::file(0));
        place.finish(&file, stat).await
    }
}

/// A name that an entry takes, in place of whatever file has it.
struct Place<'a> {
    mount: &'a Mount,
    directory: Ino,
    name: Vec<u8>,
}

impl Place<'_> {
    async fn clear(&self) -> Result<()> {
        self.mount.vfs.names.remove(&self.mount.caller(), self.directory, &self.name, false).await
    }

    async fn take<T>(&self, make: impl AsyncFn() -> Result<T>) -> Result<T> {
        match make().await {
            Err(error) if error.errno == Errno::EEXIST => self.clear().await?,
            made => return made,
        }
        make().await
    }

    async fn create(&self, stat: &Stat) -> Result<OpenFile> {
        let (mount, flags) = (self.mount, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL);
        self.take(async || {
            mount
                .vfs
                .files
                .create(&mount.caller(), self.directory, &self.name, flags, stat.mode)
                .await
        })
        .await
    }

    async fn fill(&self, bytes: Bytes, stat: &Stat) -> Result<()> {
        let file = self.create(stat).await?;
        self.mount.queue(file.attr.ino, vec![(0, bytes)]).await?;
        self.finish(&file, stat).await
    }

    async fn finish(&self, file: &OpenFile, stat: &Stat) -> Result<()> {
        let (vfs, ino) = (&self.mount.vfs, file.attr.ino);
        vfs.writer.date_queued(ino, stat.mtime_ns);
        vfs.writer.commit(ino).await?;
        let attr = vfs.attributes.cached(ino).await?;
        if (attr.size, attr.mtime_ns) != (stat.size, stat.mtime_ns) {
            set_mode_and_time(self.mount, ino, stat).await?;
        }
        Ok(())
    }

    async fn symlink(&self, target: Vec<u8>, stat: &Stat) -> Result<()> {
        let (mount, new) = (self.mount, || NewInode {
            mode: libc::S_IFLNK | 0o777,
            device: 0,
            target: target.clone(),
        });
        let attr = self
            .take(async || {
                mount.vfs.names.make(&mount.caller(), self.directory, &self.name, new()).await
            })
            .await?;
        set_mode_and_time(mount, attr.ino, stat).await.map(drop)
    }

    async fn link(&self, directory: Ino, name: &[u8]) -> Result<()> {
        let (mount, ino) = (self.mount, self.mount.lookup(directory, name).await?.ino);
        // A file that was named twice is stored as a link to itself.
        if (directory, name) != (self.directory, &self.name[..]) {
            self.take(async || {
                mount.vfs.names.link(&mount.caller(), ino, self.directory, &self.name).await
            })
            .await?;
        }
        Ok(())
    }
}
