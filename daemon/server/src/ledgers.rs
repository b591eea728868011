//! What write-back has saved, kept with a partition so that it outlives the node that leads it.

use std::rc::Rc;

use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::api::{ReadLedger, SaveLedger};
use crate::routes::Routes;

const ROWS_PER_PAGE: usize = 256;

/// Under the ledger's id and the hash of the row's key.
#[derive(Archive, Serialize, Deserialize)]
struct Row(Vec<u8>, Vec<u8>);

impl Record for Row {
    const TABLE: Table = Table::Ledger;
}

pub(crate) fn serve(routes: &Routes, metadata: &Rc<MetadataStore>) {
    routes.add(metadata, async |metadata, SaveLedger { id, rows }, _| {
        let set = |batch: Batch, (key, value): (Vec<u8>, Option<Vec<u8>>)| {
            batch.set(id, xxh3_64(&key), value.map(|value| Row(key, value)).as_ref())
        };
        metadata.commit(rows.into_iter().fold(Batch::default(), set))
    });
    routes.add_read(metadata, async |metadata, ReadLedger { id, cursor }, _| {
        let rows = metadata.scan(id, cursor, ROWS_PER_PAGE).await?;
        let next = rows.get(ROWS_PER_PAGE - 1).and_then(|(hash, _)| hash.checked_add(1));
        Ok((rows.into_iter().map(|(_, Row(key, value))| (key, value)).collect(), next))
    });
}
