//! What would be lost with the instance: the mark that protects a scratch, and a count of the files
//! that no copy out covers.
//!
//! A node marks its scratch when stage-in is complete. Only an order to discard takes the mark away,
//! so a scratch that has it may hold results, however its processes have ended.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_protocol::{Errno, Ino, Kind, Partition};
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_server::Server;
use mayfly_server::api::Inode;
use mayfly_staging::{Totals, shown};
use mayfly_storage::metadata::MetadataStore;
use mayfly_vfs::{Caller, Vfs};
use serde::{Deserialize, Serialize};

use crate::process::{all_devices, home_of};

/// On each of a node's devices; that in its home counts. It holds the instance's id, and dates from the end of stage-in. Every
/// release must know it by this name.
const MARK: &str = "unsaved";
const INODES_PER_TURN: usize = 1024;
const DIRECTORIES_REMEMBERED_MAX: usize = 1 << 14;
const EXAMPLES_MAX: usize = 3;

/// The id of the instance whose results `scratch` may hold. It is empty if it cannot be read.
pub fn unsaved_mark(scratch: &Path) -> Option<String> {
    match fs::read_to_string(home_of(scratch).join(MARK)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        id => Some(id.unwrap_or_default()),
    }
}

/// Says that nothing in `scratch` is needed any more.
pub fn remove_unsaved_mark(scratch: &Path) {
    all_devices(scratch).iter().for_each(|dir| _ = fs::remove_file(dir.join(MARK)));
}

pub(super) fn write_mark(home: &Path, id: &str, time_ns: i64) -> io::Result<()> {
    let write = |dir: &Path| {
        let mut mark = File::create(dir.join(MARK))?;
        mark.write_all(id.as_bytes())?;
        // The kernel's own stamp is coarse, and could be older than the last file of stage-in.
        mark.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(time_ns as u64))
    };
    all_devices(home).iter().filter(|dir| *dir != home).for_each(|dir| _ = write(dir));
    write(home)
}

pub(super) async fn marked_ns(metadata: &MetadataStore, scratch: &Path) -> io::Result<i64> {
    let path = scratch.join(MARK);
    let mark = metadata.on_device(move || fs::metadata(path)).await?;
    Ok(mark.mtime() * 1_000_000_000 + mark.mtime_nsec())
}

/// Regular files that were made or changed after stage-in.
#[derive(
    Clone, Debug, Default, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Unsaved {
    pub totals: Totals,
    /// A few of their paths, ready to print.
    pub examples: Vec<String>,
    /// Whether every node has answered.
    pub is_exact: bool,
}

/// Counts over all nodes, leaving out what lies at or below the `saved` paths. A node that is
/// `down` is counted from its second copy.
pub(super) async fn count(rpc: &Rpc, vfs: &Vfs, mut saved: Vec<Vec<u8>>, down: &[u16]) -> Unsaved {
    for path in saved.clone() {
        // A PATH may be a symbolic link, or lead through one.
        if let Ok(attr) = vfs.resolve(&Caller::owner(), Ino::ROOT, &path, true).await {
            saved.extend(vfs.names.path_of(attr.ino).await);
        }
    }
    let mut sum = Unsaved { is_exact: true, ..Unsaved::default() };
    if saved.iter().any(Vec::is_empty) {
        return sum;
    }
    let ask = |partition| {
        let primary = rpc.map().primary(partition);
        let replica = rpc.map().replica(partition).filter(|_| down.contains(&primary.0));
        rpc.call(replica.unwrap_or(primary), CountUnsaved { saved: saved.clone(), partition })
    };
    for part in join_all(rpc.placement().name_partitions().map(ask)).await {
        let part = part.unwrap_or_default();
        sum.totals += part.totals;
        sum.examples.extend(part.examples);
        sum.is_exact &= part.is_exact;
    }
    sum.examples.sort();
    sum.examples.truncate(EXAMPLES_MAX);
    sum
}

/// Counts among the inodes of one partition, by the clock of the node that is asked. It changes nothing.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct CountUnsaved {
    saved: Vec<Vec<u8>>,
    partition: Partition,
}

impl Call for CountUnsaved {
    type Reply = Unsaved;
}

pub(super) struct UnsavedCounter {
    pub(super) vfs: Rc<Vfs>,
    pub(super) server: Rc<Server>,
    pub(super) scratch: PathBuf,
}

impl UnsavedCounter {
    pub(super) fn serve(self, router: &Router) {
        router.add(&Rc::new(self), async |this, call, _| this.count(call).await);
    }

    /// One of the file's paths, unless any of them is saved.
    async fn unsaved_path(
        &self,
        saved: &[Vec<u8>],
        inode: &Inode,
        directories: &mut HashMap<Ino, Vec<u8>>,
    ) -> Option<Vec<u8>> {
        let mut unsaved = None;
        for name in inode.links.iter().map(|link| &link.name) {
            let mut path = match directories.get(&name.directory) {
                Some(path) => path.clone(),
                None => {
                    self.vfs.names.path_of(name.directory).await.unwrap_or_else(|_| b"...".to_vec())
                }
            };
            if directories.len() == DIRECTORIES_REMEMBERED_MAX {
                directories.clear();
            }
            directories.insert(name.directory, path.clone());
            path.extend((!path.is_empty()).then_some(&b'/').into_iter().chain(&name.bytes));
            let covers = |top: &Vec<u8>| {
                path.strip_prefix(&**top).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
            };
            if saved.iter().any(covers) {
                return None;
            }
            unsaved = Some(path);
        }
        unsaved
    }

    async fn count(&self, CountUnsaved { saved, partition }: CountUnsaved) -> Result<Unsaved> {
        let mut unsaved = Unsaved { is_exact: true, ..Unsaved::default() };
        let mut directories = HashMap::new();
        let copy = self.server.copy_of(partition).ok_or(Errno::EIO)?;
        let opened_ns = marked_ns(&copy.metadata, &self.scratch).await?;
        let mut next = Some((0, 0));
        while let Some(from) = next {
            let page;
            (page, next) = copy.metadata.page::<Inode>(from, INODES_PER_TURN).await?;
            let is_written =
                |inode: &Inode| inode.attr.kind() == Kind::File && inode.attr.ctime_ns > opened_ns;
            for inode in page.into_iter().map(|(_, inode)| inode).filter(is_written) {
                if let Some(path) = self.unsaved_path(&saved, &inode, &mut directories).await {
                    unsaved.totals += Totals::file(inode.attr.size);
                    if unsaved.examples.len() < EXAMPLES_MAX {
                        unsaved.examples.push(shown(&path));
                    }
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(unsaved)
    }
}
