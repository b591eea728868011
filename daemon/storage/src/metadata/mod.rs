//! A daemon's records: ordered by key, and changed in atomic batches.

mod backlog;
mod database;
mod dentries;
mod engine;
mod identity;
mod journal;
mod pager;
mod record;
mod saved_replies;
mod scribe;
mod standby;
mod store;
#[cfg(test)]
mod tests;

pub use backlog::{Backlog, CHUNKS_PER_ITEM, Queue};
pub use identity::Identity;
pub use pager::Resident;
pub use record::{Batch, Change, Key, Page, Position, Record, Table};
pub use saved_replies::{Op, OpId};
pub use store::MetadataStore;
