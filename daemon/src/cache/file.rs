//! A file, directory or link that this node holds, and what the board shows of it.

use std::cell::{Ref, RefCell, RefMut};
use std::rc::Rc;

use mayfly_protocol::layout::{IN_USE_BYTE, Placeholder, WRITER_BYTE};
use mayfly_protocol::shared_cache::View;
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use tokio::sync::{Mutex, Notify, RwLock};

use super::blocks::Blocks;
use super::page_cache::PageUse;
use super::pins::Pins;
use super::recall::Request;
use super::source::SourceNames;
use super::write::Writes;
use crate::error::Result;
use crate::home::Tenant;
use crate::home::{Describe, Described, Hold, Inode, Name};
use crate::node::Node;
use crate::placement::in_dataset;
use crate::user::USER;

/// An edition under which no range is ever published: readers have to ask.
const UNREADABLE: u64 = u64::MAX;

pub(crate) struct File {
    pub(crate) ino: Ino,
    state: RefCell<State>,
    /// Keeps this node's writes in order.
    pub(super) shipping: Mutex<()>,
    /// Held by a commit until other nodes are refreshed. They may have to read for that, and a
    /// read waits for `shipping`.
    pub(super) committing: Mutex<()>,
    /// Shared by fetches into the image; exclusive while writes or their commit are in flight.
    pub(super) traffic: RwLock<()>,
    /// Some writes have been shipped.
    pub(super) progress: Notify,
}

pub(super) struct State {
    /// As last heard from the home. Until then, a placeholder that is not fresh.
    pub(super) inode: Inode,
    /// The newest registration that this node knows of, and the newest that was recalled.
    pub(super) ticket: u64,
    pub(super) recalled_ticket: u64,
    /// What was described under this registration or an older one may have been truncated since.
    pub(super) cut_ticket: Option<u64>,
    /// `inode` is current, as long as the lease from its home lasts.
    pub(super) fresh: bool,
    /// The epoch and mapper in `inode` are current.
    pub(super) may_write: bool,
    pub(super) unlinked: bool,
    /// The home may not know of this hold, and would then not report a deletion.
    pub(super) forgotten: bool,
    /// Created here, and not opened since.
    pub(super) newborn: bool,
    /// Used since eviction last came by.
    pub(super) used: bool,
    pub(super) tended: bool,
    pub(super) names: Vec<Name>,
    /// Reasons, other than a lock in the kernel, for which the file counts as open.
    claims: Vec<Claim>,
    pub(super) blocks: Blocks,
    pub(super) writes: Writes,
    pub(super) pins: Option<Box<Pins>>,
}

struct Claim {
    lasts: Box<dyn Fn() -> bool>,
    writes: bool,
}

impl State {
    /// The attributes with this node's own writes.
    pub(super) fn attr(&self) -> Attr {
        self.writes.overlay(self.inode.attr)
    }
}

impl File {
    pub(super) fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub(super) fn state_mut(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    pub(crate) fn attr(&self) -> Attr {
        self.state().attr()
    }

    /// Reads the inode as it was last heard of.
    pub(crate) fn inode<T>(&self, read: impl FnOnce(&Inode) -> T) -> T {
        read(&self.state().inode)
    }

    /// Counts the file as open, maybe for writing, for as long as `lasts` says so.
    pub(crate) fn claim(&self, writes: bool, lasts: impl Fn() -> bool + 'static) {
        let mut state = self.state_mut();
        state.claims.retain(|claim| (claim.lasts)());
        state.claims.reserve_exact(1);
        state.claims.push(Claim { lasts: Box::new(lasts), writes });
    }
}

impl Node {
    pub(super) fn file(&self, ino: Ino) -> Option<Rc<File>> {
        self.cache.files.borrow().get(&ino).cloned()
    }

