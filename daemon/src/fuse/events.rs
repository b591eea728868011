//! Raises inotify events for changes made on the shim.
//!
//! The kernel raises events only for calls on the mount. So the daemon repeats such a change there,
//! on a thread of its own. That thread's requests change nothing: its lookups find the names as they
//! were before the change, and all else succeeds.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;
use rustc_hash::FxHashMap;
use tokio::sync::Mutex;
use tokio::task::{spawn_blocking, spawn_local};

use super::Front;
use super::requests::{Name, Sender};
use crate::error::Result;
use crate::fs::{Change, Watchers};
use crate::home;

/// The writes of this long make one event.
const WRITE_INTERVAL: Duration = Duration::from_millis(50);

type Lasts = Box<dyn Fn() -> bool>;

#[derive(Default)]
pub(super) struct Events {
    watched: RefCell<FxHashMap<Ino, Vec<Lasts>>>,
    /// The files that have a writer on the shim, and whether each is modified since its last event.
    written: RefCell<FxHashMap<Ino, bool>>,
    turn: Mutex<()>,
    /// The thread that is repeating a change, or zero.
    thread: Arc<AtomicU32>,
    past: RefCell<Past>,
}

/// What that thread is shown.
#[derive(Default)]
struct Past {
    names: Vec<(home::Name, Option<Attr>)>,
    made: Option<Attr>,
}

impl Watchers for Rc<Front> {
    fn add(&self, ino: Ino, lasts: Lasts) {
        let mut watched = self.events.watched.borrow_mut();
        let watches = watched.entry(ino).or_default();
        watches.retain(|lasts| lasts());
        watches.push(lasts);
    }

    fn is_empty(&self) -> bool {
        let mut watched = self.events.watched.borrow_mut();
        if !watched.values().flatten().any(|lasts| lasts()) {
            watched.clear();
        }
        watched.is_empty()
    }

    fn raise(&self, change: Change) -> LocalBoxFuture<'static, ()> {
        let front = self.clone();
        // The change has been made, and a path that has gone meanwhile has events of its own.
        Box::pin(async move { _ = front.repeat(change).await })
    }

    fn note_writer(&self, ino: Ino, modified: bool) {
        let mut written = self.events.written.borrow_mut();
        if !written.contains_key(&ino) {
            spawn_local(self.clone().follow_writer(ino));
        }
        *written.entry(ino).or_default() |= modified;
    }
}

fn touch(path: PathBuf, atime: TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, &path, &atime, &TimeSpec::UTIME_NOW, UtimensatFlags::NoFollowSymlink)?)
}

impl Front {
    pub(super) fn is_repeating(&self, sender: Sender) -> bool {
        sender.pid != 0 && sender.pid == self.events.thread.load(SeqCst)
    }

    /// The answer to a lookup of a name that the change being repeated has changed.
    pub(super) async fn look_up_past(self: &Rc<Self>, at: &Name) -> Option<Result<Attr>> {
        let is_it = |name: &home::Name| (name.directory, &name.bytes) == (at.directory, &at.name);
        let attr = self.events.past.borrow().names.iter().find(|(name, _)| is_it(name))?.1;
        Some(self.introduce_past(attr).await)
    }

    pub(super) async fn make_again(self: &Rc<Self>) -> Result<Attr> {
        let made = self.events.past.borrow().made;
        self.introduce_past(made).await
    }

    /// The kernel would cut its pages to an old size.
    async fn introduce_past(self: &Rc<Self>, attr: Option<Attr>) -> Result<Attr> {
        let attr = attr.ok_or(Errno::ENOENT)?;
        let now = self.node.get_attr(attr.ino).await.unwrap_or(attr);
        Ok(self.introduce(Attr { links: attr.links, ..now }).await)
    }

    fn is_watched(&self, inodes: &[Ino]) -> bool {
        let watched = self.events.watched.borrow();
        inodes.iter().filter_map(|ino| watched.get(ino)).flatten().any(|lasts| lasts())
    }

