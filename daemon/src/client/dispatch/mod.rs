//! Turns a client's request into calls of the file-system API.

mod listing;
mod names;

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::message::{At, LockHolder, PinUse, Reply, Request, Span};
use mayfly_protocol::{Attr, Errno, Ino, Kind, LockMode, LockRange};

use super::Clients;
use super::session::Call;
use crate::activity::Operation;
use crate::cache::{PageUse, Readable};
use crate::error::{Error, Result, ensure};
use crate::fs::{Caller, Change, Conflict, LockOwner, LockRequest, NewInode, Walk, WalkError};
use crate::home::Tenant;
use crate::node::Node;
use crate::store::Op;

const BUFFER_RETRY: Duration = Duration::from_millis(1);

/// Why a request has no ordinary reply.
enum Stop {
    Failed(Error),
    Escaped { path: Vec<u8>, second: bool },
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Stop {
        Stop::Failed(error.into())
    }
}

fn stop(second: bool) -> impl Fn(WalkError) -> Stop {
    move |error| match error {
        WalkError::Failed(error) => Stop::Failed(error),
        WalkError::Escaped(path) => Stop::Escaped { path, second },
    }
}

struct Serving<'a> {
    clients: &'a Clients,
    node: &'a Node,
    call: &'a Call,
    caller: Caller,
    op: Op,
}

impl Clients {
    pub(super) async fn serve(self: Rc<Self>, call: Call) {
        let node = &self.node;
        let timer = node.recorder.begin(operation_of(&call.request));
        node.recovered().await;
        let op = call.op(node);
        let serving = Serving {
            clients: &self,
            node,
            call: &call,
            caller: self.owner.repeating(*op),
            op: *op,
        };
        let reply = match serving.dispatch().await {
            Ok(reply) => reply,
            Err(Stop::Escaped { path, second }) => call.span(&path).map_or_else(
                |error| Reply::Failed(error.errno),
                |path| Reply::Escaped { path, second },
            ),
            Err(Stop::Failed(Error { errno, cause })) => {
                if let Some(cause) = cause {
                    tracing::info!(
                        "{:?} of process {} failed: {cause}",
                        call.request,
                        call.client.process.pid
                    );
                }
                Reply::Failed(errno)
            }
        };
        call.reply(reply);
        self.expect_request();
        node.recorder.end(timer);
    }
}

fn operation_of(request: &Request) -> Operation {
    use Request::*;
    match request {
        Open { .. } => Operation::Open,
        Stat { .. } | Access { .. } | ReadLink { .. } => Operation::Stat,
        Read { .. } => Operation::Read,
        Append { .. } | FreeArenaSpace { .. } | Settle { .. } => Operation::Write,
        Commit { .. } | Sync { .. } | CommitAll => Operation::Commit,
        List { .. } => Operation::List,
        Make { .. } | Symlink { .. } | Link { .. } | Remove { .. } | Rename { .. } => {
            Operation::Change
        }
        SetAttr { .. } | SetXattr { .. } | Allocate { .. } => Operation::Change,
        Lock { .. } | LockDirectory { .. } | TestLock { .. } => Operation::Lock,
        _ => Operation::Other,
    }
}

