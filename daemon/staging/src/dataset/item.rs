//! One path of a dataset, and how it is learnt from the source.

use mayfly_base::{USER, Wire};
use mayfly_protocol::layout::in_place;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Attr, Ino, Kind};
use mayfly_server::api::{Described, Inode, InodeLink, Name, Stub};
use mayfly_storage::metadata::{OpId, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use std::io;
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64;

use super::source::Dataset;
use crate::external::{Dir, Import, Stat, import_symlink};
use crate::location::is_key_segment;
use crate::paths::join;

const OBJECT_LINK_BYTES_MAX: u64 = 1024;

/// One path of a dataset, as the source described it when it was first asked.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Item {
    pub(crate) dataset: Ino,
    pub(crate) path: Vec<u8>,
    pub(crate) stat: Stat,
    target: Vec<u8>,
    /// Where a file's bytes are, if the source has only a link to them.
    pub(crate) origin: Option<Vec<u8>>,
    /// In a buffer, where a path has one content after another: tells which.
    pub(super) version: Option<u64>,
}

impl Record for Item {
    const TABLE: Table = Table::DatasetItem;
}

impl Item {
    pub(crate) fn new(dataset: Ino, path: &[u8], stat: Stat) -> Item {
        Item {
            dataset,
            path: path.into(),
            stat: normalized(stat),
            target: Vec::new(),
            origin: None,
            version: None,
        }
    }

    pub(super) fn of_stub(Stub { buffer, path, stat }: Stub) -> Item {
        Item { version: Some(xxh3_64(&stat.encode())), ..Item::new(buffer, &path, stat) }
    }

    pub(crate) fn attr(&self, ino: Ino) -> Attr {
        let stat = &self.stat;
        Attr {
            ino,
            mode: stat.mode,
            // For a directory, this tells `find` that it cannot count on the number of links.
            links: 1,
            uid: USER.uid,
            gid: USER.gid,
            device: 0,
            immutable: true,
            size: stat.size,
            allocated: stat.size.next_multiple_of(BLOCK_BYTES),
            atime_ns: stat.mtime_ns,
            mtime_ns: stat.mtime_ns,
            ctime_ns: stat.ctime_ns,
        }
    }

    /// Whether the shim opens the file by its path, once a node keeps it.
    pub(super) fn is_opened_by_path(&self) -> bool {
        self.stat.size <= CHUNK_BYTES && self.version.is_none()
    }

    /// The bytes of the file that lie in a chunk.
    pub(super) fn chunk_range(&self, chunk: u64) -> Range<u64> {
        let start = chunk.saturating_mul(CHUNK_BYTES).min(self.stat.size);
        start..self.stat.size.min(start + CHUNK_BYTES)
    }
}

pub(crate) fn described(ino: Ino, item: Item, name: Name) -> Described {
    let (attr, links) = (item.attr(ino), vec![InodeLink { id: OpId::default(), moves: 0, name }]);
    let inode = Inode { attr, links, ..Inode::new(attr.mode, attr.uid, attr.gid, item.target) };
    Described { inode, ticket: None }
}

/// Only a request for each object would tell its mode and time, so those of its listing stand.
fn normalized(stat: Stat) -> Stat {
    match stat.tag {
        Some(_) if may_be_link(&stat) && stat.kind() == Kind::Symlink => stat,
        Some(_) => Stat { mode: libc::S_IFREG | 0o644, mtime_ns: stat.ctime_ns, ..stat },
        None => stat,
    }
}

/// Whether an object is of a size at which it is worth a request to see if it is a link.
fn may_be_link(stat: &Stat) -> bool {
    stat.tag.is_some() && (1..=OBJECT_LINK_BYTES_MAX).contains(&stat.size)
}

/// What the source has at `path`. `listed` is what a listing has said of it.
pub(super) async fn describe_at_source(
    dataset: &Dataset,
    path: &[u8],
    listed: Option<Stat>,
) -> io::Result<Option<Item>> {
    let (dir, name) = dataset.locate(path).await?;
    let stat = match (&dir, listed) {
        (Dir::S3(bucket, above), Some(listed)) if may_be_link(&listed) => {
            bucket.head(&join(above, name)).await?
        }
        (_, Some(listed)) => Some(listed),
        (Dir::S3(..), _) if !str::from_utf8(name).is_ok_and(is_key_segment) => None,
        _ => dir.stat(name).await?,
    };
    let Some(stat) = stat else { return Ok(None) };
    let mut item = Item::new(dataset.spec.id, path, stat);
    if item.stat.kind() == Kind::Symlink {
        let target = dir.read_link(name, &item.stat).await?;
        if in_place(&dataset.spec.path).is_some() {
            return Ok(Some(Item { target, ..item }));
        }
        match import_symlink(dataset.mount.paths(), (&dataset.spec.address, &dir), path, target)
            .await?
        {
            Import::Link(target) => (item.stat.size, item.target) = (target.len() as u64, target),
            Import::File { origin, stat } => {
                (item.stat, item.origin) = (normalized(stat), Some(origin))
            }
        }
    }
    Ok(Some(item))
}
