//! The requests that open files, and read, map and commit their bytes.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use mayfly_base::{Error, Result};
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::message::{At, PinUse, Reply, Request, Span};
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_vfs::{Change, PageUse, Readable};
use tokio::time::{Instant, sleep};

use super::serving::{Serving, Stop, last_name, stop};

const BUFFER_RETRY: Duration = Duration::from_millis(1);

impl Serving<'_> {
    /// Lets clients trust the file's view again, now that its posted writes are taken.
    pub(super) fn catch_up(&self, ino: Ino) {
        self.vfs.shared_cache().catch_up(ino, || self.sessions.take_writes());
    }

    pub(super) async fn open(&self, at: At, flags: i32, mode: u32) -> Result<Reply, Stop> {
        let mut walk = self.walk(at)?;
        let open = walk.open(flags, mode).await.map_err(stop(false))?;
        let attr = open.attr;
        self.recorder.count_open(&attr, flags);
        if open.created || flags & libc::O_TRUNC != 0 {
            self.call.note_begun(attr.ino, self.rpc.clock().tick());
        }
        let reading = flags & (libc::O_ACCMODE | libc::O_PATH) == libc::O_RDONLY;
        if reading {
            let series = &mut self.call.client.series.borrow_mut();
            self.vfs.files.follow_series(series, self.owner, walk.last(), &open);
        }
        self.vfs.files.prepare_open(&open, reading).await;
        if flags & libc::O_TRUNC != 0 && !open.created {
            self.vfs.fronts.drop_pages(attr.ino, 0..FILE_BYTES_MAX).await?;
        }
        if open.created && flags & libc::O_TMPFILE != libc::O_TMPFILE {
            self.vfs.fronts.raise(|| Change::Made(last_name(&walk), attr)).await;
        }
        if !reading && flags & libc::O_PATH == 0 {
            self.vfs.fronts.watchers().inspect(|watchers| watchers.note_writer(attr.ino, false));
        }
        self.catch_up(attr.ino);
        open.keep_while(self.call.lasts());
        Ok(Reply::Attr(attr))
    }

    pub(super) async fn stat(&self, at: At, follow: bool) -> Result<Reply, Stop> {
        if at.path.length == 0 {
            self.catch_up(at.start);
            return Ok(Reply::Attr(self.vfs.attributes.get(at.start).await?));
        }
        let attr = self.resolve(at, follow).await?;
        if attr.kind() != Kind::Directory {
            return Ok(Reply::Attr(attr));
        }
        match self.vfs.attributes.get(attr.ino).await {
            // It was there when its name was looked up.
            Err(error) if error.errno == Errno::ESTALE => Ok(Reply::Attr(attr)),
            attr => Ok(Reply::Attr(attr?)),
        }
    }

    pub(super) async fn read(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
        distrusts: bool,
    ) -> Result<Reply> {
        self.catch_up(ino);
        let mut readable = self.vfs.reader.prepare(ino, offset, length).await?;
        if let (Readable::InBackingFile(length @ 1..), true) = (&readable, distrusts) {
            let length = (CHUNK_BYTES - offset % CHUNK_BYTES).min(*length);
            readable = Readable::Fetched(self.vfs.reader.read(ino, offset, length).await?);
        }
        let mut bytes = match readable {
            Readable::InBackingFile(length) => {
                self.recorder.count_read(ino, length);
                return Ok(Reply::Present { length });
            }
            Readable::Fetched(bytes) => bytes,
        };
        self.recorder.count_read(ino, bytes.len() as u64);
        let pool =
            self.rpc.buffers().ok_or_else(|| Error::io("this daemon has no stream buffers"))?;
        let give_up = Instant::now() + self.rpc.deadline();
        loop {
            if let Some(start) = pool.position(&bytes) {
                let reply = Reply::Streamed { start: start as u32, length: bytes.len() as u32 };
                self.call.lend(bytes);
                return Ok(reply);
            }
            let buffer = pool.take(bytes.len()).or_else(|| {
                self.sessions.return_buffers();
                pool.take(bytes.len())
            });
            match buffer {
                Some(mut buffer) => {
                    let length = bytes.len();
                    let copy = move || {
                        buffer.copy_from_slice(&bytes);
                        Bytes::from_owner(buffer)
                    };
                    bytes = self.rpc.workers().run_on(length, copy).await;
                }
                None if Instant::now() < give_up => sleep(BUFFER_RETRY).await,
                None => return Err(Error::io("stalled clients hold every stream buffer")),
            }
        }
    }

    pub(super) async fn append(&self, ino: Ino, Span { start, length }: Span) -> Result<Reply> {
        let bytes = self
            .call
            .client
            .memory
            .arena_bytes(start as usize, length as usize)
            .ok_or(Errno::EFAULT)?;
        self.recorder.count_written(ino, length.into());
        let end = self.vfs.writer.append_once(self.op, ino, bytes).await?;
        self.call.client.last_active.set(Some(self.rpc.clock().tick()));
        self.vfs.fronts.drop_pages(ino, end - u64::from(length)..end).await?;
        Ok(Reply::Offset(end))
    }

    pub(super) async fn pin(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
        usage: PinUse,
        or_fuse: bool,
    ) -> Result<Reply> {
        let shares_pages = match self.vfs.fronts.page_use(ino) {
            PageUse::Closed => false,
            PageUse::Read => usage == PinUse::Write,
            PageUse::Written => true,
        };
        if or_fuse && shares_pages && !self.vfs.mappings.is_writable(ino) {
            return Ok(Reply::UseFuse);
        }
        self.vfs.fronts.collect_pages(ino, offset..offset.saturating_add(length)).await?;
        self.vfs.mappings.pin(ino, offset, length, usage).await?;
        if usage != PinUse::Read {
            self.call.client.note_written(ino);
        }
        Ok(Reply::Attr(self.vfs.attributes.cached(ino).await?))
    }

    /// For `Commit` and `Sync`.
    pub(super) async fn commit(&self, ino: Ino) -> Result<Reply> {
        self.call.client.written.borrow_mut().remove(&ino);
        self.vfs.fronts.collect_pages(ino, 0..FILE_BYTES_MAX).await?;
        match self.call.request {
            Request::Sync { .. } => self.vfs.writer.sync(ino).await?,
            _ => self.vfs.writer.commit(ino).await?,
        }
        if self.vfs.mappings.is_writable(ino) {
            self.call.client.note_written(ino);
        }
        self.vfs.writer.check_no_collision(ino)?;
        Ok(Reply::Done)
    }

    pub(super) async fn commit_all(&self) -> Result<()> {
        let commit = async |ino| {
            self.vfs.fronts.collect_pages(ino, 0..FILE_BYTES_MAX).await?;
            self.vfs.writer.commit(ino).await
        };
        join_all(self.call.client.written.take().into_iter().map(&commit))
            .await
            .into_iter()
            .collect()
    }
}
