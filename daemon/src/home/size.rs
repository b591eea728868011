//! A file's size: commits, appends and truncation, and who may map the file for writing.
//!
//! Writers send bytes straight to the chunk owners, and tell the home only when they commit. So
//! the size never covers bytes that have not arrived, and no message per write reaches the home.

use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::freeing::{Cut, CutCached};
use super::holders::Outdated;
use super::inode::Inode;
use super::pieces::{Content, Piece};
use crate::clock::{Stamp, now_ns};
use crate::error::{Error, Result, ensure};
use crate::node::Node;
use crate::peer::{Bulk, Call, Effect, Expiry};
use crate::store::{Batch, Op, Record, Side, Table};

/// What a node has written since its last commit. It keeps this record until the home has it.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub(crate) struct Commit {
    pub(crate) ino: u64,
    pub(crate) epoch: u32,
    /// The lowest offset written.
    pub(crate) start: Option<u64>,
    /// When a program on that node last opened the file for writing.
    pub(crate) opened: Stamp,
    /// The file has at least this size.
    pub(crate) end: u64,
    /// See [`Inode::reach`].
    pub(crate) reach: u64,
    /// An upper bound on the growth of the allocated bytes.
    pub(crate) allocated: i64,
    pub(crate) written_ns: i64,
    pub(crate) failed: Option<Errno>,
}

impl Record for Commit {
    const TABLE: Table = Table::Uncommitted;
}

impl Commit {
    /// Shows these writes in `attr`.
    pub(crate) fn show(&self, attr: &mut Attr) {
        attr.size = attr.size.max(self.end);
        attr.allocated = attr
            .allocated
            .saturating_add_signed(self.allocated)
            .min(attr.size.next_multiple_of(BLOCK_BYTES));
        attr.mtime_ns = self.written_ns;
        attr.ctime_ns = attr.ctime_ns.max(self.written_ns);
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub(crate) inode: Inode,
    /// The nodes that the caller has to refresh.
    pub(crate) exposed: Vec<Rank>,
}

impl Call for Commit {
    type Reply = Committed;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, from: Rank) -> Result<Committed> {
        node.commit_here(self, Batch::default(), Some(from)).await
    }
}

/// For a write or a commit from before the file's epoch.
pub(super) fn fenced() -> Error {
    Error::new(Errno::EAGAIN, "the file was truncated while its writer was cut off")
}

impl Node {
    /// Saves a commit with `batch`, and recalls every holder but `writer`.
    pub(super) async fn commit_here(
        &self,
        commit: Commit,
        batch: Batch,
        writer: Option<Rank>,
    ) -> Result<Committed> {
        let ino = Ino(commit.ino);
        let mut inode = self.inode(Side::Own, ino)?;
        // The bytes of a commit that is refused may have been stored all the same.
        inode.reach = inode.reach.max(commit.reach);
        inode.version += 1;
        if commit.epoch != inode.epoch {
            self.save_inode(&inode)?;
            self.recall(ino, Outdated::Attributes, writer).await;
            return Err(fenced());
        }
        inode.history.commit(&commit, inode.attr.size, self.clock.tick());
        commit.show(&mut inode.attr);
        inode.failed = inode.failed.or(commit.failed);
        self.save(batch.put(ino.0, 0, &inode))?;
        self.log_content(&inode.attr);
        let exposed = self.recall(ino, Outdated::Attributes, writer).await;
        Ok(Committed { inode: inode.abridged(), exposed })
    }

    /// The daemons that may hold bytes of the file from `offset` on.
    pub(super) fn owners_past(&self, inode: &Inode, offset: u64) -> Vec<Rank> {
        if inode.reach <= offset {
            return Vec::new();
        }
        self.placement
            .chunk_owners(inode.attr.ino, offset / CHUNK_BYTES..inode.reach.div_ceil(CHUNK_BYTES))
    }

    /// Stops the file's writers, under its gate. Returns whether that is sure.
    pub(super) async fn prepare_resize(&self, ino: Ino) -> Result<bool> {
        let kind = self.inode(Side::Own, ino)?.attr.kind();
        ensure(
            kind == Kind::File,
            if kind == Kind::Directory { Errno::EISDIR } else { Errno::EINVAL },
        )?;
        self.finish_cut(ino).await?;
        Ok(self.quiesce(ino).await && self.knows_all_holders())
    }

    /// Changes the size in the record. With `fence`, a silent writer may still have bytes in
    /// flight, so the epoch moves. The caller saves the record and calls [`Node::finish_cut`].
    pub(super) fn resize(&self, inode: &mut Inode, size: u64, fence: bool) -> Result<()> {
        ensure(size <= FILE_BYTES_MAX, Errno::EFBIG)?;
        self.owners_past(inode, size).into_iter().try_for_each(|owner| self.peers.check(owner))?;
        inode.uncut = size < inode.attr.size.max(inode.reach);
        inode.epoch += u32::from(fence);
        inode.version += 1;
        inode.failed = inode.failed.filter(|_| size > inode.attr.size);
        inode.history.resize(inode.attr.size, size, self.clock.tick());
        inode.attr.size = size;
        inode.attr.allocated = inode.attr.allocated.min(size.next_multiple_of(BLOCK_BYTES));
        Ok(())
    }

