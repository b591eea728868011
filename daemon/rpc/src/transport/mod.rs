//! What carries bytes between daemons: TLS over TCP in production, memory in tests.

mod door;
mod interface;
mod lane;
mod memory;
mod reactors;
mod tcp;
mod tls;

pub use interface::{Arrival, Connection, LaneLimits, Transport};
pub use lane::Lane;
pub use memory::Loopback;
pub use tcp::{Tcp, TcpSettings};
