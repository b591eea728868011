//! Listings: a directory's names in the order of their hashes, a page at a time.
//!
//! A cursor is a hash, so a listing keeps no state, can be resumed anywhere, and shows each name
//! that exists throughout exactly once.

use futures::future::join_all;
use mayfly_protocol::Ino;

use crate::error::Result;
use crate::home::{ListShare, Listed, Members};
use crate::node::Node;
use crate::placement::in_dataset;

/// The daemons that are asked at once, and the names that they are asked for together.
const MEMBERS_PER_PAGE: u16 = 32;
const PAGE_ENTRIES: u32 = 512;

pub(crate) struct Page {
    /// Without `.` and `..`. Empty only at the end.
    pub(crate) entries: Vec<Listed>,
    /// `None` at the end.
    pub(crate) next: Option<u64>,
}

/// Where the listings of datasets come from.
pub(crate) trait SourceListings {
    /// A page of a dataset's directory, as [`Node::list`] gives it.
    async fn list_dataset(&self, directory: Ino, cursor: u64) -> Result<Page>;
}

impl Node {
    /// The names that follow `cursor`. Cursors up to 2 stand for the start.
    pub(crate) async fn list(&self, directory: Ino, cursor: u64) -> Result<Page> {
        self.list_some(directory, cursor, PAGE_ENTRIES).await
    }

    /// As [`Node::list`], for a caller with room for about `wanted` names.
    pub(crate) async fn list_some(&self, directory: Ino, cursor: u64, wanted: u32) -> Result<Page> {
        if in_dataset(directory) {
            return self.list_dataset(directory, cursor).await;
        }
        let mut entries: Vec<Listed> = Vec::new();
        let mut first = self.placement.name_by_hash(cursor);
        loop {
            let members = self
                .call(directory.owner(), Members { directory, first, limit: MEMBERS_PER_PAGE })
                .await?;
            // A large share fills the page alone, so the first member is asked before the others.
            for group in [&members[..members.len().min(1)], members.get(1..).unwrap_or_default()] {
                let limit = (wanted.saturating_sub(entries.len() as u32)
                    / group.len().max(1) as u32)
                    .max(16);
                let shares = join_all(
                    group
                        .iter()
                        .map(|rank| self.call(*rank, ListShare { directory, cursor, limit })),
                )
                .await;
                for share in shares {
                    // The names that were found go out first; the next page meets the error.
                    let (share, ended) = match share {
                        Err(_) if !entries.is_empty() => (Vec::new(), false),
                        share => share?,
                    };
                    entries.extend(share);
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
