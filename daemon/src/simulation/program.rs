//! A program on a node, which uses its daemon as the shim does: it holds files open by a lock on
//! their backing file, posts writes, reads natively when the shared cache allows, and outlives a restart.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::layout::{FIRST_TOKEN_BYTE, IN_USE_BYTE, Placeholder, WRITER_BYTE};
use mayfly_protocol::message::PinUse;
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, LockMode, LockRange, Rank};
use mayfly_server::api::LockOwner;
use mayfly_storage::chunks::Extent;
use mayfly_storage::metadata::Op;
use mayfly_vfs::{Caller, LockRequest, NewInode, Readable, WalkError};
use nix::fcntl::{F_OFD_SETLK, fcntl};
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::{Cluster, DEADLINE};
use crate::node::Node;

/// Faults can follow each other, so one call may meet several deadlines; more is a hang.
const DEADLINES_PER_CALL_MAX: u32 = 20;
/// Begins the errors of programs on a node that has left.
pub(super) const HAS_LEFT: &str = "the program's own node has been away";

#[derive(Clone)]
pub(super) struct Program {
    pub(super) cluster: Rc<Cluster>,
    pub(super) rank: Rank,
    life: Option<u64>,
}

pub(super) struct Descriptor {
    pub(super) program: Program,
    pub(super) ino: Ino,
    pub(super) backing: File,
    serial: u64,
}

/// A tree: for each path, what [`summary`] says of it and a hash of what it holds.
pub(super) type Tree = BTreeMap<String, (String, u64)>;

/// The attributes that any two file systems agree on.
pub(super) fn summary(mode: u32, links: u64, size: u64) -> String {
    match Kind::of(mode) {
        Kind::Directory => format!("mode {mode:o}"),
        _ => format!("mode {mode:o}, {links} links, {size} bytes"),
    }
}

fn within_mount(error: WalkError) -> Error {
    match error {
        WalkError::Failed(error) => error,
        WalkError::Escaped(_) => Errno::EXDEV.into(),
    }
}

/// The directory and the last name of a path.
async fn reach(node: &Node, caller: &Caller, path: &str) -> Result<(Ino, Vec<u8>)> {
    let mut walk = node.vfs.walk(caller, Ino::ROOT, path.into());
    walk.reach_last().await.map_err(within_mount)?;
    Ok((walk.last().0, walk.last().1.to_vec()))
}

fn lock_byte(backing: &File, byte: i64, kind: i32) {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let lock = libc::flock { l_type, l_whence, l_start: byte, l_len: 1, l_pid: 0 };
    fcntl(backing, F_OFD_SETLK(&lock)).unwrap();
}

impl Cluster {
    pub(super) fn program(self: &Rc<Self>, rank: Rank) -> Program {
        Program { cluster: self.clone(), rank, life: self.life(rank) }
    }
}

impl Program {
    pub(super) fn is_alive(&self) -> bool {
        self.life.is_some() && self.life == self.cluster.life(self.rank)
    }

    fn node(&self) -> Option<Node> {
        self.cluster.node(self.rank).filter(|_| self.is_alive())
    }

