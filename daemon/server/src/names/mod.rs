//! What a name's owner does for it.

mod entries;
mod imports;
mod join_relay;
mod namespace;
mod renames;
mod settled;
mod shards;

pub(crate) use entries::{Bucket, Entries};
pub(crate) use imports::Imports;
pub(crate) use join_relay::JoinRelay;
pub(crate) use namespace::Namespace;
pub(crate) use renames::Renames;
pub(crate) use shards::Shards;
