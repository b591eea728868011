//! Before a file at a buffer's source is replaced or removed, frees the stub that stands for it.
//!
//! The job may have renamed such a file, or still have it open. Its stub moves to the copy under
//! the new name. If there is none yet, the file is loaded.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use mayfly_base::{Error, Result};
use mayfly_protocol::{Errno, Ino, Kind, Partition};
use mayfly_rpc::Rpc;
use mayfly_server::api::{ChangeStub, Facts, GetFacts, Load, Stub, StubChange};

use crate::external::{Dir, failure};
use crate::paths::is_within;
use crate::writeback::destination::{Destination, stat_file};
use crate::writeback::ledger::{Have, Ledger, Row, rows_below};
use crate::writeback::task::FileId;

/// The paths among `rows` whose file at the destination a stub stands for.
pub(super) async fn needed_among(
    destination: &Destination,
    rows: &[(Vec<u8>, Row)],
) -> Result<Vec<Vec<u8>>> {
    let mut by_owner = BTreeMap::<Partition, Vec<(Ino, &[u8])>>::new();
    for (path, row) in rows.iter().filter(|_| destination.buffer.is_some()) {
        if let Some(have) = row.have.as_ref().filter(|it| Kind::of(it.binding.mode) == Kind::File) {
            by_owner
                .entry(have.binding.ino.partition())
                .or_default()
                .push((have.binding.ino, path));
        }
    }
    let ask = async |(owner, files): (Partition, Vec<(Ino, &[u8])>)| {
        let call = GetFacts(files.iter().map(|(ino, _)| *ino).collect());
        let all = rpc(destination).call(owner, call).await?.into_iter().zip(files);
        let needed = all.filter(|(facts, (_, path))| stub_at(destination, facts, path).is_some());
        Ok::<_, Error>(Vec::from_iter(needed.map(|(_, (_, path))| path.to_vec())))
    };
    Ok(try_join_all(by_owner.into_iter().map(ask)).await?.concat())
}

fn rpc(destination: &Destination) -> &Rpc {
    &destination.coordinator.job.rpc
}

fn stub_at(destination: &Destination, facts: &Option<Facts>, path: &[u8]) -> Option<Stub> {
    let stub = facts.as_ref()?.stub.as_deref()?;
    (Some(stub.buffer) == destination.buffer && stub.path == path).then(|| stub.clone())
}

/// Frees the stubs below a directory that is about to be swapped or removed.
pub(super) async fn free_below(
    ledger: &mut Ledger,
    destination: &Destination,
    dir: &[u8],
) -> Result<()> {
    let mut rows = rows_below(dir);
    while destination.buffer.is_some()
        && let Some(mut page) = ledger.tables.page(&mut rows).await?
    {
        // A file that has not changed stays where it is.
        page.retain(|(_, row)| row.want.is_none() || row.pending.is_some());
        for path in needed_among(destination, &page).await? {
            free(ledger, destination, &path, dir).await?;
        }
    }
    Ok(())
}

/// Frees the stub of the file at `path`, if there is one. Nothing within `doomed` can serve it.
pub(super) async fn free(
    ledger: &Ledger,
    destination: &Destination,
    path: &[u8],
    doomed: &[u8],
) -> Result<()> {
    let have =
        ledger.row(path).await?.have.filter(|have| Kind::of(have.binding.mode) == Kind::File);
    let Some(Have { binding, .. }) = have.filter(|_| destination.buffer.is_some()) else {
        return Ok(());
    };
    let (rpc, ino) = (rpc(destination), binding.ino);
    loop {
        let facts = rpc.call(ino.partition(), GetFacts(vec![ino])).await?.pop().flatten();
        let (Some(old), Some(facts)) = (stub_at(destination, &facts, path), facts) else {
            return Ok(());
        };
        let freed = match find_copy(ledger, &destination.top, &facts, &old, doomed).await? {
            Some(new) => rpc
                .call(ino.partition(), ChangeStub { ino, old, change: StubChange::Moved(new) })
                .await
                .map(drop),
            None => rpc.call(ino.partition(), Load(ino)).await,
        };
        match freed {
            // The inode is gone, or somebody else has taken its bytes away.
            Err(error) if error.errno == Errno::ESTALE => return Ok(()),
            // Readers of a removed file get `ESTALE` sooner than checkpoints are held back.
            Err(_) if facts.attr.links == 0 => return Ok(()),
            // No stub changes while a node that has it is lost. The file's new copy is made by now.
            Err(error) if error.errno == Errno::EIO && destination.is_last => return Ok(()),
            Err(error) if error.errno == Errno::ENOSPC => {
                return Err(Error::new(Errno::EAGAIN, error));
            }
            freed => freed?,
        }
    }
}

async fn find_copy(
    ledger: &Ledger,
    top: &Dir,
    facts: &Facts,
    old: &Stub,
    doomed: &[u8],
) -> Result<Option<Stub>> {
    for path in
        ledger.saved_paths(facts.attr.ino).await?.into_iter().filter(|it| !is_within(it, doomed))
    {
        if let Some(have) =
            ledger.row(&path).await?.have.filter(|have| have.version == facts.version())
            && let Some(stat) = stat_file(top, &path).await.map_err(failure)?
            && FileId::of(&stat) == have.file_id
        {
            return Ok(Some(Stub { buffer: old.buffer, path, stat }));
        }
    }
    Ok(None)
}
