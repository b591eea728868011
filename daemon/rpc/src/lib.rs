//! Calls between daemons.
//!
//! A part defines a [`Call`], adds its handler to the [`Router`], and makes calls through [`Rpc`].
//! A daemon connects to a peer when it first needs it, so connections follow use and an idle
//! instance is silent. Each direction has its own control connection, with many calls in flight,
//! and lanes for their file data.

mod bulk;
mod call;
mod condition;
mod delivery;
mod endpoint;
mod expiry;
mod frame;
mod greeting;
mod lanes;
mod lease;
mod link;
mod listener;
mod outbox;
mod reply_cache;
mod roster;
mod router;
mod rpc;
mod target;
#[cfg(test)]
mod tests;
pub mod transport;

pub use bulk::Bulk;
pub use call::{Call, Effect, Ping};
pub use endpoint::{Config, Counters};
pub use expiry::Expiry;
pub use lease::LeaseObserver;
pub use roster::{Arbiter, Known, Roster};
pub use router::Router;
pub use rpc::{Origin, Rpc};
pub use target::{Target, expelled};
