//! Moving bytes: reads, writes behind the writer, and mappings.

mod batch;
mod flusher;
mod mapper;
mod mappings;
mod open_writers;
mod placer;
mod reader;
mod refresher;
mod sender;
mod twins;
mod verifier;
mod writer;

pub(crate) use flusher::Flusher;
pub(crate) use mapper::Mapper;
pub use mappings::{Mappings, scan_interval};
pub use open_writers::OpenWriters;
pub(crate) use placer::Placer;
pub use reader::{Readable, Reader};
pub(crate) use refresher::Refresher;
pub(crate) use sender::{Sender, check_writable};
pub(crate) use twins::TwinScanner;
pub(crate) use verifier::Verifier;
pub use writer::Writer;
