//! What a daemon keeps of the roster over its restarts.

use mayfly_base::Result;
use mayfly_cluster::ClusterMap;
use mayfly_protocol::Rank;
use mayfly_rpc::Known;
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize)]
struct SavedMap(ClusterMap);

impl Record for SavedMap {
    const TABLE: Table = Table::Map;
}

/// Under a rank.
#[derive(Archive, Serialize, Deserialize)]
struct FirstStore(u64);

impl Record for FirstStore {
    const TABLE: Table = Table::FirstStore;
}

/// What has been saved, or else the `first` map. A rescue keeps the map as it finds it.
pub fn load_known(metadata: &MetadataStore, first: ClusterMap, is_rescue: bool) -> Result<Known> {
    let map = metadata.get(0, 0)?.map_or(first, |SavedMap(map)| map);
    let stores =
        metadata.all()?.into_iter().map(|(key, FirstStore(id))| (Rank(key.major as u16), id));
    Ok(Known { has_failover: map.can_change() && !is_rescue, map, first_stores: stores.collect() })
}

pub(crate) fn save_map(metadata: &MetadataStore, map: &ClusterMap) -> Result<()> {
    metadata.commit(Batch::default().put(0, 0, &SavedMap(map.clone())))
}

pub(crate) fn save_first_store(metadata: &MetadataStore, rank: Rank, id: u64) -> Result<()> {
    metadata.commit(Batch::default().put(rank.0.into(), 0, &FirstStore(id)))
}
