//! Short lists that must outlive a restart of the daemon, each in one record.

use mayfly_base::{Result, Wire};
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Clone, Copy)]
pub(crate) enum List {
    Datasets,
    Drains,
}

#[derive(Archive, Serialize, Deserialize)]
struct Saved(Vec<u8>);

impl Record for Saved {
    const TABLE: Table = Table::List;
}

pub(crate) fn load<T>(metadata: &MetadataStore, list: List) -> Result<Vec<T>>
where
    Vec<T>: Wire,
{
    metadata.get(list as u64, 0)?.map_or(Ok(Vec::new()), |Saved(bytes)| Vec::decode(&bytes))
}

pub(crate) fn store(metadata: &MetadataStore, list: List, items: &impl Wire) -> Result<()> {
    metadata.commit(Batch::default().put(list as u64, 0, &Saved(items.encode())))
}