    pub(super) fn file_or_new(&self, ino: Ino) -> Rc<File> {
        if let Some(file) = self.file(ino) {
            return file;
        }
        self.make_room_for_file();
        let mut inode = Inode::new(libc::S_IFREG, 0, 0, Vec::new());
        inode.attr.ino = ino;
        let state = State {
            inode,
            ticket: 0,
            recalled_ticket: 0,
            cut_ticket: None,
            fresh: false,
            may_write: false,
            unlinked: false,
            forgotten: false,
            newborn: false,
            used: false,
            tended: false,
            names: Vec::new(),
            claims: Vec::new(),
            blocks: Blocks::new(self.cache.editions.next()),
            writes: Writes::default(),
            pins: None,
        };
        let file = Rc::new(File {
            ino,
            state: RefCell::new(state),
            shipping: Mutex::new(()),
            committing: Mutex::new(()),
            traffic: RwLock::new(()),
            progress: Notify::new(),
        });
        self.cache.files.borrow_mut().insert(ino, file.clone());
        self.cache.file_clock.borrow_mut().push_back(ino);
        file
    }

    /// The file, held, and current as of some moment during this call.
    pub(crate) async fn current(&self, ino: Ino) -> Result<Rc<File>> {
        if let Some(file) = self.file(ino).filter(|file| file.state().fresh) {
            let immutable = file.state().inode.attr.immutable;
            if (immutable || self.keep_lease(ino.owner()).await.is_ok()) && file.state().fresh {
                file.state_mut().used = true;
                if !self.shared_cache().is_published(ino) {
                    self.publish(&file);
                }
                return Ok(file);
            }
        }
        self.revalidate(ino).await
    }

    /// Asks the home for the file, and holds it.
    pub(super) async fn revalidate(&self, ino: Ino) -> Result<Rc<File>> {
        loop {
            let request = self.begin_request();
            let described =
                self.describe(Describe { ino, hold: Hold::Always, poll: false }).await?;
            if let Some(file) = self.adopt(described, &request) {
                return Ok(file);
            }
        }
    }

    async fn describe(&self, call: Describe) -> Result<Described> {
        let ino = call.ino;
        if in_dataset(ino) {
            return self.describe_in_dataset(ino);
        }
        let described = self.call(ino.owner(), call).await;
        described.or_else(|error| self.dataset_ancestor(|inode| inode.attr.ino == ino).ok_or(error))
    }

    /// Takes in a home's reply. `None` means that the home may have forgotten this node meanwhile,
    /// or that a truncation has overtaken the reply, whose size would then cover holes.
    pub(super) fn adopt(
        &self,
        Described { inode, ticket }: Described,
        request: &Request,
    ) -> Option<Rc<File>> {
        if self.has_distrusted_since(request) && ticket.is_some() {
            return None;
        }
        let file = self.file_or_new(inode.attr.ino);
        let mut state = file.state_mut();
        if ticket.is_some() && ticket <= state.cut_ticket {
            return None;
        }
        // With no ticket the reply is from the second copy, and good for this one use.
        let newest = ticket.is_none_or(|ticket| ticket >= state.ticket);
        state.ticket = state.ticket.max(ticket.unwrap_or(0));
        state.used = true;
        if newest && inode.version >= state.inode.version {
            let standing =
                inode.attr.immutable || ticket.is_some_and(|ticket| ticket > state.recalled_ticket);
            state.fresh = standing;
            state.may_write = ticket.is_some_and(|ticket| ticket > state.writes.quiesced_ticket);
            state.unlinked |= inode.is_orphan();
            let unregistered = !standing && inode.attr.kind() == Kind::File;
            state.forgotten = ticket.is_none() && (state.forgotten || unregistered);
            let changed = inode.version != state.inode.version;
            state.inode = inode;
            if changed {
                self.outdate_blocks(&mut state);
            }
        }
        if state.unlinked || state.forgotten {
            self.mark_busy(file.ino);
        }
        drop(state);
        self.publish(&file);
        Some(file)
    }