/// Most requests are small; the futures of the others are boxed, so that those stay cheap to move.
impl Serving<'_> {
    async fn dispatch(&self) -> Result<Reply, Stop> {
        match self.call.request {
            Request::Open { at, flags, mode } => Box::pin(self.open(at, flags, mode)).await,
            Request::Stat { at, follow } => Box::pin(self.stat(at, follow)).await,
            Request::Remove { at, directory } => Box::pin(self.remove(at, directory)).await,
            Request::Read { ino, offset, length } => {
                Ok(Box::pin(self.read(ino, offset, length)).await?)
            }
            Request::Commit { ino } | Request::Sync { ino } => {
                self.call.client.written.borrow_mut().remove(&ino);
                Box::pin(self.node.collect_pages(ino, 0..FILE_BYTES_MAX)).await?;
                match self.call.request {
                    Request::Sync { .. } => Box::pin(self.node.sync(ino)).await?,
                    _ => Box::pin(self.node.commit(ino)).await?,
                }
                if self.node.is_mapped_for_writing(ino) {
                    self.call.client.note_written(ino);
                }
                self.node.check_no_collision(ino)?;
                Ok(Reply::Done)
            }
            _ => Box::pin(self.dispatch_by_path()).await,
        }
    }

    async fn dispatch_by_path(&self) -> Result<Reply, Stop> {
        let Serving { node, call, caller, .. } = self;
        let bytes = |bytes: Vec<u8>| Ok(Reply::Bytes(call.span(&bytes)?));
        match call.request {
            Request::Access { at, follow, mask } => {
                let attr = self.resolve(at, follow).await?;
                caller.check(&attr, mask)?;
                return Ok(Reply::Attr(attr));
            }
            Request::Make { at, mode, device } => {
                let mode = if mode & libc::S_IFMT == 0 { mode | libc::S_IFREG } else { mode };
                return Ok(Reply::Attr(
                    self.make(at, NewInode { mode, device, target: Vec::new() }).await?,
                ));
            }
            Request::Symlink { at, target } => {
                self.make(
                    at,
                    NewInode {
                        mode: libc::S_IFLNK | 0o777,
                        device: 0,
                        target: call.bytes(target)?,
                    },
                )
                .await?;
            }
            Request::ReadLink { at } => {
                let attr = self.resolve(at, false).await?;
                ensure(attr.kind() == Kind::Symlink, Errno::EINVAL)?;
                return bytes(node.read_link(attr.ino).await?);
            }
            Request::Link { from, follow, to } => self.link(from, follow, to).await?,
            Request::Rename { from, to, flags } => self.rename(from, to, flags).await?,
            Request::SetAttr { at, follow, change } => {
                let ino = self.resolve(at, follow).await?.ino;
                node.set_attr(caller, ino, change).await?;
                match change.size {
                    Some(size) => node.drop_pages(ino, size..FILE_BYTES_MAX).await?,
                    None => node.raise(|| Change::Attributes(ino)).await,
                }
            }
            Request::GetXattr { at, follow, name } => {
                return bytes(
                    node.get_xattr(caller, self.resolve(at, follow).await?.ino, &call.bytes(name)?)
                        .await?,
                );
            }
            Request::ListXattrs { at, follow } => {
                return bytes(node.list_xattrs(self.resolve(at, follow).await?.ino).await?);
            }
            Request::SetXattr { at, follow, name, value, flags } => {
                let (ino, value) = (
                    self.resolve(at, follow).await?.ino,
                    value.map(|value| call.bytes(value)).transpose()?,
                );
                node.set_xattr(caller, ino, &call.bytes(name)?, value.as_deref(), flags).await?;
            }
            Request::PathOf { ino } => return bytes(node.path_of(ino).await?),
            _ => return Ok(Box::pin(self.dispatch_by_inode()).await?),
        }
        Ok(Reply::Done)
    }

    async fn dispatch_by_inode(&self) -> Result<Reply> {
        let Serving { node, call, .. } = self;
        match call.request {
            Request::List { directory, cursor, capacity } => {
                return self.list(directory, cursor, capacity as usize).await;
            }
            Request::Watch { ino } => {
                let client = Rc::downgrade(&call.client);
                node.add_watch(ino, move || client.strong_count() > 0);
            }
            Request::StatFs => return Ok(Reply::Space(node.space().await?)),
            Request::Settle { ino } => {
                self.catch_up(ino);
                node.settle_pinned(ino).await?;
                return Ok(Reply::Attr(node.get_attr(ino).await?));
            }
            Request::Append { ino, bytes: Span { start, length } } => {
                let bytes = call
                    .client
                    .memory
                    .arena_bytes(start as usize, length as usize)
                    .ok_or(Errno::EFAULT)?;
                node.count_written(ino, length.into());
                let end = node.append_once(self.op, ino, bytes).await?;
                call.client.note_activity(node);
                node.drop_pages(ino, end - u64::from(length)..end).await?;
                return Ok(Reply::Offset(end));
            }
            Request::CommitAll => {
                let commits = call.client.written.take().into_iter().map(|ino| self.commit(ino));
                futures::future::join_all(commits).await.into_iter().collect::<Result<()>>()?;
            }
            Request::FreeArenaSpace { write } => {
                if let Some(ino) = call.client.file_of_write(write.into()) {
                    node.ship_oldest(ino).await?;
                }
            }
            Request::Allocate { ino, mode, offset, length } => {
                node.allocate(ino, mode, offset, length).await?;
                let zeroes = mode & !libc::FALLOC_FL_KEEP_SIZE != 0;
                let end = offset + length;
                node.drop_pages(ino, if zeroes { offset } else { end }..end).await?;
            }
            Request::Seek { ino, offset, hole } => {
                return Ok(Reply::Offset(node.seek(ino, offset, hole).await?));
            }
            Request::Pin { ino, offset, length, usage, or_fuse } => {
                let shares_pages = match node.page_use(ino) {
                    PageUse::Closed => false,
                    PageUse::Read => usage == PinUse::Write,
                    PageUse::Written => true,
                };
                if or_fuse && shares_pages && !node.is_mapped_for_writing(ino) {
                    return Ok(Reply::UseFuse);
                }
                node.collect_pages(ino, offset..offset.saturating_add(length)).await?;
                node.pin(ino, offset, length, usage).await?;
                if usage != PinUse::Read {
                    call.client.note_written(ino);
                }
                return Ok(Reply::Attr(node.current(ino).await?.attr()));
            }
            Request::Lock { ino, holder, mode, range, wait } => {
                if mode != LockMode::Exclusive {
                    node.collect_pages(ino, 0..FILE_BYTES_MAX).await?;
                }
                node.lock(ino, self.lock_request(holder, mode, range), wait).await?
            }
            Request::LockDirectory { ino, token, mode, wait } => {
                let request =
                    self.lock_request(LockHolder::Flock { token }, mode, LockRange::WHOLE);
                node.lock_directory(ino, request, wait).await?
            }
            Request::DirectoryClosed => _ = node.kernel_locks().map(|locks| locks.release_closed()),
            Request::TestLock { ino, holder, mode, range } => {
                if let Some(Conflict { mode, range, pid }) =
                    node.test_lock(ino, self.lock_request(holder, mode, range)).await?
                {
                    return Ok(Reply::Conflict { mode, range, pid });
                }
            }
            _ => return Err(Errno::EINVAL.into()),
        }
        Ok(Reply::Done)
    }

    async fn commit(&self, ino: Ino) -> Result<()> {
        self.node.collect_pages(ino, 0..FILE_BYTES_MAX).await?;
        self.node.commit(ino).await
    }

    fn walk(&self, at: At) -> Result<Walk<'_>> {
        Ok(Walk::new(self.node, &self.caller, at.start, self.call.bytes(at.path)?))
    }

    async fn resolve(&self, at: At, follow: bool) -> Result<Attr, Stop> {
        self.walk(at)?.resolve(follow).await.map_err(stop(false))
    }

    /// Lets clients trust the file's view again, now that its posted writes are taken.
    fn catch_up(&self, ino: Ino) {
        self.node.shared_cache().catch_up(ino, || self.clients.take_writes());
    }

    async fn open(&self, at: At, flags: i32, mode: u32) -> Result<Reply, Stop> {
        let mut walk = self.walk(at)?;
        let open = walk.open(flags, mode).await.map_err(stop(false))?;
        let attr = open.attr;
        self.node.recorder.count_open(&attr, flags);
        if open.created || flags & libc::O_TRUNC != 0 {
            self.call.note_begun(self.node, attr.ino);
        }
        let reading = flags & (libc::O_ACCMODE | libc::O_PATH) == libc::O_RDONLY;
        if reading {
            let series = &mut self.call.client.series.borrow_mut();
            self.node.follow_series(series, &self.clients.owner, walk.last(), &open);
        }
        self.node.prepare_open(&open, reading).await;
        if flags & libc::O_TRUNC != 0 && !open.created {
            self.node.drop_pages(attr.ino, 0..FILE_BYTES_MAX).await?;
        }
        if open.created && flags & libc::O_TMPFILE != libc::O_TMPFILE {
            self.node.raise(|| Change::Made(names::last_name(&walk), attr)).await;
        }
        if !reading && flags & libc::O_PATH == 0 {
            self.node.watchers().inspect(|watchers| watchers.note_writer(attr.ino, false));
        }
        self.catch_up(attr.ino);
        open.keep_while(self.call.lasts());
        Ok(Reply::Attr(attr))
    }

    async fn stat(&self, at: At, follow: bool) -> Result<Reply, Stop> {
        if at.path.length == 0 {
            self.catch_up(at.start);
            return Ok(Reply::Attr(self.node.get_attr(at.start).await?));
        }
        let attr = self.resolve(at, follow).await?;
        if attr.kind() != Kind::Directory {
            return Ok(Reply::Attr(attr));
        }
        match self.node.get_attr(attr.ino).await {
            // It was there when its name was looked up.
            Err(error) if error.errno == Errno::ESTALE => Ok(Reply::Attr(attr)),
            attr => Ok(Reply::Attr(attr?)),
        }
    }

    async fn read(&self, ino: Ino, offset: u64, length: u64) -> Result<Reply> {
        self.catch_up(ino);
        let mut bytes = match self.node.prepare_read(ino, offset, length).await? {
            Readable::InImage(length) => {
                self.node.count_read(ino, length);
                return Ok(Reply::Present { length });
            }
            Readable::Fetched(bytes) => bytes,
        };
        self.node.count_read(ino, bytes.len() as u64);
        let pool = &self.node.stream_pool;
        let give_up = tokio::time::Instant::now() + self.node.settings.deadline;
        loop {
            if let Some(start) = pool.position(&bytes) {
                let reply = Reply::Streamed { start: start as u32, length: bytes.len() as u32 };
                self.call.lend(bytes);
                return Ok(reply);
            }
            let buffer = pool.take(bytes.len()).or_else(|| {
                self.clients
                    .sessions
                    .borrow()
                    .iter()
                    .flatten()
                    .for_each(|client| client.return_buffers());
                pool.take(bytes.len())
            });
            match buffer {
                Some(mut buffer) => {
                    buffer.copy_from_slice(&bytes);
                    bytes = Bytes::from_owner(buffer);
                }
                None if tokio::time::Instant::now() < give_up => {
                    tokio::time::sleep(BUFFER_RETRY).await
                }
                None => return Err(Error::io("stalled clients hold every stream buffer")),
            }
        }
    }

    fn lock_request(&self, holder: LockHolder, mode: LockMode, range: LockRange) -> LockRequest {
        let process = self.call.client.process;
        let (owner, pid) = match holder {
            LockHolder::Process => {
                (LockOwner::Process { pid: process.pid, started: process.started }, process.pid)
            }
            LockHolder::Description { token } => {
                (LockOwner::Description { token, flock: false }, -1)
            }
            LockHolder::Flock { token } => (LockOwner::Description { token, flock: true }, -1),
        };
        LockRequest { owner, mode, range, pid }
    }
}
