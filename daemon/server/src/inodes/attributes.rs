//! Modes, owners, times, extended attributes, and what is known of a file's writers.

use std::rc::Rc;

use futures::future::try_join_all;
use mayfly_base::clock::now_ns;
use mayfly_base::{Result, ensure};
use mayfly_cluster::is_imported;
use mayfly_protocol::{Errno, Kind, Rank, SetTime};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use super::directories::Directories;
use super::holders::Holders;
use super::sizes::Sizes;
use super::stubs::Stubs;
use super::table::InodeTable;
use crate::api::{
    Abandon, AnnounceWriter, Committed, Facts, GetFacts, GetXattrs, Inode, Outdated, SetAttr,
    SetXattr,
};
use crate::change_log::ChangeLog;
use crate::routes::Routes;

/// The limit on the names and values of one inode's extended attributes together.
const XATTRS_BYTES_MAX: usize = 256 << 10;
/// The limit on the list of their names, which is also the kernel's.
const XATTR_LIST_BYTES_MAX: usize = 64 << 10;

#[derive(Archive, Serialize, Deserialize, Default)]
struct Xattrs(Vec<(Vec<u8>, Vec<u8>)>);

impl Record for Xattrs {
    const TABLE: Table = Table::Xattrs;
}

pub(crate) struct Attributes {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) table: Rc<InodeTable>,
    pub(crate) holders: Rc<Holders>,
    pub(crate) directories: Rc<Directories>,
    pub(crate) sizes: Rc<Sizes>,
    pub(crate) stubs: Rc<Stubs>,
    pub(crate) changes: Rc<ChangeLog>,
}

impl Attributes {
    pub(crate) fn serve(self, routes: &Routes) {
        let this = Rc::new(self);
        routes.add(&this, async |this, call, _| this.set(call).await);
        routes.add(&this, async |this, call, _| this.set_xattr(call).await);
        routes.add(&this, async |this, call, _| this.abandon(call).await);
        routes.add(&this, async |this, call, from| this.announce_writer(call, from).await);
        routes.add_read(&this, async |this, call, _| this.get_xattrs(call).await);
        routes.add_read(&this, async |this, call, _| this.get_facts(call).await);
    }

    async fn set(&self, SetAttr { op, ino, change }: SetAttr) -> Result<Committed> {
        let members = change.mtime.map(|_| Directories::keys_of(ino));
        let _resident = self.table.page_in_with(ino, members).await?;
        if change.mtime.is_some() {
            self.directories.poll(ino).await?;
        }
        let _lock = self.table.locks.lock(ino).await;
        if self.table.metadata.saved_reply(op)?.is_none() {
            let Inode { attr, stub, .. } = self.table.get(ino)?;
            let shows_at_source = change.mtime.is_some()
                || change.mode.is_some_and(|mode| (mode ^ attr.mode) & 0o7777 != 0);
            if stub.is_some() && change.size.map_or(shows_at_source, |size| size > 0) {
                Box::pin(self.stubs.load(ino)).await?;
            }
            let mut inode = match change.size {
                Some(size) => self.sizes.resize(ino, size).await?,
                None => self.table.get(ino)?,
            };
            if shows_at_source && is_imported(ino) && inode.attr.kind() == Kind::Directory {
                inode.history.changed = self.rpc.clock().tick();
            }
            let (attr, now) = (&mut inode.attr, now_ns());
            let time = |time| if let SetTime::Nanoseconds(time) = time { time } else { now };
            attr.mode =
                change.mode.map_or(attr.mode, |mode| attr.mode & libc::S_IFMT | mode & 0o7777);
            attr.uid = change.uid.unwrap_or(attr.uid);
            attr.gid = change.gid.unwrap_or(attr.gid);
            attr.atime_ns = change.atime.map_or(attr.atime_ns, time);
            attr.mtime_ns =
                change.mtime.or(change.size.map(|_| SetTime::Now)).map_or(attr.mtime_ns, time);
            attr.ctime_ns = now;
            self.table.save_with(Batch::default().save_reply(op, 0), &inode)?;
            self.changes.log_content(&inode.attr);
        }
        let truncated =
            if change.size.is_some() { self.sizes.finish_truncate(ino).await } else { Ok(()) };
        let exposed = self.holders.recall(ino, Outdated::Attributes, None).await;
        truncated?;
        let inode = self.table.get(ino)?.abridged();
        let resized = change.size.is_some() && inode.attr.kind() == Kind::File;
        Ok(Committed { inode, exposed: if resized { exposed } else { Vec::new() } })
    }

