//! All that is particular to a processor. Each has a directory with these five modules:
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The call instruction, call numbers and the page size, which the shim uses too |
//! | `planner` | Finds the sites in an object |
//! | `site` | One site, as a plan records it |
//! | `stub` | Builds a site's stub, and the jump to it |
//! | `entry` | Saves the registers, and calls the hook |

#[cfg(target_arch = "x86_64")]
mod x86_64;

pub(crate) use native::abi::{ELF_MACHINE, OPENING, PAGE_BYTES_MAX};
pub use native::abi::{GLIBC_LOADER, PAGE_BYTES_MIN, PageAligned, number, page_bytes, syscall};
pub(crate) use native::entry::{RESERVE_BYTES, admit, entry_address, reserve_address, set_hook};
pub(crate) use native::planner::{candidates, find_sites};
pub(crate) use native::site::Site;
pub(crate) use native::stub::{
    REACH_BYTES, STUB_BYTES, build_stub, is_cancellation_point, redirect,
};
#[cfg(target_arch = "x86_64")]
use x86_64 as native;