    /// Makes a call, which keeps its id if it is repeated after a restart.
    pub(super) async fn call<T: 'static>(
        &self,
        work: impl AsyncFnOnce(&Node, &Caller) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        self.call_as(async move |node, op| work(node, &Caller::owner().repeating(op)).await).await
    }

    async fn call_as<T: 'static>(
        &self,
        work: impl AsyncFnOnce(&Node, Op) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        if !self.is_alive() {
            return Err(Error::io(HAS_LEFT));
        }
        let begun = Rc::new(Cell::new(None));
        let work = async move |node: &Node| {
            let op = node.dependencies.ops.resume(begun.get());
            begun.set(Some(*op));
            Box::pin(work(node, *op)).await
        };
        let done = timeout(DEADLINE * DEADLINES_PER_CALL_MAX, self.cluster.run(self.rank, work));
        let done = done.await.unwrap_or_else(|_| panic!("a call on node {} hangs", self.rank));
        done.unwrap_or(Err(Errno::EIO.into())).map_err(|error| match error.errno {
            Errno::EIO | Errno::ESTALE if self.cluster.has_left(self.rank) => {
                Error::new(error.errno, format!("{HAS_LEFT}: {error}"))
            }
            _ => error,
        })
    }

    pub(super) async fn open(&self, path: &str, flags: i32) -> Result<Descriptor> {
        let path = path.to_owned();
        let open = self.call(async move |node, caller| {
            let mut walk = node.vfs.walk(caller, Ino::ROOT, path.into());
            let open = walk.open(flags, 0o600).await.map_err(within_mount)?;
            ensure(open.attr.kind() == Kind::File, Errno::EISDIR)?;
            node.vfs.files.prepare_open(&open, flags == libc::O_RDONLY).await;
            let path = node
                .dependencies
                .chunks
                .files
                .path()
                .join(OsStr::from_bytes(&Placeholder::BackingFile.name(open.attr.ino)));
            let backing =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            lock_byte(&backing, IN_USE_BYTE, libc::F_RDLCK);
            Ok((open.attr.ino, backing))
        });
        let (ino, backing) = open.await?;
        Ok(Descriptor { program: self.clone(), ino, backing, serial: self.cluster.serials.next() })
    }

    pub(super) async fn stat(&self, path: &str) -> Result<Attr> {
        if let Some(node) = self.node()
            && let Some(view) = node
                .vfs
                .shared_cache()
                .find(Ino::ROOT, path.as_bytes(), |owner| node.dependencies.rpc.has_lease(owner))
        {
            return Ok(view.attr);
        }
        let path = path.to_owned();
        self.call(async move |node, caller| {
            node.vfs.resolve(caller, Ino::ROOT, path.as_bytes(), false).await
        })
        .await
    }

    pub(super) async fn make_directory(&self, path: &str) -> Result<()> {
        self.make(path, NewInode { mode: libc::S_IFDIR | 0o700, ..NewInode::default() }).await
    }

    pub(super) async fn symlink(&self, target: &str, path: &str) -> Result<()> {
        self.make(path, NewInode { mode: libc::S_IFLNK | 0o777, device: 0, target: target.into() })
            .await
    }

    async fn make(&self, path: &str, new: NewInode) -> Result<()> {
        let path = path.to_owned();
        self.call(async move |node, caller| {
            let (directory, name) = reach(node, caller, &path).await?;
            node.vfs.names.make(caller, directory, &name, new).await.map(drop)
        })
        .await
    }

    pub(super) async fn remove(&self, path: &str, is_directory: bool) -> Result<()> {
        let path = path.to_owned();
        self.call(async move |node, caller| {
            let (directory, name) = reach(node, caller, &path).await?;
            node.vfs.names.remove(caller, directory, &name, is_directory).await
        })
        .await
    }

    pub(super) async fn rename(&self, from: &str, to: &str, flags: u32) -> Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.call(async move |node, caller| {
            let (from, to) = (reach(node, caller, &from).await?, reach(node, caller, &to).await?);
            node.vfs.names.rename(caller, (from.0, &from.1), (to.0, &to.1), flags).await
        })
        .await
    }

    pub(super) async fn link(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.call(async move |node, caller| {
            let ino = node.vfs.resolve(caller, Ino::ROOT, from.as_bytes(), false).await?.ino;
            let (directory, name) = reach(node, caller, &to).await?;
            node.vfs.names.link(caller, ino, directory, &name).await.map(drop)
        })
        .await
    }

    /// The names in a directory, sorted.
    pub(super) async fn list(&self, path: &str) -> Result<Vec<String>> {
        let path = path.to_owned();
        self.call(async move |node, caller| {
            let directory = node.vfs.resolve(caller, Ino::ROOT, path.as_bytes(), true).await?.ino;
            let (mut names, mut cursor) = (Vec::new(), Some(0));
            while let Some(start) = cursor {
                let page = node.vfs.listings.list(directory, start).await?;
                names.extend(
                    page.entries.into_iter().flat_map(|entry| String::from_utf8(entry.name)),
                );
                cursor = page.next;
            }
            names.sort();
            Ok(names)
        })
        .await
    }

    pub(super) async fn write_file(&self, path: &str, bytes: Bytes) -> Result<()> {
        let file = self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC).await?;
        file.write(0, bytes).await?;
        file.commit().await
    }

    pub(super) async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        self.open(path, libc::O_RDONLY).await?.read(0, u32::MAX.into()).await
    }

    /// Everything below `top`, with paths from there.
    pub(super) async fn tree(&self, top: &str) -> Result<Tree> {
        let (mut tree, mut unlisted) = (Tree::new(), vec![String::new()]);
        while let Some(directory) = unlisted.pop() {
            for name in self.list(&format!("{top}{directory}")).await? {
                let path = format!("{directory}/{name}");
                let attr = self.stat(&format!("{top}{path}")).await?;
                let content = match attr.kind() {
                    Kind::File => self.read_file(&format!("{top}{path}")).await?,
                    Kind::Symlink => {
                        self.call(async move |node, _| node.vfs.names.read_link(attr.ino).await)
                            .await?
                    }
                    _ => Vec::new(),
                };
                unlisted.extend((attr.kind() == Kind::Directory).then(|| path.clone()));
                let summary = summary(attr.mode, attr.links.into(), attr.size);
                tree.insert(path, (summary, xxh3_64(&content)));
            }
        }
        Ok(tree)
    }

    /// Removes everything below `top`.
    pub(super) async fn clear(&self, top: &str) -> Result<()> {
        for name in self.list(top).await? {
            let path = format!("{top}/{name}");
            let is_directory = self.stat(&path).await?.kind() == Kind::Directory;
            if is_directory {
                Box::pin(self.clear(&path)).await?;
            }
            self.remove(&path, is_directory).await?;
        }
        Ok(())
    }
}

