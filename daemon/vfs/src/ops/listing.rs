//! Listings: a directory's names in the order of their hashes, a page at a time.
//!
//! A cursor is a hash, so a listing keeps no state, can be resumed anywhere, and shows each name
//! that exists throughout exactly once.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_cluster::{FIRST_NAME_HASH, in_dataset};
use mayfly_protocol::Ino;
use mayfly_rpc::Rpc;
use mayfly_server::api::{ListMembers, ListShard, Listed};

use crate::cache::Imports;
use crate::datasets::{Datasets, Page};

/// The daemons that are asked at once, and the names that they are asked for together.
const MEMBERS_PER_PAGE: u16 = 32;
const PAGE_ENTRIES: u32 = 512;

pub struct Listings {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) datasets: Rc<Datasets>,
    pub(crate) imports: Rc<Imports>,
}

impl Listings {
    /// Gives a directory in a buffer the names that its source has.
    pub async fn import(&self, directory: Ino) -> Result<()> {
        self.imports.listing(directory).await
    }

    /// The names that follow `cursor`. Cursors up to 2 stand for the start.
    pub async fn list(&self, directory: Ino, cursor: u64) -> Result<Page> {
        self.list_some(directory, cursor, PAGE_ENTRIES).await
    }

    /// As [`Listings::list`], for a caller with space for about `wanted` names.
    pub async fn list_some(&self, directory: Ino, cursor: u64, wanted: u32) -> Result<Page> {
        if in_dataset(directory) {
            return self.datasets.source()?.list(directory, cursor).await;
        }
        if cursor <= FIRST_NAME_HASH {
            self.import(directory).await?;
        }
        let mut entries: Vec<Listed> = Vec::new();
        let mut first = self.rpc.placement().name_by_hash(cursor);
        loop {
            let members = self
                .rpc
                .call(
                    directory.partition(),
                    ListMembers { directory, first, limit: MEMBERS_PER_PAGE },
                )
                .await?;
            // A large shard fills the page alone, so the first member is asked before the others.
            for group in [&members[..members.len().min(1)], members.get(1..).unwrap_or_default()] {
                let limit = (wanted.saturating_sub(entries.len() as u32)
                    / group.len().max(1) as u32)
                    .max(16);
                let shards =
                    join_all(group.iter().map(|member| {
                        self.rpc.call(*member, ListShard { directory, cursor, limit })
                    }))
                    .await;
                for shard in shards {
                    // The names that were found go out first; the next page meets the error.
                    let (shard, ended) = match shard {
                        Err(_) if !entries.is_empty() => (Vec::new(), false),
                        shard => shard?,
                    };
                    entries.extend(shard);
                    if !ended {
                        return Ok(Page { next: entries.last().map(|last| last.cursor), entries });
                    }
                }
            }
            match (members.last(), entries.last()) {
                (Some(last), None) if members.len() == usize::from(MEMBERS_PER_PAGE) => {
                    first.0 = last.0 + 1
                }
                (_, Some(last)) if members.len() == usize::from(MEMBERS_PER_PAGE) => {
                    return Ok(Page { next: Some(last.cursor), entries });
                }
                _ => return Ok(Page { entries, next: None }),
            }
        }
    }
}
