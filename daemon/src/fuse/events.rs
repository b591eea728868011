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

use mayfly_base::Result;
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use mayfly_server::api::Name;
use mayfly_vfs::{Change, Vfs};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;
use rustc_hash::FxHashMap;
use tokio::sync::Mutex;
use tokio::task::{spawn_blocking, spawn_local};

use super::kernel::Kernel;
use super::pages::Pages;
use super::sender::Sender;

/// The writes of this long make one event.
const WRITE_INTERVAL: Duration = Duration::from_millis(50);

type Lasts = Box<dyn Fn() -> bool>;

pub(super) struct Events {
    pub(super) vfs: Rc<Vfs>,
    pub(super) kernel: Rc<Kernel>,
    pub(super) pages: Rc<Pages>,
    pub(super) watched: RefCell<FxHashMap<Ino, Vec<Lasts>>>,
    /// The files that have a writer on the shim, and whether each is modified since its last event.
    pub(super) written: RefCell<FxHashMap<Ino, bool>>,
    pub(super) turn: Mutex<()>,
    /// The thread that is repeating a change, or zero.
    pub(super) thread: Arc<AtomicU32>,
    pub(super) past: RefCell<Past>,
}

/// What that thread is shown.
#[derive(Default)]
pub(super) struct Past {
    names: Vec<(Name, Option<Attr>)>,
    made: Option<Attr>,
}

fn touch(path: PathBuf, atime: TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, &path, &atime, &TimeSpec::UTIME_NOW, UtimensatFlags::NoFollowSymlink)?)
}

impl Events {
    pub(super) fn add(&self, ino: Ino, lasts: Lasts) {
        let mut watched = self.watched.borrow_mut();
        let watches = watched.entry(ino).or_default();
        watches.retain(|lasts| lasts());
        watches.push(lasts);
    }

    pub(super) fn is_empty(&self) -> bool {
        let mut watched = self.watched.borrow_mut();
        if !watched.values().flatten().any(|lasts| lasts()) {
            watched.clear();
        }
        watched.is_empty()
    }

    pub(super) fn note_writer(self: &Rc<Self>, ino: Ino, modified: bool) {
        let mut written = self.written.borrow_mut();
        if !written.contains_key(&ino) {
            spawn_local(self.clone().follow_writer(ino));
        }
        *written.entry(ino).or_default() |= modified;
    }

    pub(super) fn is_repeating(&self, sender: Sender) -> bool {
        sender.pid != 0 && sender.pid == self.thread.load(SeqCst)
    }

    /// The answer to a lookup of a name that the change being repeated has changed.
    pub(super) async fn look_up_past(&self, at: &Name) -> Option<Result<Attr>> {
        let attr = self.past.borrow().names.iter().find(|(name, _)| name == at)?.1;
        Some(self.introduce_past(attr).await)
    }

    pub(super) async fn make_again(&self) -> Result<Attr> {
        let made = self.past.borrow().made;
        self.introduce_past(made).await
    }

    /// The kernel would truncate its pages to an old size.
    async fn introduce_past(&self, attr: Option<Attr>) -> Result<Attr> {
        let attr = attr.ok_or(Errno::ENOENT)?;
        let now = self.vfs.attributes.get(attr.ino).await.unwrap_or(attr);
        Ok(self.pages.introduce(Attr { links: attr.links, ..now }).await)
    }

    fn is_watched(&self, inodes: &[Ino]) -> bool {
        let watched = self.watched.borrow();
        inodes.iter().filter_map(|ino| watched.get(ino)).flatten().any(|lasts| lasts())
    }

    async fn path_of_name(&self, name: &Name) -> Result<PathBuf> {
        Ok(self.kernel.path_on_mount(name.directory).await?.join(OsStr::from_bytes(&name.bytes)))
    }

    /// The path of an inode that is watched, or lies in a directory that is.
    async fn watched_path(&self, ino: Ino) -> Result<Option<PathBuf>> {
        let links = self.vfs.attributes.inode(ino).await?.links;
        match links
            .iter()
            .map(|link| &link.name)
            .find(|name| self.is_watched(&[name.directory, ino]))
        {
            Some(name) => self.path_of_name(name).await.map(Some),
            None => Ok(None),
        }
    }

    async fn pretend(&self, past: Past, call: impl FnOnce() -> io::Result<()> + Send + 'static) {
        let _turn = self.turn.lock().await;
        self.past.replace(past);
        let thread = self.thread.clone();
        let pretended = spawn_blocking(move || {
            thread.store(nix::unistd::gettid().as_raw() as u32, SeqCst);
            _ = call();
            thread.store(0, SeqCst);
        });
        _ = pretended.await;
    }

    /// Raises the events of a change, if it concerns a watched inode.
    pub(super) async fn repeat(&self, change: Change) -> Result<()> {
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
            Change::Attributes(ino) => {
                let Some(path) = self.watched_path(ino).await? else { return Ok(()) };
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
            is_open = path.is_some() && self.vfs.open_writers.has_any(ino).await;
            let modified = match is_open {
                true => self.written.borrow_mut().insert(ino, false),
                false => self.written.borrow_mut().remove(&ino),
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
