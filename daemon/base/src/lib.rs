//! Small tools that all of the daemon's crates use.
//!
//! A daemon decides everything on one thread. So its state is consistent between any two `await`s,
//! its parts share each other by `Rc`, and a `RefCell` is never borrowed across an `await`.

mod background;
pub mod clock;
mod counter;
pub mod disk_wait;
mod error;
mod excerpt;
pub mod io;
mod journal_progress;
mod keyed_lock;
pub mod process_table;
pub mod shared_memory;
pub mod task;
mod thread_pool;
pub mod typed;
mod user;
mod wire;

pub use background::Background;
pub use counter::Counter;
pub use error::{Error, Result, ensure};
pub use excerpt::{Excerpt, Passage};
pub use journal_progress::JournalProgress;
pub use keyed_lock::{KeyGuard, KeyedLock};
pub use thread_pool::{INLINE_BYTES_MAX, ThreadPool};
pub use user::USER;
pub use wire::Wire;

/// Builds a part from the local variables that are named as its fields, which it clones. The fields
/// after the semicolon are its own state, and start from their defaults.
#[macro_export]
macro_rules! assemble {
    ($part:ident { $($given:ident),* $(; $($own:ident),*)? }) => {
        $part { $($given: $given.clone(),)* $($($own: Default::default(),)*)? }
    };
}
