//! Gives transparent huge pages back to the programs that this one starts.
//!
//! mimalloc turns them off for the process before `main`, and that setting passes through `exec`:
//! a training job would run without them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::prctl::{get_thp_disable, set_thp_disable};

static WERE_ON: AtomicBool = AtomicBool::new(false);

// SAFETY: the section holds constructors, and this one needs nothing but libc. Its number puts it
// before mimalloc's.
#[unsafe(link_section = ".init_array.00001")]
#[used]
static LOOK: extern "C" fn() = look;

extern "C" fn look() {
    WERE_ON.store(get_thp_disable() == Ok(false), Relaxed);
}

/// Puts the setting back to what this process was started with.
pub(crate) fn restore_huge_pages() {
    if WERE_ON.load(Relaxed) {
        _ = set_thp_disable(false);
    }
}