    pub(super) async fn path_on_mount(&self, ino: Ino) -> Result<PathBuf> {
        Ok(self.path.join(OsStr::from_bytes(&self.node.path_of(ino).await?)))
    }

    async fn path_of_name(&self, name: &home::Name) -> Result<PathBuf> {
        Ok(self.path_on_mount(name.directory).await?.join(OsStr::from_bytes(&name.bytes)))
    }

    /// The path of an inode that is watched, or lies in a directory that is.
    async fn watched_path(&self, ino: Ino) -> Result<Option<PathBuf>> {
        let file = self.node.current(ino).await?;
        let names: Vec<_> =
            file.inode(|inode| inode.links.iter().map(|link| link.name.clone()).collect());
        match names.iter().find(|name| self.is_watched(&[name.directory, ino])) {
            Some(name) => self.path_of_name(name).await.map(Some),
            None => Ok(None),
        }
    }

    async fn pretend(&self, past: Past, call: impl FnOnce() -> io::Result<()> + Send + 'static) {
        let _turn = self.events.turn.lock().await;
        self.events.past.replace(past);
        let thread = self.events.thread.clone();
        let pretended = spawn_blocking(move || {
            thread.store(nix::unistd::gettid().as_raw() as u32, SeqCst);
            _ = call();
            thread.store(0, SeqCst);
        });
        _ = pretended.await;
    }

    async fn repeat(&self, change: Change) -> Result<()> {
        match change {
            Change::Made(name, attr) if self.is_watched(&[name.directory]) => {
                let path = self.path_of_name(&name).await?;
                let make = move || match attr.kind() {
                    Kind::Directory => fs::create_dir(path),
                    Kind::Symlink => std::os::unix::fs::symlink(".", path),
                    _ => Ok(mknod(
                        &path,
                        SFlag::from_bits_truncate(attr.mode & libc::S_IFMT),
                        Mode::empty(),
                        0,
                    )?),
                };
                self.pretend(Past { names: vec![(name, None)], made: Some(attr) }, make).await
            }
            Change::Removed(name, attr) if self.is_watched(&[name.directory, attr.ino]) => {
                let path = self.path_of_name(&name).await?;
                let remove = move || match attr.kind() {
                    Kind::Directory => fs::remove_dir(path),
                    _ => fs::remove_file(path),
                };
                self.pretend(Past { names: vec![(name, Some(attr))], made: None }, remove).await
            }
            Change::Renamed { from, to, moved, replaced }
                if self.is_watched(&[from.directory, to.directory, moved.ino])
                    || replaced.is_some_and(|replaced| self.is_watched(&[replaced.ino])) =>
            {
                let (old, new) = (self.path_of_name(&from).await?, self.path_of_name(&to).await?);
                let past = Past { names: vec![(from, Some(moved)), (to, replaced)], made: None };
                self.pretend(past, move || fs::rename(old, new)).await
            }
            Change::Attributes(ino) if let Some(path) = self.watched_path(ino).await? => {
                self.pretend(Past::default(), move || touch(path, TimeSpec::UTIME_NOW)).await
            }
            _ => {}
        }
        Ok(())
    }

    /// Raises `IN_MODIFY` while a file is being written, and `IN_CLOSE_WRITE` after its last writer.
    async fn follow_writer(self: Rc<Self>, ino: Ino) {
        let mut is_open = true;
        while is_open {
            tokio::time::sleep(WRITE_INTERVAL).await;
            let path = self.watched_path(ino).await.ok().flatten();
            is_open = path.is_some() && self.node.has_writer(ino);
            let modified = match is_open {
                true => self.events.written.borrow_mut().insert(ino, false),
                false => self.events.written.borrow_mut().remove(&ino),
            };
            let Some(path) = path.filter(|_| modified == Some(true) || !is_open) else { continue };
            let raise = move || {
                if modified == Some(true) {
                    touch(path.clone(), TimeSpec::UTIME_OMIT)?;
                }
                if is_open { Ok(()) } else { File::options().write(true).open(path).map(drop) }
            };
            self.pretend(Past::default(), raise).await;
        }
    }
}
