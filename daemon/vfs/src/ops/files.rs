//! Opening files, and the operations on their size and holes.

use std::rc::Rc;

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, Space};
use mayfly_rpc::Rpc;
use mayfly_server::api::{FindBlock, GetSpace, Hold};
use mayfly_server::client::Ops;
use mayfly_storage::blocks;
use mayfly_storage::chunks::{BlockRange, Extent, Length};

use super::attributes::Attributes;
use super::caller::{Caller, READ, WRITE};
use super::names::{Names, NewInode};
use super::series::Series;
use crate::buffers::Buffers;
use crate::cache::{Cache, CachedInode, Evictor, Holds, Lookups, Origin, Resolved};
use crate::io::{OpenWriters, Reader, Writer, check_writable};

/// Holes are punched this much at a time.
const PUNCHED_BYTES_MAX: u64 = 256 << 20;

/// While this lives, the inode outlives its last name.
pub struct OpenFile {
    /// As of the open.
    pub attr: Attr,
    pub created: bool,
    file: Rc<CachedInode>,
    writes: bool,
    _alive: Rc<()>,
}

impl OpenFile {
    fn new(file: Rc<CachedInode>, created: bool, writes: bool) -> OpenFile {
        let alive = Rc::new(());
        let weak = Rc::downgrade(&alive);
        file.claim(writes, move || weak.strong_count() > 0);
        OpenFile { attr: file.attr(), created, file, writes, _alive: alive }
    }

    /// Keeps the file open for as long as `lasts` says so, in place of this guard.
    pub fn keep_while(self, lasts: impl Fn() -> bool + 'static) {
        let OpenFile { file, writes, _alive: alive, .. } = self;
        drop(alive);
        file.claim(writes, lasts);
    }
}

fn held(resolved: Resolved) -> Result<Rc<CachedInode>> {
    resolved.file.ok_or_else(|| Error::io("an owner did not let this node hold a file"))
}

pub struct Files {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) evictor: Rc<Evictor>,
    pub(crate) lookups: Rc<Lookups>,
    pub(crate) names: Rc<Names>,
    pub(crate) attributes: Rc<Attributes>,
    pub(crate) reader: Rc<Reader>,
    pub(crate) writer: Rc<Writer>,
    pub(crate) open_writers: Rc<OpenWriters>,
    pub(crate) buffers: Rc<Buffers>,
}

impl Files {
    pub async fn open(&self, caller: &Caller, ino: Ino, flags: i32) -> Result<OpenFile> {
        self.finish_open(caller, self.holds.current(ino).await?, flags, false).await
    }

    /// Opens a name as `open` would with these flags, `O_CREAT` or not.
    ///
    /// A symbolic link is not followed but opened, for the caller to decide.
    pub async fn create(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        flags: i32,
        mode: u32,
    ) -> Result<OpenFile> {
        let creates = flags & libc::O_CREAT != 0 && flags & libc::O_PATH == 0;
        let creating = creates.then(|| self.open_writers.begin_creating());
        let (resolved, created) = if creates && name != b"." && name != b".." {
            let (name, parent) = self.names.name(caller, directory, name).await?;
            match caller.check(&parent, WRITE) {
                Ok(()) => {
                    let new =
                        NewInode { mode: libc::S_IFREG | mode & 0o7777, ..NewInode::default() };
                    let inode = self.names.build(caller, &parent, &name.bytes, new).await?;
                    self.lookups
                        .find_or_create(*caller.op(&self.ops), Some(&name), &inode, Hold::Always)
                        .await?
                }
                Err(refusal) => match self.lookups.find(&name, Hold::Always).await {
                    Err(error) if error.errno == Errno::ENOENT => return Err(refusal),
                    found => (found?, false),
                },
            }
        } else {
            let reads = flags & (libc::O_ACCMODE | libc::O_PATH | libc::O_TRUNC) == libc::O_RDONLY;
            let hold = if reads { Hold::ForReading } else { Hold::Always };
            (self.names.resolve(caller, directory, name, hold).await?, false)
        };
        // Write-back waits for a creation, and an old file's load may wait for write-back.
        let _creating = creating.filter(|_| created);
        ensure(created || !creates || flags & libc::O_EXCL == 0, Errno::EEXIST)?;
        if resolved.attr.kind() == Kind::Symlink {
            return Ok(OpenFile::new(held(resolved)?, false, false));
        }
        self.finish_open(caller, held(resolved)?, flags, created).await
    }

