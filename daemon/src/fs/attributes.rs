//! Changing attributes, and extended attributes in the `user.` namespace.

use mayfly_protocol::limits::{NAME_BYTES_MAX, XATTR_BYTES_MAX};
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, SetTime};

use super::caller::{Caller, READ, WRITE};
use crate::error::{Result, ensure};
use crate::home::{GetXattrs, SetAttr, SetXattr};
use crate::node::Node;
use crate::placement::in_dataset;

const USER_NAMESPACE: &[u8] = b"user.";

/// Checks a change as Linux does, and adds the set-id bits that it clears.
fn check_change(caller: &Caller, attr: &Attr, mut change: AttrChange) -> Result<AttrChange> {
    ensure(!attr.immutable, Errno::EROFS)?;
    if change.size.is_some() {
        Node::check_writable(attr)?;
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

impl Node {
    /// Checks any of `R_OK`, `W_OK` and `X_OK`.
    pub(crate) async fn access(&self, caller: &Caller, ino: Ino, mask: u32) -> Result<()> {
        caller.check(&self.current(ino).await?.attr(), mask)
    }

    pub(crate) async fn set_attr(
        &self,
        caller: &Caller,
        ino: Ino,
        change: AttrChange,
    ) -> Result<Attr> {
        let file = self.current(ino).await?;
        let change = check_change(caller, &file.attr(), change)?;
        // Earlier writes must not move the time or the size afterwards. Close reports a lost one.
        _ = self.commit(ino).await;
        let op = self.op_of(caller);
        let committed = self.call(ino.owner(), SetAttr { op: *op, ino, change }).await?;
        if change.size.is_some() {
            self.clear_write_error(&file, true);
            self.refresh_exposed(&file, committed.exposed).await;
        }
        Ok(committed.inode.attr)
    }

    pub(crate) async fn get_xattr(
        &self,
        caller: &Caller,
        ino: Ino,
        name: &[u8],
    ) -> Result<Vec<u8>> {
        check_xattr_name(name)?;
        self.access(caller, ino, READ).await?;
        ensure(!in_dataset(ino), Errno::ENODATA)?;
        self.call(ino.owner(), GetXattrs { ino, name: Some(name.to_vec()) }).await
    }

    /// The names, each followed by a zero.
    pub(crate) async fn list_xattrs(&self, ino: Ino) -> Result<Vec<u8>> {
        if in_dataset(ino) {
            return Ok(Vec::new());
        }
        self.call(ino.owner(), GetXattrs { ino, name: None }).await
    }

    /// Sets an attribute, with `setxattr`'s flags, or removes it if there is no value.
    pub(crate) async fn set_xattr(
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
        let attr = self.current(ino).await?.attr();
        ensure(matches!(attr.kind(), Kind::File | Kind::Directory), Errno::EPERM)?;
        caller.check(&attr, WRITE)?;
        let (op, name, value) = (self.op_of(caller), name.to_vec(), value.map(<[u8]>::to_vec));
        self.call(ino.owner(), SetXattr { op: *op, ino, name, value, flags }).await
    }
}
