//! All that is particular to a processor. Each has a directory with these five modules:
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The call instruction, the loader's name and the page size, which the shim uses too |
//! | `planner` | Finds the sites in an object |
//! | `site` | One site, as a plan records it |
//! | `stub` | Builds a site's stub, and the jump to it |
//! | `entry` | Saves the registers, and calls the hook |

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod native;

pub(crate) use native::abi::{ELF_MACHINE, OPENING, PAGE_BYTES_MAX, text_protection};
pub use native::abi::{GLIBC_LOADER, PAGE_BYTES_MIN, PageAligned, page_bytes, syscall};
pub(crate) use native::entry::{RESERVE_BYTES, admit, entry_address, reserve_address, set_hook};
pub(crate) use native::planner::{candidates, find_sites};
pub(crate) use native::site::Site;
pub(crate) use native::stub::{
    OPERAND_MARGIN_BYTES, REACH_BYTES, STUB_BYTES, build_stub, is_cancellation_point, redirect,
};

/// The numbers of system calls.
#[allow(non_upper_case_globals)]
pub mod number {
    pub use libc::*;

    // Newer than the `libc` crate's lists, and the same on every processor.
    pub const SYS_fchmodat2: i64 = 452;
    pub const SYS_setxattrat: i64 = 463;
    pub const SYS_getxattrat: i64 = 464;
    pub const SYS_listxattrat: i64 = 465;
    pub const SYS_removexattrat: i64 = 466;
    pub const SYS_file_getattr: i64 = 468;
    pub const SYS_file_setattr: i64 = 469;
}
