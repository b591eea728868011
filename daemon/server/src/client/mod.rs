//! What any node does to use the servers, where that takes more than one call.

mod chunks;
mod ops;
mod paths;
mod relays;
mod rename;

pub(crate) use chunks::report_corruption;
pub use chunks::{fetch, fetch_stub, repair, write_extents};
pub use ops::{OpGuard, Ops};
pub use paths::trace_path;
pub(crate) use paths::{display_name, display_path, fetch_inode, fetch_path};
pub(crate) use relays::ask_relay;
pub use relays::{Relays, accept_offer, relay_for};
pub use rename::rename;