    /// As `O_TMPFILE`.
    pub async fn create_unnamed(
        &self,
        caller: &Caller,
        directory: Ino,
        mode: u32,
    ) -> Result<OpenFile> {
        let parent = self.names.searchable(caller, directory).await?;
        caller.check(&parent, WRITE)?;
        let new = NewInode { mode: libc::S_IFREG | mode & 0o7777, ..NewInode::default() };
        let inode = self.names.build(caller, &parent, b"", new).await?;
        let (resolved, _) =
            self.lookups.find_or_create(*caller.op(&self.ops), None, &inode, Hold::Always).await?;
        Ok(OpenFile::new(held(resolved)?, true, true))
    }

    async fn finish_open(
        &self,
        caller: &Caller,
        mut file: Rc<CachedInode>,
        flags: i32,
        created: bool,
    ) -> Result<OpenFile> {
        let truncates = flags & libc::O_TRUNC != 0;
        let mask = match flags & libc::O_ACCMODE {
            libc::O_RDONLY if !truncates => READ,
            libc::O_WRONLY => WRITE,
            _ => READ | WRITE,
        };
        if file.state().inode.stub.is_some()
            && file.attr().kind() == Kind::File
            && flags & (libc::O_PATH | libc::O_DIRECTORY) == 0
        {
            caller.check(&file.attr(), mask)?;
            file = Box::pin(self.names.stubs.prepare_open(file, flags)).await?;
        }
        let attr = file.attr();
        ensure(flags & libc::O_DIRECTORY == 0 || attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
        if self.writer.has_outlived_mapping(&file) {
            _ = Box::pin(self.writer.mappings.tend(&file)).await;
        }
        self.writer.clear_error(&file, None).await;
        self.evictor.note_opened(&file, created);
        let writes = flags & libc::O_PATH == 0 && flags & libc::O_ACCMODE != libc::O_RDONLY;
        if writes {
            self.open_writers.note_opened(&file);
        }
        let mut open = OpenFile::new(file, created, writes);
        if flags & libc::O_PATH != 0 || created {
            return Ok(open);
        }
        ensure(attr.kind() != Kind::Symlink, Errno::ELOOP)?;
        ensure(
            attr.kind() != Kind::Directory || (mask == READ && flags & libc::O_CREAT == 0),
            Errno::EISDIR,
        )?;
        caller.check(&attr, mask)?;
        if truncates && attr.kind() == Kind::File {
            let change =
                AttrChange { size: Some(0), through_descriptor: true, ..AttrChange::default() };
            open.attr = self.attributes.set(&caller.next_step(), attr.ino, change).await?;
        }
        Ok(open)
    }

    /// Fetches a small file that has just been opened for reading, and publishes its view.
    pub async fn prepare_open(&self, open: &OpenFile, reading: bool) {
        if open.attr.kind() == Kind::File {
            let is_short = reading && BlockRange::of_small_file(&open.attr).is_some();
            // The client's own open reports a failure.
            _ = self
                .cache
                .chunks
                .files
                .place(open.attr.ino, if is_short { Length::Short } else { Length::Long })
                .await;
        }
        match open.attr.kind() {
            Kind::File if reading => self.reader.prefetch(&open.file).await,
            Kind::File => self.cache.publish(&open.file),
            _ => {}
        }
    }

    /// Notes that a name has been opened for reading, and fetches those that are likely to follow.
    pub fn follow_series(
        self: &Rc<Self>,
        series: &mut Series,
        caller: &Caller,
        (directory, name): (Ino, &[u8]),
        open: &OpenFile,
    ) {
        if BlockRange::of_small_file(&open.attr).is_none() {
            return;
        }
        for (index, name) in series.note(directory, name).into_iter().enumerate() {
            let (this, caller) = (self.clone(), caller.clone());
            tokio::task::spawn_local(async move {
                let found = this.names.resolve(&caller, directory, &name, Hold::ForReading).await;
                if index == 0 {
                    this.cache.shared.withdraw_name(directory, &name);
                }
                if let Some(file) = found.ok().and_then(|resolved| resolved.file) {
                    this.reader.prefetch(&file).await;
                }
            });
        }
    }

    /// As `fallocate`. Space is checked, not set aside: chunks are placed when they are written.
    pub async fn allocate(&self, ino: Ino, mode: i32, offset: u64, length: u64) -> Result<()> {
        ensure(length > 0, Errno::EINVAL)?;
        let end =
            offset.checked_add(length).filter(|end| *end <= FILE_BYTES_MAX).ok_or(Errno::EFBIG)?;
        let keep_size = mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        let attr = self.attributes.get(ino).await?;
        check_writable(&attr)?;
        match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => {
                let needed = length.saturating_sub(attr.allocated);
                let check = async || {
                    let fits = needed <= self.cache.chunks.space.pool_free_bytes()
                        || needed <= self.space().await?.free_bytes;
                    ensure(fits, Errno::ENOSPC)
                };
                self.buffers.with_space(check).await?;
            }
            libc::FALLOC_FL_PUNCH_HOLE if !keep_size => return Err(Errno::EOPNOTSUPP.into()),
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
                for part in blocks::split(offset..end.min(attr.size), PUNCHED_BYTES_MAX) {
                    self.writer.queue(ino, Extent::zeros(part), Origin::Daemon);
                    self.writer.flush(ino).await?;
                }
            }
            _ => return Err(Errno::EOPNOTSUPP.into()),
        }
        if !keep_size && end > attr.size {
            self.writer.queue(ino, Extent::zeros(end..end), Origin::Daemon);
        }
        self.writer.commit(ino).await
    }

    /// As `SEEK_HOLE` or `SEEK_DATA`.
    pub async fn seek(&self, ino: Ino, offset: u64, hole: bool) -> Result<u64> {
        self.writer.commit(ino).await?;
        let file = self.holds.current(ino).await?;
        let Attr { size, immutable, .. } = file.attr();
        ensure(offset < size, Errno::ENXIO)?;
        let (mapper, layout) = (file.state().inode.mapper, file.state().inode.layout);
        // Owners know neither what a mapping elsewhere has changed, nor what a source holds.
        if immutable
            || file.state().inode.stub.is_some()
            || mapper.is_some_and(|mapper| mapper != self.rpc.rank())
        {
            return Ok(if hole { size } else { offset });
        }
        let owners = self.rpc.placement().chunks(ino, layout).owners(offset..size);
        let found =
            self.rpc.call_each(owners, FindBlock { ino, layout, offset, end: size, hole }).await?;
        Ok(found.into_iter().flatten().min().or(hole.then_some(size)).ok_or(Errno::ENXIO)?)
    }

    /// The space in the pool. Nodes that do not answer soon add nothing to it.
    pub async fn space(&self) -> Result<Space> {
        let ask =
            |rank| tokio::time::timeout(self.rpc.lease_term() / 4, self.rpc.call(rank, GetSpace));
        let spaces = futures::future::join_all(self.rpc.map().ranks().map(ask)).await;
        Ok(spaces.into_iter().flatten().flatten().fold(Space::default(), |sum, space| Space {
            total_bytes: sum.total_bytes + space.total_bytes,
            free_bytes: sum.free_bytes + space.free_bytes,
            entries: sum.entries + space.entries,
        }))
    }
}
