//! Opening files, and the operations on their extent.

use std::rc::Rc;

use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, Space};

use super::caller::{Caller, READ, WRITE};
use super::names::NewInode;
use crate::cache::{File, Origin, Sighting};
use crate::error::{Error, Result, ensure};
use crate::home::{Content, FindBlock, GetSpace, Hold, Piece};
use crate::node::Node;

/// Holes are punched this much at a time.
const PUNCHED_BYTES_MAX: u64 = 256 << 20;

/// While this lives, the inode outlives its last name.
pub(crate) struct OpenFile {
    /// As of the open.
    pub(crate) attr: Attr,
    pub(crate) created: bool,
    file: Rc<File>,
    writes: bool,
    _alive: Rc<()>,
}

impl OpenFile {
    fn new(file: Rc<File>, created: bool, writes: bool) -> OpenFile {
        let alive = Rc::new(());
        let weak = Rc::downgrade(&alive);
        file.claim(writes, move || weak.strong_count() > 0);
        OpenFile { attr: file.attr(), created, file, writes, _alive: alive }
    }

    /// Keeps the file open for as long as `lasts` says so, in place of this guard.
    pub(crate) fn keep_while(self, lasts: impl Fn() -> bool + 'static) {
        let OpenFile { file, writes, _alive: alive, .. } = self;
        drop(alive);
        file.claim(writes, lasts);
    }
}

fn held(sighting: Sighting) -> Result<Rc<File>> {
    sighting.file.ok_or_else(|| Error::io("a home did not let this node hold a file"))
}

impl Node {
    pub(crate) async fn open(&self, caller: &Caller, ino: Ino, flags: i32) -> Result<OpenFile> {
        self.finish_open(caller, self.current(ino).await?, flags, false).await
    }

    /// Opens a name as `open` would with these flags, `O_CREAT` or not.
    ///
    /// A symbolic link is not followed but opened, for the caller to decide.
    pub(crate) async fn create(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        flags: i32,
        mode: u32,
    ) -> Result<OpenFile> {
        let creates = flags & libc::O_CREAT != 0 && flags & libc::O_PATH == 0;
        let _creating = creates.then(|| self.begin_creating());
        let (sighting, created) = if creates && name != b"." && name != b".." {
            let (name, parent) = self.name(caller, directory, name).await?;
            match caller.check(&parent, WRITE) {
                Ok(()) => {
                    let inode =
                        NewInode { mode: libc::S_IFREG | mode & 0o7777, ..NewInode::default() }
                            .build(caller, &parent)?;
                    self.find_or_create(self.op_of(caller), Some(&name), &inode, Hold::Always)
                        .await?
                }
                Err(refusal) => match self.find(&name, Hold::Always).await {
                    Err(error) if error.errno == Errno::ENOENT => return Err(refusal),
                    found => (found?, false),
                },
            }
        } else {
            let reads = flags & (libc::O_ACCMODE | libc::O_PATH | libc::O_TRUNC) == libc::O_RDONLY;
            let hold = if reads { Hold::ForReading } else { Hold::Always };
            (self.sight_name(caller, directory, name, hold).await?, false)
        };
        ensure(created || !creates || flags & libc::O_EXCL == 0, Errno::EEXIST)?;
        if sighting.attr.kind() == Kind::Symlink {
            return Ok(OpenFile::new(held(sighting)?, false, false));
        }
        self.finish_open(caller, held(sighting)?, flags, created).await
    }

    /// As `O_TMPFILE`.
    pub(crate) async fn create_unnamed(
        &self,
        caller: &Caller,
        directory: Ino,
        mode: u32,
    ) -> Result<OpenFile> {
        let parent = self.searchable(caller, directory).await?;
        caller.check(&parent, WRITE)?;
        let inode = NewInode { mode: libc::S_IFREG | mode & 0o7777, ..NewInode::default() }
            .build(caller, &parent)?;
        let (sighting, _) =
            self.find_or_create(self.op_of(caller), None, &inode, Hold::Always).await?;
        Ok(OpenFile::new(held(sighting)?, true, true))
    }

