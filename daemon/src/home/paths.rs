//! Paths for reports and logs. They are asked of the homes, and make this node no holder: whoever
//! reports may hold what a new holder would wait for.

use mayfly_protocol::limits::PATH_BYTES_MAX;
use mayfly_protocol::{Errno, Ino};

use super::entries::Name;
use crate::error::{Result, ensure};
use crate::node::Node;

/// The path from the top of the mount, with no leading slash, by the name that each inode has.
pub(crate) async fn trace_path(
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

impl Node {
    async fn fetch_name(&self, ino: Ino) -> Result<Name> {
        let link = self.fetch_inode(ino).await?.and_then(|inode| inode.links.into_iter().next());
        Ok(link.ok_or(Errno::ENOENT)?.name)
    }

    pub(super) async fn fetch_path(&self, ino: Ino) -> Result<Vec<u8>> {
        trace_path(ino, async |ino| self.fetch_name(ino).await).await
    }

    /// An inode's path, as far as it can be found.
    pub(super) async fn path_for_people(&self, ino: Ino) -> String {
        match self.fetch_name(ino).await {
            Ok(name) => self.name_for_people(&name).await,
            Err(_) if ino == Ino::ROOT => ".".into(),
            Err(_) => format!("(inode {ino})"),
        }
    }

    pub(super) async fn name_for_people(&self, name: &Name) -> String {
        let mut path = self.fetch_path(name.directory).await.unwrap_or_else(|_| b"...".to_vec());
        path.extend((!path.is_empty()).then_some(&b'/').into_iter().chain(&name.bytes));
        String::from_utf8_lossy(&path).into_owned()
    }
}
