//! Enters in the ledger what a buffer's source had, so that the job's changes replace or remove it.

use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Imported, ListImported};

use crate::writeback::ledger::{Have, IMPORTS_SEEN, Ledger};

/// Takes in an import, or the later news that somebody else has rewritten its file.
pub(super) async fn enter(ledger: &mut Ledger, imported: &Imported) -> Result<()> {
    let Imported { stub, binding, version, rewrites, .. } = imported;
    ledger
        .update(&stub.path, |row| {
            let binding = match &row.have {
                None if *rewrites == 0 => *binding,
                Some(have) if have.binding.ino == binding.ino && *rewrites > have.rewrites => {
                    have.binding
                }
                _ => return,
            };
            row.have = Some(Have::of_stub(binding, stub, (*version, *rewrites)));
        })
        .await
}

/// Takes in the imports that no change log has told of. Each is looked at, in case the job has
/// removed it since.
pub(super) async fn catch_up(rpc: &Rpc, ledger: &mut Ledger, buffer: Ino) -> Result<()> {
    let seen = ledger.tables.get(&IMPORTS_SEEN, b"").await?.unwrap_or(0);
    for partition in rpc.placement().name_partitions() {
        let mut next = Some((0, 0));
        while let Some(from) = next {
            let page;
            (page, next) = match rpc.call(partition, ListImported(from)).await {
                // The listing reports a node that is down, and then nothing is removed.
                Err(error) if error.errno == Errno::EIO && rpc.check(partition).is_err() => break,
                page => page?,
            };
            for imported in page.iter().filter(|it| it.stub.buffer == buffer && it.stamp > seen) {
                enter(ledger, imported).await?;
                ledger.change(&imported.stub.path, Stamp::MAX, |_, _| ()).await?;
            }
            ledger.tables.pause().await;
        }
    }
    Ok(())
}
