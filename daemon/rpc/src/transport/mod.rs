//! What carries bytes between daemons: TLS over TCP in production, memory in tests.

mod interface;
mod memory;
mod tcp;
mod tls;

pub use interface::{Connection, Handshake, Transport};
pub use memory::Loopback;
pub use tcp::Tcp;
