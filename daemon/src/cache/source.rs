//! What the cache needs of datasets, whose names and chunks come from a source and not a home.

use bytes::Bytes;
use mayfly_protocol::Ino;

use crate::error::Result;
use crate::home::{Described, Inode, Name, Run};

pub(crate) trait SourceNames {
    /// What a name leads to, if it is in a dataset or is the top of one.
    async fn lookup_in_dataset(&self, name: &Name) -> Result<Option<Described>>;

    /// An inode of a dataset that has been looked up on this node.
    fn describe_in_dataset(&self, ino: Ino) -> Result<Described>;

    /// Whether a name is a dataset's, or leads to one. Clients open its files by their paths.
    fn leads_to_dataset(&self, name: &Name) -> bool;

    /// A directory above a dataset, for a path to pass through while the directory's home is down.
    fn dataset_ancestor(&self, wanted: impl Fn(&Inode) -> bool) -> Option<Described>;
}

pub(crate) trait SourceChunks {
    /// Whether the image holds this chunk of a dataset's file.
    fn keeps_chunk(&self, ino: Ino, chunk: u64) -> bool;

    fn keeps_any_chunk(&self, ino: Ino) -> Result<bool>;

    /// Evicts if written data has pushed the datasets into the cache's share. Says whether it did.
    fn trim_datasets(&self) -> bool;

    /// Lets go of a kept chunk. Returns false if there is none that can go.
    fn evict_from_datasets(&self) -> bool;
}

pub(crate) trait SourceBytes {
    /// As [`Node::fetch`], for a file of a dataset.
    async fn fetch_from_dataset(&self, run: &Run) -> Result<Bytes>;
}
