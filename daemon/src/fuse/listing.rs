//! Open directories. The kernel takes fewer names at a time than the core gives, so each keeps the
//! page that it is being read from.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use fuser::{FopenFlags, INodeNo, ReplyDirectory};
use mayfly_protocol::{Errno, Ino};
use rustc_hash::FxHashMap;

use super::Front;
use super::replies::{Opened, file_type};
use super::requests::Sender;
use crate::counters::Counter;
use crate::error::Result;
use crate::fs::{Listed, OpenFile, Page};

#[derive(Default)]
pub(super) struct Listings {
    open: RefCell<FxHashMap<u64, Listing>>,
    handles: Counter,
}

struct Listing {
    _directory: OpenFile,
    page: Option<Rc<Page>>,
}

/// The names of a page, less those that the kernel has had.
pub(super) struct Entries {
    page: Rc<Page>,
    skipped: usize,
}

impl Entries {
    pub(super) fn send(self, mut reply: ReplyDirectory) {
        for Listed { name, ino, mode, cursor } in &self.page.entries[self.skipped..] {
            let is_full =
                reply.add(INodeNo(ino.0), *cursor, file_type(*mode), OsStr::from_bytes(name));
            if is_full {
                break;
            }
        }
        reply.ok();
    }
}

impl Listings {
    pub(super) fn close(&self, handle: u64) {
        self.open.borrow_mut().remove(&handle);
    }

    /// What follows `cursor`, if the kept page tells.
    fn resume(&self, handle: u64, cursor: u64) -> Option<Entries> {
        let page = self.open.borrow().get(&handle)?.page.clone()?;
        let skipped = page.entries.iter().position(|entry| entry.cursor == cursor)? + 1;
        (skipped < page.entries.len() || page.next.is_none()).then_some(Entries { page, skipped })
    }
}

impl Front {
    pub(super) async fn open_listing(&self, sender: Sender, ino: Ino) -> Result<Opened> {
        let directory = self.node.open(&self.caller(sender), ino, libc::O_DIRECTORY).await?;
        let mut flags = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        if !directory.attr.immutable {
            flags = FopenFlags::empty();
        }
        let handle = self.listings.handles.next();
        self.listings
            .open
            .borrow_mut()
            .insert(handle, Listing { _directory: directory, page: None });
        Ok(Opened { handle, flags })
    }

    pub(super) async fn list(&self, ino: Ino, handle: u64, cursor: u64) -> Result<Entries> {
        if let Some(entries) = self.listings.resume(handle, cursor) {
            return Ok(entries);
        }
        let mut page = self.node.list(ino, cursor).await?;
        if cursor < 2 {
            let dot = |name: &[u8], ino, cursor| Listed {
                name: name.into(),
                ino,
                mode: libc::S_IFDIR,
                cursor,
            };
            let dots = [dot(b".", ino, 1), dot(b"..", self.node.parent_of(ino).await?, 2)];
            page.entries.splice(..0, dots.into_iter().skip(cursor as usize));
        }
        let page = Rc::new(page);
        let mut open = self.listings.open.borrow_mut();
        open.get_mut(&handle).ok_or(Errno::EBADF)?.page = Some(page.clone());
        Ok(Entries { page, skipped: 0 })
    }
}
