//! Turns a client's request into calls of the VFS.

mod files;
mod listing;
mod names;
mod serving;

use std::rc::Rc;

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::message::{LockHolder, Reply, Request};
use mayfly_protocol::{Errno, Kind, LockMode, LockRange};
use mayfly_rpc::Rpc;
use mayfly_server::api::LockOwner;
use mayfly_server::client::Ops;
use mayfly_vfs::{Caller, Change, Conflict, LockRequest, NewInode, Vfs};
use tokio::sync::SetOnce;

use self::serving::{Serving, Stop};
use super::call::Call;
use super::sessions::Sessions;
use crate::activity::{Operation, Recorder};

pub(super) struct Dispatcher {
    pub(super) vfs: Rc<Vfs>,
    pub(super) rpc: Rc<Rpc>,
    pub(super) ops: Rc<Ops>,
    pub(super) recorder: Rc<Recorder>,
    pub(super) sessions: Rc<Sessions>,
    pub(super) owner: Caller,
    /// Calls wait for this after a restart.
    pub(super) recovered: SetOnce<()>,
}

impl Dispatcher {
    pub(super) async fn serve(&self, call: Call) {
        let Dispatcher { vfs, rpc, ops, recorder, sessions, owner, recovered } = self;
        let timer = recorder.begin(operation_of(&call.request));
        if !recovered.initialized() {
            recovered.wait().await;
        }
        let op = call.op(ops);
        let caller = owner.repeating(*op);
        let serving = Serving { vfs, rpc, recorder, sessions, call: &call, owner, caller, op: *op };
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
        recorder.end(timer);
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
            Request::Read { ino, offset, length, distrusts } => {
                Ok(Box::pin(self.read(ino, offset, length, distrusts)).await?)
            }
            Request::Commit { ino } | Request::Sync { ino } => {
                Ok(Box::pin(self.commit(ino)).await?)
            }
            _ => Box::pin(self.dispatch_by_path()).await,
        }
    }

    async fn dispatch_by_path(&self) -> Result<Reply, Stop> {
        let Serving { vfs, call, caller, .. } = self;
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
                return bytes(vfs.names.read_link(attr.ino).await?);
            }
            Request::Link { from, follow, to } => self.link(from, follow, to).await?,
            Request::Rename { from, to, flags } => self.rename(from, to, flags).await?,
            Request::SetAttr { at, follow, change } => {
                let ino = self.resolve(at, follow).await?.ino;
                vfs.attributes.set(caller, ino, change).await?;
                match change.size {
                    Some(size) => vfs.fronts.drop_pages(ino, size..FILE_BYTES_MAX).await?,
                    None => vfs.fronts.raise(|| Change::Attributes(ino)).await,
                }
            }
            Request::GetXattr { at, follow, name } => {
                return bytes(
                    vfs.attributes
                        .get_xattr(caller, self.resolve(at, follow).await?.ino, &call.bytes(name)?)
                        .await?,
                );
            }
            Request::ListXattrs { at, follow } => {
                return bytes(
                    vfs.attributes.list_xattrs(self.resolve(at, follow).await?.ino).await?,
                );
            }
            Request::SetXattr { at, follow, name, value, flags } => {
                let (ino, value) = (
                    self.resolve(at, follow).await?.ino,
                    value.map(|value| call.bytes(value)).transpose()?,
                );
                vfs.attributes
                    .set_xattr(caller, ino, &call.bytes(name)?, value.as_deref(), flags)
                    .await?;
            }
            Request::PathOf { ino } => return bytes(vfs.names.path_of(ino).await?),
            _ => return Ok(Box::pin(self.dispatch_by_inode()).await?),
        }
        Ok(Reply::Done)
    }

    async fn dispatch_by_inode(&self) -> Result<Reply> {
        let Serving { vfs, call, .. } = self;
        match call.request {
            Request::List { directory, cursor, capacity } => {
                return self.list(directory, cursor, capacity as usize).await;
            }
            Request::Watch { ino } => {
                let client = Rc::downgrade(&call.client);
                vfs.fronts.add_watch(ino, move || client.strong_count() > 0);
            }
            Request::StatFs => return Ok(Reply::Space(vfs.files.space().await?)),
            Request::Settle { ino } => {
                self.catch_up(ino);
                vfs.writer.settle_pinned(ino).await?;
                return Ok(Reply::Attr(vfs.attributes.get(ino).await?));
            }
            Request::Append { ino, bytes } => return self.append(ino, bytes).await,
            Request::CommitAll => self.commit_all().await?,
            Request::FreeArenaSpace { write } => {
                if let Some(ino) = call.client.file_of_write(write.into()) {
                    vfs.writer.flush_oldest(ino).await?;
                }
            }
            Request::Allocate { ino, mode, offset, length } => {
                vfs.files.allocate(ino, mode, offset, length).await?;
                let zeroes = mode & !libc::FALLOC_FL_KEEP_SIZE != 0;
                let end = offset + length;
                vfs.fronts.drop_pages(ino, if zeroes { offset } else { end }..end).await?;
            }
            Request::Seek { ino, offset, hole } => {
                return Ok(Reply::Offset(vfs.files.seek(ino, offset, hole).await?));
            }
            Request::Pin { ino, offset, length, usage, or_fuse } => {
                return self.pin(ino, offset, length, usage, or_fuse).await;
            }
            Request::Lock { ino, holder, mode, range, wait } => {
                if mode != LockMode::Exclusive {
                    vfs.fronts.collect_pages(ino, 0..FILE_BYTES_MAX).await?;
                }
                vfs.locks.lock(ino, self.lock_request(holder, mode, range), wait).await?
            }
            Request::LockDirectory { ino, token, mode, wait } => {
                let request =
                    self.lock_request(LockHolder::Flock { token }, mode, LockRange::WHOLE);
                vfs.locks.lock_directory(ino, request, wait).await?
            }
            Request::DirectoryClosed => {
                _ = vfs.fronts.kernel_locks().map(|locks| locks.release_closed())
            }
            Request::TestLock { ino, holder, mode, range } => {
                if let Some(Conflict { mode, range, pid }) =
                    vfs.locks.test(ino, self.lock_request(holder, mode, range)).await?
                {
                    return Ok(Reply::Conflict { mode, range, pid });
                }
            }
            _ => return Err(Errno::EINVAL.into()),
        }
        Ok(Reply::Done)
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
