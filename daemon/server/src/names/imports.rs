//! Giving names to what a buffer's source has.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Errno;
use mayfly_storage::metadata::Batch;

use super::entries::Entries;
use super::namespace::Namespace;
use super::settled::{self, Settled};
use crate::api::{
    Binding, Entry, Facts, FindUnsettled, Import, Imported, ListImported, Name, Settle,
};
use crate::change_log::ChangeLog;
use crate::routes::Routes;

const RECORDS_PER_PAGE: usize = 128;

pub(crate) struct Imports {
    pub(crate) namespace: Rc<Namespace>,
    pub(crate) changes: Rc<ChangeLog>,
}

impl Imports {
    pub(crate) fn serve(self, routes: &Routes) {
        let this = Rc::new(self);
        routes.add(&this, async |this, call, _| this.import(call).await);
        routes.add(&this, async |this, Settle(name), _| {
            let Namespace { metadata, entries, .. } = &*this.namespace;
            let _lock = entries.lock(&name).await?;
            metadata.commit(settled::add(metadata, Batch::default(), &name, None)?)
        });
        routes.add_read(&this, async |this, FindUnsettled { directory, names }, _| {
            let names = Vec::from_iter(names.into_iter().map(|bytes| Name { directory, bytes }));
            let keys = names.iter().flat_map(Entries::keys_of);
            let (_resident, mut unsettled) =
                (this.namespace.metadata.page_in(keys).await?, Vec::new());
            for name in names {
                if !this.is_settled(&name)? {
                    unsettled.push(name.bytes);
                }
            }
            Ok(unsettled)
        });
        routes.add_read(&this, async |this, ListImported(from), _| {
            let (page, next) =
                this.namespace.metadata.page::<Settled>(from, RECORDS_PER_PAGE).await?;
            let names = page.into_iter().flat_map(|(_, Settled(names))| names);
            Ok((names.filter_map(|(_, imported)| imported).collect(), next))
        });
    }

    fn is_settled(&self, name: &Name) -> Result<bool> {
        let Namespace { entries, metadata, .. } = &*self.namespace;
        Ok(entries.get(name)?.is_some() || settled::has(metadata, name)?)
    }

    async fn import(&self, Import { name, mut inode }: Import) -> Result<()> {
        let Namespace { rpc, ops, metadata, entries, inodes, .. } = &*self.namespace;
        let _lock = entries.lock(&name).await?;
        if self.is_settled(&name)? {
            return Ok(());
        }
        let stub = *inode.stub.clone().ok_or(Errno::EINVAL)?;
        entries.shards.join_for(name.directory, true).await?;
        let ino = inodes.begin(&mut inode)?;
        let entry = Entry::new(&name, ino, inode.attr.mode, ops.new_id());
        inode.links.push(entry.as_link(name.directory));
        let batch = Batch::default().put(ino.0, 0, &inode);
        let imported =
            Imported::new(stub, Binding::of(&entry), &Facts::of(inode), rpc.clock().tick());
        let batch = settled::add(metadata, batch, &name, Some(imported.clone()))?;
        let (batch, saved) = entries.stage_unstamped(batch, &name, Some(entry))?;
        metadata.commit(batch)?;
        self.changes.log_imported(&imported);
        saved();
        // The directory's count of links must come to show a subdirectory.
        entries.shards.announce(name.directory, true).await;
        Ok(())
    }
}
