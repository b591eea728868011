//! The records of settled names: those in a buffer that its source has no more say in.

use mayfly_base::Result;
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Imported, Name};

/// The names of one directory that have the same hash, each with what the source had there.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(super) struct Settled(pub(super) Vec<(Vec<u8>, Option<Imported>)>);

impl Record for Settled {
    const TABLE: Table = Table::Settled;
}

fn get(metadata: &MetadataStore, name: &Name) -> Result<(Settled, bool)> {
    let (directory, hash) = name.key();
    let all: Settled = metadata.get(directory.0, hash)?.unwrap_or_default();
    let has_name = all.0.iter().any(|(known, _)| *known == name.bytes);
    Ok((all, has_name))
}

pub(super) fn has(metadata: &MetadataStore, name: &Name) -> Result<bool> {
    Ok(get(metadata, name)?.1)
}

/// Has `batch` settle a name, unless that is done.
pub(super) fn add(
    metadata: &MetadataStore,
    batch: Batch,
    name: &Name,
    imported: Option<Imported>,
) -> Result<Batch> {
    let (mut all, false) = get(metadata, name)? else { return Ok(batch) };
    all.0.push((name.bytes.clone(), imported));
    Ok(batch.put(name.directory.0, name.key().1, &all))
}