    async fn get_xattrs(&self, GetXattrs { ino, name }: GetXattrs) -> Result<Vec<u8>> {
        let _resident = self.table.page_in_with(ino, [Table::Xattrs.at(ino.0, 0)]).await?;
        let mut all =
            self.table.metadata.get::<Xattrs>(ino.0, 0)?.unwrap_or_default().0.into_iter();
        match name {
            Some(wanted) => Ok(all.find(|(name, _)| *name == wanted).ok_or(Errno::ENODATA)?.1),
            None => Ok(all.flat_map(|(name, _)| name.into_iter().chain([0])).collect()),
        }
    }

    async fn set_xattr(&self, SetXattr { op, ino, name, value, flags }: SetXattr) -> Result<()> {
        let _resident = self.table.page_in_with(ino, [Table::Xattrs.at(ino.0, 0)]).await?;
        if self.table.metadata.saved_reply(op)?.is_none() {
            let mut inode = self.table.get(ino)?;
            let Xattrs(mut all) = self.table.metadata.get(ino.0, 0)?.unwrap_or_default();
            let existed = all.extract_if(.., |(known, _)| *known == name).next().is_some();
            ensure(
                existed || (value.is_some() && flags & libc::XATTR_REPLACE == 0),
                Errno::ENODATA,
            )?;
            ensure(!existed || flags & libc::XATTR_CREATE == 0, Errno::EEXIST)?;
            all.extend(value.map(|value| (name, value)));
            let name_bytes: usize = all.iter().map(|(name, _)| name.len() + 1).sum();
            let value_bytes: usize = all.iter().map(|(_, value)| value.len()).sum();
            ensure(
                name_bytes <= XATTR_LIST_BYTES_MAX && name_bytes + value_bytes <= XATTRS_BYTES_MAX,
                Errno::ENOSPC,
            )?;
            inode.attr.ctime_ns = now_ns();
            self.table.save_with(
                Batch::default().put(ino.0, 0, &Xattrs(all)).save_reply(op, 0),
                &inode,
            )?;
        }
        self.holders.recall(ino, Outdated::Attributes, None).await;
        Ok(())
    }

    async fn abandon(&self, Abandon { ino, at }: Abandon) -> Result<()> {
        let Some(mut inode) = self.table.fetch(ino).await? else { return Ok(()) };
        self.rpc.clock().observe(at);
        inode.history.abandon(at);
        self.table.save(&inode)?;
        self.changes.log_content(&inode.attr);
        Ok(())
    }

    async fn announce_writer(
        &self,
        AnnounceWriter { ino, at, run }: AnnounceWriter,
        from: Rank,
    ) -> Result<()> {
        let writer = self.rpc.map().tenure(from);
        let Some(mut inode) = self.table.fetch(ino).await? else { return Ok(()) };
        if inode.history.announce(at, run.zip(Some(writer))) {
            self.table.save(&inode)
        } else {
            Ok(())
        }
    }

    async fn get_facts(&self, GetFacts(inodes): GetFacts) -> Result<Vec<Option<Facts>>> {
        let _resident = try_join_all(inodes.iter().map(|ino| self.table.page_in(*ino))).await?;
        inodes.into_iter().map(|ino| Ok(self.table.find(ino)?.map(Facts::of))).collect()
    }
}
