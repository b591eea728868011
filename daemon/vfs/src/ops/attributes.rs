//! Attributes, and extended attributes in the `user.` namespace.

use std::rc::Rc;

use mayfly_base::{Result, ensure};
use mayfly_cluster::in_dataset;
use mayfly_protocol::limits::{NAME_BYTES_MAX, XATTR_BYTES_MAX};
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, SetTime};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Describe, GetXattrs, Hold, Inode, SetAttr, SetXattr};
use mayfly_server::client::Ops;

use super::caller::{Caller, READ, WRITE};
use crate::cache::{Cache, CheckMapping, Holds};
use crate::io::{Refresher, Writer, check_writable};

const USER_NAMESPACE: &[u8] = b"user.";

/// Checks a change as Linux does, and adds the set-id bits that it clears.
fn check_change(caller: &Caller, attr: &Attr, mut change: AttrChange) -> Result<AttrChange> {
    ensure(!attr.immutable, Errno::EROFS)?;
    if change.size.is_some() {
        check_writable(attr)?;
        if !change.through_descriptor {
            caller.check(attr, WRITE)?;
        }
    }
    let by_hand = |time| matches!(time, Some(SetTime::Nanoseconds(_)));
    if by_hand(change.atime) || by_hand(change.mtime) || change.mode.is_some() {
        ensure(caller.owns(attr), Errno::EPERM)?;
    } else if change.size.is_none() && change.atime.or(change.mtime).is_some() && !caller.owns(attr)
    {
        caller.check(attr, WRITE)?;
    }
    ensure(
        change
            .uid
            .is_none_or(|uid| caller.is_privileged() || (uid == attr.uid && caller.owns(attr))),
        Errno::EPERM,
    )?;
    ensure(
        change
            .gid
            .is_none_or(|gid| caller.owns(attr) && (gid == attr.gid || caller.is_in_group(gid))),
        Errno::EPERM,
    )?;
    if !caller.is_in_group(change.gid.unwrap_or(attr.gid)) {
        change.mode = change.mode.map(|mode| mode & !libc::S_ISGID);
    }
    let set_id = libc::S_ISUID | if attr.mode & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 };
    let disowned = change.uid.or(change.gid).is_some() && attr.kind() != Kind::Directory;
    if disowned && caller.is_checked() && attr.mode & set_id != 0 {
        change.mode.get_or_insert(attr.mode & !set_id);
    }
    Ok(change)
}

fn check_xattr_name(name: &[u8]) -> Result<()> {
    ensure(!name.is_empty() && name.len() <= NAME_BYTES_MAX, Errno::ERANGE)?;
    ensure(name.starts_with(USER_NAMESPACE), Errno::EOPNOTSUPP)?;
    ensure(name != USER_NAMESPACE, Errno::EINVAL)
}

pub struct Attributes {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) writer: Rc<Writer>,
    pub(crate) refresher: Rc<Refresher>,
}

impl Attributes {
    /// An inode's attributes as programs on this node should see them now.
    pub async fn get(&self, ino: Ino) -> Result<Attr> {
        let may_lag = |attr: Attr| attr.kind() == Kind::Directory && !attr.immutable;
        if self.cache.get(ino).is_none_or(|file| may_lag(file.attr())) {
            let inode =
                self.holds.describe(Describe { ino, hold: Hold::Never, poll: true }).await?.inode;
            if inode.mapper.is_none() {
                return Ok(self.cache.with_own_writes(&inode));
            }
        }
        let mut file = self.holds.current(ino).await?;
        let mapper = file.state().inode.mapper;
        if let Some(mapper) = mapper
            && self.rpc.call(mapper, CheckMapping(ino)).await.is_ok()
        {
            file = self.holds.current(ino).await?;
        }
        self.cache.publish(&file);
        Ok(file.attr())
    }

    /// As [`Attributes::get`], from the cache. A directory's times and a mapped file's size may lag.
    pub async fn cached(&self, ino: Ino) -> Result<Attr> {
        Ok(self.holds.current(ino).await?.attr())
    }

    /// The inode as its owner has it, without this node's uncommitted writes.
    pub async fn inode(&self, ino: Ino) -> Result<Inode> {
        Ok(self.holds.current(ino).await?.state().inode.clone())
    }

    /// Checks any of `R_OK`, `W_OK` and `X_OK`.
    pub async fn access(&self, caller: &Caller, ino: Ino, mask: u32) -> Result<()> {
        caller.check(&self.cached(ino).await?, mask)
    }

    pub async fn set(&self, caller: &Caller, ino: Ino, change: AttrChange) -> Result<Attr> {
        let file = self.holds.current(ino).await?;
        let change = check_change(caller, &file.attr(), change)?;
        // Earlier writes must not move the time or the size afterwards. Close reports a lost one.
        _ = self.writer.commit(ino).await;
        let op = caller.op(&self.ops);
        // A stub is loaded first.
        let set = async || self.rpc.call(ino.partition(), SetAttr { op: *op, ino, change }).await;
        let committed = self.writer.buffers.with_space(set).await?;
        if change.size.is_some() {
            self.writer.clear_error(&file, change.size).await;
            self.refresher.refresh_exposed(&file, committed.exposed).await;
        }
        Ok(committed.inode.attr)
    }

    pub async fn get_xattr(&self, caller: &Caller, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        check_xattr_name(name)?;
        self.access(caller, ino, READ).await?;
        ensure(!in_dataset(ino), Errno::ENODATA)?;
        self.rpc.call(ino.partition(), GetXattrs { ino, name: Some(name.to_vec()) }).await
    }

    /// The names, each followed by a zero.
    pub async fn list_xattrs(&self, ino: Ino) -> Result<Vec<u8>> {
        if in_dataset(ino) {
            return Ok(Vec::new());
        }
        self.rpc.call(ino.partition(), GetXattrs { ino, name: None }).await
    }

    /// Sets an attribute, with `setxattr`'s flags, or removes it if there is no value.
    pub async fn set_xattr(
        &self,
        caller: &Caller,
        ino: Ino,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> Result<()> {
        check_xattr_name(name)?;
        ensure(flags & !(libc::XATTR_CREATE | libc::XATTR_REPLACE) == 0, Errno::EINVAL)?;
        ensure(value.is_none_or(|value| value.len() <= XATTR_BYTES_MAX), Errno::E2BIG)?;
        let attr = self.cached(ino).await?;
        ensure(matches!(attr.kind(), Kind::File | Kind::Directory), Errno::EPERM)?;
        caller.check(&attr, WRITE)?;
        let (op, name, value) = (caller.op(&self.ops), name.to_vec(), value.map(<[u8]>::to_vec));
        self.rpc.call(ino.partition(), SetXattr { op: *op, ino, name, value, flags }).await
    }
}
