//! Peers: how daemons call each other.
//!
//! A daemon connects to a peer when it first needs it, so connections follow use and an idle
//! instance is silent. Each direction has its own connection, with many calls in flight.

mod bulk;
mod calls;
mod expiry;
mod frame;
mod greeting;
mod lease;
mod link;
mod outbox;
mod replies;
mod server;
mod tcp;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

pub(crate) use bulk::{Bulk, Excerpt};
pub(crate) use calls::{Answer, Call, Effect, Mirrored, Numbered, Ping, answer};
pub(crate) use expiry::Expiry;
pub(crate) use frame::Frame;
pub(crate) use lease::Leaseholder;
pub(crate) use link::Peers;
pub(crate) use server::serve;
pub(crate) use tcp::Tcp;
pub(crate) use transport::Transport;
#[cfg(test)]
pub(crate) use transport::{Connection, Handshake};
