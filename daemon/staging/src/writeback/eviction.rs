//! Turns a buffer's saved files into stubs.
//!
//! Only the leader does that, between two attempts. So no stub comes to stand for a file that an
//! attempt is about to replace.

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Evict, Stub};

use super::attempt::Route;
use super::destination::stat_file;
use super::ledger::{Cursor, EVICTABLE, Have, Ledger};
use super::task::FileId;
use crate::external::{Dir, failure};

const FILES_AT_ONCE: usize = 32;

enum Fate {
    Evicted,
    InUse,
    /// It is gone, or its copy is no longer the job's.
    Never,
}

/// Evicts the oldest files until they have given up `bytes`. Returns whether any has.
pub(super) async fn evict(
    rpc: &Rpc,
    ledger: &mut Ledger,
    route: &Route,
    secret: &[u8; 32],
    bytes: u64,
) -> Result<bool> {
    let (Some(buffer), true) = (route.buffer_id(), ledger.has_any(&EVICTABLE).await?) else {
        return Ok(false);
    };
    let top = route.address.open(secret).await.map_err(failure)?;
    let (mut files, mut freed) = (Cursor::all(&EVICTABLE), None);
    loop {
        let (mut batch, mut hoped) = (Vec::new(), freed.unwrap_or(0));
        while hoped < bytes
            && batch.len() < FILES_AT_ONCE
            && let Some((key, ())) = ledger.tables.read(&mut files, 1).await?.pop()
        {
            let path = key[size_of::<Stamp>()..].to_vec();
            let Some(have) = ledger.row(&path).await?.have else { continue };
            hoped += have.file_id.size;
            batch.push((path, have));
        }
        if batch.is_empty() {
            return Ok(freed.is_some());
        }
        let fates =
            join_all(batch.iter().map(|(path, have)| evict_one(rpc, &top, buffer, path, have)))
                .await;
        for ((path, have), fate) in batch.iter().zip(fates) {
            match fate? {
                Fate::InUse => continue,
                Fate::Evicted => *freed.get_or_insert(0) += have.file_id.size,
                Fate::Never => {}
            }
            ledger
                .update(path, |row| row.have.iter_mut().for_each(|have| have.is_evictable = false))
                .await?;
        }
        ledger.tables.pause().await;
    }
}

async fn evict_one(rpc: &Rpc, top: &Dir, buffer: Ino, path: &[u8], have: &Have) -> Result<Fate> {
    let stat = stat_file(top, path).await.map_err(failure)?;
    let Some(stat) = stat.filter(|stat| FileId::of(stat) == have.file_id) else {
        return Ok(Fate::Never);
    };
    let (ino, stub) = (have.binding.ino, Stub { buffer, path: path.into(), stat });
    match rpc.call(ino.partition(), Evict { ino, version: have.version, stub }).await {
        Err(error) if error.errno == Errno::ESTALE => Ok(Fate::Never),
        evicted => Ok(if evicted? { Fate::Evicted } else { Fate::InUse }),
    }
}
