//! The two handles through which staging uses the rest of its daemon.

/// Paths, files and listings.
pub(crate) type Vfs = crate::node::Node;
/// Calls, this daemon's rank, and the cluster map.
pub(crate) type Rpc = crate::node::Node;