    async fn finish_open(
        &self,
        caller: &Caller,
        file: Rc<File>,
        flags: i32,
        created: bool,
    ) -> Result<OpenFile> {
        let attr = file.attr();
        ensure(flags & libc::O_DIRECTORY == 0 || attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
        self.clear_write_error(&file, false);
        self.note_opened(&file, created);
        let writes = flags & libc::O_PATH == 0 && flags & libc::O_ACCMODE != libc::O_RDONLY;
        if writes {
            self.note_writer(&file);
        }
        let mut open = OpenFile::new(file, created, writes);
        if flags & libc::O_PATH != 0 || created {
            return Ok(open);
        }
        let truncates = flags & libc::O_TRUNC != 0;
        let mask = match flags & libc::O_ACCMODE {
            libc::O_RDONLY if !truncates => READ,
            libc::O_WRONLY => WRITE,
            _ => READ | WRITE,
        };
        ensure(attr.kind() != Kind::Symlink, Errno::ELOOP)?;
        ensure(
            attr.kind() != Kind::Directory || (mask == READ && flags & libc::O_CREAT == 0),
            Errno::EISDIR,
        )?;
        caller.check(&attr, mask)?;
        if truncates && attr.kind() == Kind::File {
            let change =
                AttrChange { size: Some(0), through_descriptor: true, ..AttrChange::default() };
            open.attr = self.set_attr(&caller.next_step(), attr.ino, change).await?;
        }
        Ok(open)
    }

    /// Fetches a small file that has just been opened for reading, and publishes its view.
    pub(crate) async fn prepare_open(&self, open: &OpenFile, reading: bool) {
        if open.attr.kind() == Kind::File {
            self.prefetch(&open.file, reading).await;
        }
    }

    /// As `fallocate`. Room is checked, not set aside: chunks are placed when they are written.
    pub(crate) async fn allocate(
        &self,
        ino: Ino,
        mode: i32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        ensure(length > 0, Errno::EINVAL)?;
        let end =
            offset.checked_add(length).filter(|end| *end <= FILE_BYTES_MAX).ok_or(Errno::EFBIG)?;
        let keep_size = mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        let attr = self.get_attr(ino).await?;
        Node::check_writable(&attr)?;
        match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => {
                let needed = length.saturating_sub(attr.allocated);
                ensure(
                    needed <= self.own_space().free_bytes
                        || needed <= self.space().await?.free_bytes,
                    Errno::ENOSPC,
                )?;
            }
            libc::FALLOC_FL_PUNCH_HOLE if !keep_size => return Err(Errno::EOPNOTSUPP.into()),
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
                for part in crate::blocks::split(offset..end.min(attr.size), PUNCHED_BYTES_MAX) {
                    let content = Content::Zeros(part.end - part.start);
                    self.queue_write(ino, Piece { offset: part.start, content }, Origin::Daemon);
                    self.ship(ino).await?;
                }
            }
            _ => return Err(Errno::EOPNOTSUPP.into()),
        }
        if !keep_size && end > attr.size {
            self.queue_write(
                ino,
                Piece { offset: end, content: Content::Zeros(0) },
                Origin::Daemon,
            );
        }
        self.commit(ino).await
    }

    /// As `SEEK_HOLE` or `SEEK_DATA`.
    pub(crate) async fn seek(&self, ino: Ino, offset: u64, hole: bool) -> Result<u64> {
        self.commit(ino).await?;
        let file = self.current(ino).await?;
        let Attr { size, immutable, .. } = file.attr();
        ensure(offset < size, Errno::ENXIO)?;
        // Owners know neither what a mapping elsewhere has changed, nor what a source holds.
        if immutable || file.inode(|inode| inode.mapper.is_some_and(|mapper| mapper != self.rank()))
        {
            return Ok(if hole { size } else { offset });
        }
        let owners =
            self.placement.chunk_owners(ino, offset / CHUNK_BYTES..size.div_ceil(CHUNK_BYTES));
        let found = self.call_each(owners, FindBlock { ino, offset, end: size, hole }).await?;
        Ok(found.into_iter().flatten().min().or(hole.then_some(size)).ok_or(Errno::ENXIO)?)
    }

    /// The room in the pool. Nodes that do not answer soon add nothing to it.
    pub(crate) async fn space(&self) -> Result<Space> {
        let ask = |rank| tokio::time::timeout(self.lease_term() / 4, self.call(rank, GetSpace));
        let spaces = futures::future::join_all(self.placement.ranks().map(ask)).await;
        Ok(spaces.into_iter().flatten().flatten().fold(Space::default(), |sum, space| Space {
            total_bytes: sum.total_bytes + space.total_bytes,
            free_bytes: sum.free_bytes + space.free_bytes,
            entries: sum.entries + space.entries,
        }))
    }
}
