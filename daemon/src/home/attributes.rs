//! Modes, owners, times and extended attributes.

use mayfly_protocol::{AttrChange, Errno, Ino, Kind, Rank, SetTime};
use rkyv::{Archive, Deserialize, Serialize};

use super::holders::Outdated;
use super::size::Committed;
use crate::clock::now_ns;
use crate::error::{Result, ensure};
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::{Batch, Op, Record, Side, Table};

/// The limit on the names and values of one inode's extended attributes together.
const XATTRS_BYTES_MAX: usize = 256 << 10;
/// The limit on the list of their names, which is also the kernel's.
const XATTR_LIST_BYTES_MAX: usize = 64 << 10;

/// Applies a change whose permissions the caller has checked.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct SetAttr {
    pub(crate) op: Op,
    pub(crate) ino: Ino,
    pub(crate) change: AttrChange,
}

impl Call for SetAttr {
    type Reply = Committed;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Committed> {
        let SetAttr { op, ino, change } = self;
        if change.mtime.is_some() {
            node.poll_members(ino).await?;
        }
        let _gate = node.home.inodes.enter(ino).await;
        if node.store.receipt(op)?.is_none() {
            let fence = match change.size {
                Some(_) => !node.prepare_resize(ino).await?,
                None => false,
            };
            let mut inode = node.inode(Side::Own, ino)?;
            let now = now_ns();
            if let Some(size) = change.size {
                node.resize(&mut inode, size, fence)?;
                inode.attr.mtime_ns = now;
            }
            let time = |time| if let SetTime::Nanoseconds(time) = time { time } else { now };
            let attr = &mut inode.attr;
            attr.mode =
                change.mode.map_or(attr.mode, |mode| attr.mode & libc::S_IFMT | mode & 0o7777);
            attr.uid = change.uid.unwrap_or(attr.uid);
            attr.gid = change.gid.unwrap_or(attr.gid);
            attr.atime_ns = change.atime.map_or(attr.atime_ns, time);
            attr.mtime_ns = change.mtime.map_or(attr.mtime_ns, time);
            attr.ctime_ns = now;
            node.save(Batch::default().put(ino.0, 0, &inode).receipt(op, 0))?;
            node.log_content(&inode.attr);
        }
        let cut = if change.size.is_some() { node.finish_cut(ino).await } else { Ok(()) };
        let exposed = node.recall(ino, Outdated::Attributes, None).await;
        cut?;
        let inode = node.inode(Side::Own, ino)?.abridged();
        let resized = change.size.is_some() && inode.attr.kind() == Kind::File;
        Ok(Committed { inode, exposed: if resized { exposed } else { Vec::new() } })
    }
}

#[derive(Archive, Serialize, Deserialize, Default)]
struct Xattrs(Vec<(Vec<u8>, Vec<u8>)>);

impl Record for Xattrs {
    const TABLE: Table = Table::Xattrs;
}

/// Asks for one attribute's value, or with no name for all names, each followed by a zero.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct GetXattrs {
    pub(crate) ino: Ino,
    pub(crate) name: Option<Vec<u8>>,
}

impl GetXattrs {
    fn answer(self, node: &Node, side: Side) -> Result<Vec<u8>> {
        let mut all =
            node.store.get::<Xattrs>(side, self.ino.0, 0)?.unwrap_or_default().0.into_iter();
        match self.name {
            Some(wanted) => Ok(all.find(|(name, _)| *name == wanted).ok_or(Errno::ENODATA)?.1),
            None => Ok(all.flat_map(|(name, _)| name.into_iter().chain([0])).collect()),
        }
    }
}

impl Call for GetXattrs {
    type Reply = Vec<u8>;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Vec<u8>> {
        self.answer(node, Side::Own)
    }

    fn serve_mirror(self, node: &Node) -> Result<Vec<u8>> {
        self.answer(node, Side::Mirror)
    }
}

/// As `setxattr`, or with no value as `removexattr`.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct SetXattr {
    pub(crate) op: Op,
    pub(crate) ino: Ino,
    pub(crate) name: Vec<u8>,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) flags: i32,
}

impl Call for SetXattr {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let SetXattr { op, ino, name, value, flags } = self;
        if node.store.receipt(op)?.is_none() {
            let mut inode = node.inode(Side::Own, ino)?;
            let Xattrs(mut all) = node.store.get(Side::Own, ino.0, 0)?.unwrap_or_default();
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
            node.save(
                Batch::default().put(ino.0, 0, &Xattrs(all)).put(ino.0, 0, &inode).receipt(op, 0),
            )?;
        }
        node.recall(ino, Outdated::Attributes, None).await;
        Ok(())
    }
}
