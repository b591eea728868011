//! Asking for a rename.

use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::Op;

use crate::api::{MoveDirectory, Name, Rename};

pub async fn rename(rpc: &Rpc, op: Op, from: Name, to: Name, replace: bool) -> Result<()> {
    let owner = from.owner(rpc.placement());
    let (caller, cleared, resume, expiry) = Default::default();
    let rename = Rename { op, caller, from, to, replace, cleared, resume, expiry };
    let mut directory = rpc.call(owner, rename.clone()).await?;
    while let Some(ino) = directory {
        directory =
            rpc.call(Ino::ROOT.partition(), MoveDirectory { rename: rename.clone(), ino }).await?;
    }
    Ok(())
}
