//! Peers: how daemons call each other.
//!
//! A daemon connects to a peer when it first needs it, so connections follow use and an idle
//! instance is silent. Each direction has its own connection, with many calls in flight.

mod calls;
mod frame;
mod handshake;
mod lease;
mod link;
mod server;
mod tcp;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use calls::{Bulk, Call, Effect, Numbered, Ping};
pub(crate) use link::Peers;
pub(crate) use server::serve;
pub(crate) use tcp::Tcp;
#[cfg(test)]
pub(crate) use transport::{Connection, Writer};
pub(crate) use transport::{Excerpt, Transport};
