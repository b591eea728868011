//! A directory's names with what each is bound to, read daemon by daemon, so that one that is down
//! costs only its own shard.

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_cluster::in_dataset;
use mayfly_protocol::layout::IN_PLACE_DIR;
use mayfly_protocol::{Errno, Ino, Partition};
use mayfly_server::api::{Binding, ListBindings, ListMembers, Name};

use super::access::Mount;

const PAGE_NAMES: u32 = 256;

/// The next part of a directory to read.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Members,
    Shard(Partition, u64),
    Dataset(u64),
}

impl Part {
    pub(crate) fn first(directory: Ino) -> Part {
        if in_dataset(directory) { Part::Dataset(0) } else { Part::Members }
    }
}

/// Which names a listing shows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// What programs see, apart from what is served in place.
    All,
    /// What servers have entries for: nothing of datasets, and of buffers only what has been used.
    Entries,
}

/// Names, and the parts that follow.
pub(crate) type PartPage = (Vec<(Vec<u8>, Binding)>, Vec<Part>);

impl Mount {
    pub(crate) async fn list_part(
        &self,
        directory: Ino,
        part: Part,
        scope: Scope,
    ) -> Result<PartPage> {
        match part {
            Part::Members => {
                if scope == Scope::All {
                    self.vfs.listings.import(directory).await?;
                }
                let members = ListMembers { directory, first: Partition(0), limit: u16::MAX };
                let partitions = match self.rpc.call(directory.partition(), members).await {
                    Err(error) if error.errno == Errno::EIO => {
                        self.rpc.placement().name_partitions().collect()
                    }
                    partitions => partitions?,
                };
                Ok((
                    Vec::new(),
                    partitions.into_iter().map(|partition| Part::Shard(partition, 0)).collect(),
                ))
            }
            Part::Shard(partition, cursor) => {
                let call = ListBindings { directory, cursor, limit: PAGE_NAMES };
                let (mut names, next) = self.rpc.call(partition, call).await?;
                names.retain(|(name, _)| {
                    (directory, &name[..]) != (Ino::ROOT, IN_PLACE_DIR.as_bytes())
                });
                for (name, binding) in &mut names {
                    *binding = self.uncover(&Name::new(directory, name), *binding, scope).await?;
                }
                Ok((names, next.map(|cursor| Part::Shard(partition, cursor)).into_iter().collect()))
            }
            Part::Dataset(cursor) => {
                let page = self.vfs.listings.list(directory, cursor).await?;
                let next =
                    page.next.and(page.entries.last()).map(|last| Part::Dataset(last.cursor));
                let lookups = page.entries.into_iter().map(async |entry| {
                    let attr = self.lookup(directory, &entry.name).await?;
                    Ok((entry.name, Binding::fixed(attr.ino, attr.mode)))
                });
                let names = join_all(lookups).await.into_iter().collect::<Result<_>>()?;
                Ok((names, next.into_iter().collect()))
            }
        }
    }

    pub(crate) async fn find_binding(&self, name: &Name, scope: Scope) -> Result<Option<Binding>> {
        let (directory, cursor) = name.key();
        if in_dataset(directory) {
            let attr = self.find(directory, &name.bytes).await?;
            return Ok(attr.map(|attr| Binding::fixed(attr.ino, attr.mode)));
        }
        let call = ListBindings { directory, cursor, limit: 1 };
        let (names, _) = self.rpc.call(name.owner(self.rpc.placement()), call).await?;
        match names.into_iter().find(|(found, _)| *found == name.bytes) {
            Some((_, binding)) => self.uncover(name, binding, scope).await.map(Some),
            None => Ok(None),
        }
    }

    /// The top of a dataset in place of the entry that it covers, and any other binding as it is.
    pub(crate) async fn uncover(
        &self,
        name: &Name,
        binding: Binding,
        scope: Scope,
    ) -> Result<Binding> {
        if scope == Scope::Entries || !self.covered.borrow().contains(name) {
            return Ok(binding);
        }
        self.vfs.names.find(name).await.map(|attr| Binding::fixed(attr.ino, attr.mode))
    }
}
