//! Hard links: all names of a file go to one daemon, which copies the first and links the rest.
//!
//! Where each first copy went is noted in scratch, not in memory: in a snapshot made with
//! `cp -al`, every file has links that the walk never meets.

use std::io;

use mayfly_base::KeyGuard;
use mayfly_protocol::Rank;
use xxhash_rust::xxh3::xxh3_128;

use crate::external::{Stat, blocking};
use crate::job::Job;

/// Names one file within a job.
#[derive(Clone, Copy)]
pub(super) struct LinkKey(u128);

impl LinkKey {
    pub(crate) fn of(stat: &Stat) -> LinkKey {
        let identity = [stat.inode, stat.size, stat.mtime_ns as u64, stat.ctime_ns as u64];
        LinkKey(xxh3_128(identity.map(u64::to_le_bytes).as_flattened()))
    }

    pub(crate) fn owner(self, job: &Job) -> Rank {
        Rank((self.0 % u128::from(job.rpc.map().nodes())) as u16)
    }

    /// Waits until no other name of the file is being copied.
    pub(crate) async fn claim(self, job: &Job) -> io::Result<Claim> {
        let lock = job.file_locks.lock(self.0).await;
        let note = job.notes().join(format!("{:032x}", self.0));
        blocking({
            let note = note.clone();
            move || match std::fs::read(note) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                read => read.map(Some),
            }
        })
        .await
        .map(|text| {
            // The final zero shows that the note was written to its end.
            let first = text.and_then(|mut text| (text.pop()? == 0).then_some(text));
            Claim { _lock: lock, note, first }
        })
    }
}

pub(crate) struct Claim {
    _lock: KeyGuard<u128>,
    note: std::path::PathBuf,
    /// The path of the first copy from the job's top, if there is one.
    pub first: Option<Vec<u8>>,
}

impl Claim {
    pub(crate) async fn record(self, mut path: Vec<u8>) -> io::Result<()> {
        let note = self.note.clone();
        path.push(0);
        blocking(move || {
            // Should this fail for any reason but that it exists, so does the write.
            _ = note.parent().map(std::fs::create_dir);
            std::fs::write(note, path)
        })
        .await
    }
}