    /// Brings the file's view on the board in line with its state.
    pub(super) fn publish(&self, file: &File) {
        let state = file.state();
        let mapped = state.mapping().is_some();
        let permission = match state.inode.attr.kind() {
            Kind::File => libc::S_IRUSR,
            Kind::Directory => libc::S_IXUSR,
            _ => return,
        };
        let paged = self.page_use(file.ino);
        if !state.fresh || mapped || paged == PageUse::Written || state.writes.error.is_some() {
            return self.shared_cache().withdraw(file.ino);
        }
        let (attr, settled) = (state.attr(), !state.writes.is_queued());
        self.shared_cache().publish(&View {
            attr,
            generation: if settled { state.blocks.edition } else { UNREADABLE },
            complete: settled && state.blocks.complete_size == Some(attr.size),
            write_behind: state.pins.is_none() && paged == PageUse::Closed,
            // Nobody else can see the board.
            findable: attr.uid == USER.uid
                && attr.mode & permission != 0
                && state.inode.mapper.is_none(),
        });
    }

    /// Withdraws the file's view, so that no program opens it without asking, unless one has it
    /// open or a task or a write needs it. Returns whether it did. The caller has one `Rc`.
    pub(super) fn withdraw_if_idle(&self, file: &Rc<File>) -> bool {
        // First, or a program could open the file just after it was found closed.
        self.shared_cache().withdraw(file.ino);
        let used = Rc::strong_count(file) > 2
            || file.state().writes.is_dirty()
            || self.is_mapped_for_writing(file.ino)
            || self.is_open(file);
        if used {
            self.publish(file);
        }
        !used
    }

    pub(super) fn is_open(&self, file: &File) -> bool {
        let mut state = file.state_mut();
        // Claims first: a client takes its lock before it lets go of its claim.
        state.claims.retain(|claim| (claim.lasts)());
        let stand_in = if state.inode.attr.kind() == Kind::Directory {
            Placeholder::Directory
        } else {
            Placeholder::BackingFile
        };
        !state.claims.is_empty() || self.images.is_locked(stand_in, file.ino, IN_USE_BYTE)
    }

    /// Whether a program here has the file open for writing, or has left writes to commit.
    pub(crate) fn has_writer(&self, ino: Ino) -> bool {
        let Some(file) = self.file(ino) else { return false };
        let claimed = file.state().claims.iter().any(|claim| claim.writes && (claim.lasts)());
        if claimed || self.images.is_locked(Placeholder::BackingFile, ino, WRITER_BYTE) {
            return true;
        }
        self.take_posted_writes();
        file.state().writes.is_dirty() || self.is_mapped_for_writing(ino)
    }

    /// An inode's attributes as programs on this node should see them now.
    pub(crate) async fn get_attr(&self, ino: Ino) -> Result<Attr> {
        let directory = self.file(ino).is_none_or(|file| {
            file.state().inode.attr.kind() == Kind::Directory && !file.state().inode.attr.immutable
        });
        if directory {
            let inode = self.describe(Describe { ino, hold: Hold::Never, poll: true }).await?.inode;
            if inode.mapper.is_none() {
                return Ok(self.with_own_writes(&inode));
            }
        }
        let file = self.current(ino).await?;
        let file = if self.consult_mapper(&file).await { self.current(ino).await? } else { file };
        self.publish(&file);
        Ok(file.attr())
    }

    pub(super) fn with_own_writes(&self, inode: &Inode) -> Attr {
        match self.file(inode.attr.ino) {
            Some(file) if file.state().inode.version > inode.version => file.attr(),
            Some(file) => file.state().writes.overlay(inode.attr),
            None => inode.attr,
        }
    }

    /// Fails if the file is not a regular one that may change.
    pub(crate) fn check_writable(attr: &Attr) -> Result<()> {
        match attr.kind() {
            Kind::File if attr.immutable => Err(Errno::EROFS.into()),
            Kind::File => Ok(()),
            Kind::Directory => Err(Errno::EISDIR.into()),
            _ => Err(Errno::EINVAL.into()),
        }
    }
}
