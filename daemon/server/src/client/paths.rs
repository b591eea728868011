//! Paths for reports and logs. They are asked of the owners, and make this node no holder: whoever
//! reports may hold what a new holder would wait for.

use mayfly_base::{Result, ensure};
use mayfly_protocol::limits::PATH_BYTES_MAX;
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Rpc;

use crate::api::{Describe, Hold, Inode, Name};

/// The path from the top of the mount, with no leading slash, by the name that each inode has.
pub async fn trace_path(
    mut ino: Ino,
    name_of: impl AsyncFn(Ino) -> Result<Name>,
) -> Result<Vec<u8>> {
    let (mut names, mut length) = (Vec::new(), 0);
    while ino != Ino::ROOT {
        let Name { directory, bytes } = name_of(ino).await?;
        length += bytes.len() + 1;
        ensure(length <= 16 * PATH_BYTES_MAX, Errno::ENAMETOOLONG)?;
        names.push(bytes);
        ino = directory;
    }
    names.reverse();
    Ok(names.join(&b'/'))
}

/// An inode as its owner has it now, or `None` if it is gone.
pub(crate) async fn fetch_inode(rpc: &Rpc, ino: Ino) -> Result<Option<Inode>> {
    match rpc.call(ino.partition(), Describe { ino, hold: Hold::Never, poll: false }).await {
        Err(error) if error.errno == Errno::ESTALE => Ok(None),
        described => Ok(Some(described?.inode)),
    }
}

async fn fetch_name(rpc: &Rpc, ino: Ino) -> Result<Name> {
    let link = fetch_inode(rpc, ino).await?.and_then(|inode| inode.links.into_iter().next());
    Ok(link.ok_or(Errno::ENOENT)?.name)
}

pub(crate) async fn fetch_path(rpc: &Rpc, ino: Ino) -> Result<Vec<u8>> {
    trace_path(ino, async |ino| fetch_name(rpc, ino).await).await
}

/// An inode's path, as far as it can be found.
pub(crate) async fn display_path(rpc: &Rpc, ino: Ino) -> String {
    match fetch_name(rpc, ino).await {
        Ok(name) => display_name(rpc, &name).await,
        Err(_) if ino == Ino::ROOT => ".".into(),
        Err(_) => format!("(inode {ino})"),
    }
}

pub(crate) async fn display_name(rpc: &Rpc, name: &Name) -> String {
    let mut path = fetch_path(rpc, name.directory).await.unwrap_or_else(|_| b"...".to_vec());
    path.extend((!path.is_empty()).then_some(&b'/').into_iter().chain(&name.bytes));
    String::from_utf8_lossy(&path).into_owned()
}
