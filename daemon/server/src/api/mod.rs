//! The server's messages, the calls that it makes on holders, and the values in both.

mod changes;
mod chunks;
mod files;
mod history;
mod holders;
mod inode;
mod locks;
mod names;
mod scrub;
mod source;
mod stubs;
mod write_batch;

pub use changes::*;
pub use chunks::*;
pub use files::*;
pub use history::*;
pub use holders::*;
pub use inode::*;
pub use locks::*;
pub use names::*;
pub use scrub::*;
pub use source::*;
pub use stubs::*;
pub use write_batch::*;
