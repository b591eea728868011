//! Open directories. The kernel takes fewer names at a time than the VFS gives, so each keeps the
//! page that it is being read from.

use std::cell::RefCell;
use std::rc::Rc;

use fuser::FopenFlags;
use mayfly_base::{Counter, Result};
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::Listed;
use mayfly_vfs::{OpenFile, Page, Vfs};
use rustc_hash::FxHashMap;

use super::replies::{Entries, Opened};
use super::sender::Sender;

pub(super) struct Listings {
    pub(super) vfs: Rc<Vfs>,
    pub(super) open: RefCell<FxHashMap<u64, Listing>>,
    pub(super) handles: Counter,
}

pub(super) struct Listing {
    _directory: OpenFile,
    page: Option<Rc<Page>>,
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

    pub(super) async fn open(&self, sender: Sender, ino: Ino) -> Result<Opened> {
        let directory = self.vfs.files.open(&sender.caller(), ino, libc::O_DIRECTORY).await?;
        let mut flags = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        if !directory.attr.immutable {
            flags = FopenFlags::empty();
        }
        let handle = self.handles.next();
        self.open.borrow_mut().insert(handle, Listing { _directory: directory, page: None });
        Ok(Opened { handle, flags })
    }

    pub(super) async fn list(&self, ino: Ino, handle: u64, cursor: u64) -> Result<Entries> {
        if let Some(entries) = self.resume(handle, cursor) {
            return Ok(entries);
        }
        let mut page = self.vfs.listings.list(ino, cursor).await?;
        if cursor < 2 {
            let dot = |name: &[u8], ino, cursor| Listed {
                name: name.into(),
                ino,
                mode: libc::S_IFDIR,
                cursor,
            };
            let dots = [dot(b".", ino, 1), dot(b"..", self.vfs.names.parent_of(ino).await?, 2)];
            page.entries.splice(..0, dots.into_iter().skip(cursor as usize));
        }
        let page = Rc::new(page);
        let mut open = self.open.borrow_mut();
        open.get_mut(&handle).ok_or(Errno::EBADF)?.page = Some(page.clone());
        Ok(Entries { page, skipped: 0 })
    }
}