impl Descriptor {
    /// Makes a call about this file.
    pub(super) async fn call<T: 'static>(
        &self,
        work: impl AsyncFnOnce(&Node, Ino) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        let ino = self.ino;
        self.program.call(async move |node, _| work(node, ino).await).await
    }

    fn node(&self) -> Option<Node> {
        self.program.node()
    }

    pub(super) async fn write(&self, offset: u64, bytes: Bytes) -> Result<()> {
        let extent = Extent::data(offset, bytes);
        if self.program.is_alive() {
            self.program.cluster.post(self.program.rank, self.ino, extent);
        }
        if self.node().is_some_and(|node| node.vfs.shared_cache().may_write_behind(self.ino)) {
            return Ok(());
        }
        self.call(async |node, ino| node.vfs.writer.settle_pinned(ino).await).await
    }

    pub(super) async fn append(&self, bytes: Bytes) -> Result<u64> {
        let ino = self.ino;
        self.program
            .call_as(async move |node, op| node.vfs.writer.append_once(op, ino, bytes).await)
            .await
    }

    pub(super) async fn commit(&self) -> Result<()> {
        self.call(async |node, ino| node.vfs.writer.commit(ino).await).await
    }

    pub(super) async fn stat(&self) -> Result<Attr> {
        self.call(async |node, ino| node.vfs.attributes.get(ino).await).await
    }

    pub(super) async fn change(&self, change: AttrChange) -> Result<()> {
        let ino = self.ino;
        let change = async move |node: &Node, caller: &Caller| {
            node.vfs.attributes.set(caller, ino, change).await
        };
        self.program.call(change).await.map(drop)
    }

    /// Pins a range, which may then be used in `backing` as a mapping of it would be.
    pub(super) async fn map(&self, offset: u64, length: u64, writable: bool) -> Result<()> {
        let usage = if writable { PinUse::Write } else { PinUse::Read };
        if writable {
            lock_byte(&self.backing, WRITER_BYTE, libc::F_RDLCK);
        }
        self.call(async move |node, ino| node.vfs.mappings.pin(ino, offset, length, usage).await)
            .await
    }

    /// As `flock`, which waits. The lock ends with the descriptor.
    pub(super) async fn lock(&self, mode: LockMode) -> Result<()> {
        let token = FIRST_TOKEN_BYTE + 2 * self.serial as i64;
        lock_byte(&self.backing, token, libc::F_RDLCK);
        let owner = LockOwner::Description { token, flock: true };
        let request = LockRequest { owner, mode, range: LockRange::WHOLE, pid: 0 };
        let began = Instant::now();
        loop {
            match self
                .call(async move |node, ino| node.vfs.locks.lock(ino, request, true).await)
                .await
            {
                Err(error) if error.errno == Errno::EAGAIN => {}
                locked => return locked,
            }
            assert!(began.elapsed() < DEADLINE * DEADLINES_PER_CALL_MAX, "a lock is never freed");
        }
    }

    pub(super) fn end_writable_mapping(&self) {
        lock_byte(&self.backing, WRITER_BYTE, libc::F_UNLCK);
    }

    pub(super) fn read_backing_file(&self, offset: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        let length = self.backing.read_at(&mut bytes, offset).unwrap();
        bytes.truncate(length);
        bytes
    }

    pub(super) fn write_backing_file(&self, offset: u64, bytes: &[u8]) {
        self.backing.write_all_at(bytes, offset).unwrap();
    }

    pub(super) async fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < length {
            let (offset, length) = (offset + bytes.len() as u64, length - bytes.len() as u64);
            let more = match self.read_natively(offset, length) {
                Some(more) => more,
                None => self.ask_for(offset, length).await?,
            };
            if more.is_empty() {
                break;
            }
            bytes.extend_from_slice(&more);
        }
        Ok(bytes)
    }

    fn read_natively(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        // The shared cache's leases are on the real clock, so the daemon's own count here.
        let node =
            self.node().filter(|node| node.dependencies.rpc.has_lease(self.ino.partition()))?;
        let view = node.vfs.shared_cache().view(self.ino, 0)?;
        let within = length.min(view.attr.size.saturating_sub(offset));
        let length = if view.complete { length.min(within + 1) } else { within };
        node.vfs
            .shared_cache()
            .has_range(&view, offset, within)
            .then(|| self.read_backing_file(offset, length))
    }

    async fn ask_for(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let descriptor = Rc::new(self.backing.try_clone()?);
        self.call(async move |node, ino| {
            loop {
                let stamp = node.vfs.shared_cache().stamp(ino);
                match node.vfs.reader.prepare(ino, offset, length).await? {
                    Readable::Fetched(bytes) => return Ok(bytes.to_vec()),
                    Readable::InBackingFile(_) if node.vfs.shared_cache().stamp(ino) != stamp => {}
                    Readable::InBackingFile(length) => {
                        let mut bytes = vec![0; length as usize];
                        descriptor
                            .read_exact_at(&mut bytes, offset)
                            .expect("the backing file is short");
                        return Ok(bytes);
                    }
                }
            }
        })
        .await
    }
}