    /// Takes the bytes past the size out of every image. The caller holds the file's gate.
    pub(super) async fn finish_cut(&self, ino: Ino) -> Result<()> {
        let inode = self.inode(Side::Own, ino)?;
        if !inode.uncut {
            return Ok(());
        }
        let cut = Cut { ino, size: inode.attr.size, epoch: inode.epoch, expiry: Expiry::default() };
        let owners = self.owners_past(&inode, cut.size);
        let others = self.holder_ranks(ino).into_iter().filter(|holder| !owners.contains(holder));
        let at_holders = futures::future::join_all(
            others.map(|holder| self.call_holder(holder, CutCached(cut.clone()))),
        );
        tokio::join!(self.call_each(owners.iter().copied(), cut.clone()), at_holders).0?;
        let inode = self.inode(Side::Own, ino)?;
        self.save_inode(&Inode { uncut: false, reach: inode.reach.min(cut.size), ..inode })
    }
}

/// Writes bytes at the end of a file and commits them. The home puts appends in order.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Append {
    pub(crate) op: Op,
    pub(crate) ino: Ino,
    pub(crate) digest: u64,
    #[rkyv(with = Skip)]
    pub(crate) bytes: Bulk,
}

impl Call for Append {
    /// The end of the bytes; `None` if the file has a mapper, which must append them.
    type Reply = (Committed, Option<u64>);
    const EFFECT: Effect = Effect::Changes;

    async fn serve(mut self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let Append { op, ino, .. } = self;
        let bytes = self.bytes.take_all()?;
        if xxhash_rust::xxh3::xxh3_64(&bytes) != self.digest {
            return Err(Error::garbled("appended bytes"));
        }
        let _gate = node.home.inodes.enter(ino).await;
        node.finish_cut(ino).await?;
        let mut inode = node.inode(Side::Own, ino)?;
        let done = node.store.receipt(op)?;
        if done.is_some() || inode.mapper.is_some() {
            return Ok((Committed { inode: inode.abridged(), exposed: Vec::new() }, done));
        }
        let offset = inode.attr.size;
        let end = offset + bytes.len() as u64;
        ensure(end <= FILE_BYTES_MAX, Errno::EFBIG)?;
        let is_first = !std::mem::replace(&mut inode.history.appended, true);
        if is_first || end > inode.reach.next_multiple_of(CHUNK_BYTES) {
            // Whatever happens next, a deletion has to find these bytes.
            inode.reach = inode.reach.max(end);
            node.save_inode(&inode)?;
        }
        let stored = node
            .scatter(ino, inode.epoch, vec![Piece { offset, content: Content::Data(bytes) }], None)
            .await;
        if let Err(error) = stored {
            // Some of the bytes may have arrived, and a truncation has to find them.
            let mut inode = node.inode(Side::Own, ino)?;
            inode.history.abandon(node.clock.tick());
            node.log_content(&inode.attr);
            node.save_inode(&Inode { reach: inode.reach.max(end), ..inode })?;
            return Err(error);
        }
        let allocated =
            (end.next_multiple_of(BLOCK_BYTES) - offset / BLOCK_BYTES * BLOCK_BYTES) as i64;
        let commit = Commit {
            ino: ino.0,
            epoch: inode.epoch,
            start: Some(offset),
            opened: node.clock.now(),
            end,
            reach: end,
            allocated,
            written_ns: now_ns(),
            failed: None,
        };
        Ok((node.commit_here(commit, Batch::default().receipt(op, end), None).await?, Some(end)))
    }

    fn bulk(&mut self) -> Option<&mut Bulk> {
        Some(&mut self.bytes)
    }
}

/// Makes the caller the file's mapper, or ends that. A reply names another node that is.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct SetMapper {
    pub(crate) ino: Ino,
    pub(crate) mapped: bool,
}

impl Call for SetMapper {
    type Reply = Option<Rank>;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, from: Rank) -> Result<Option<Rank>> {
        let _gate = node.home.inodes.enter(self.ino).await;
        let mapper = node.inode(Side::Own, self.ino)?.mapper;
        if mapper.is_some_and(|mapper| mapper != from) {
            return Ok(mapper);
        }
        if mapper.is_some() != self.mapped {
            node.quiesce(self.ino).await;
            node.save_inode(&Inode {
                mapper: self.mapped.then_some(from),
                ..node.inode(Side::Own, self.ino)?
            })?;
        }
        Ok(None)
    }
}
