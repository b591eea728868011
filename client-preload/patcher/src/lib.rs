//! Redirects the `syscall` instructions of a running program to one function.
//!
//! Overriding libc's symbols would miss the calls that libc and ld.so make from inside, and those
//! that other libraries inline. So each object's text is searched (`arch::find_sites`, cached by
//! `plan`), and each site gets a jump to a stub (`patch`) that leads to `hook`. `loader` tells when
//! objects come and go. `docs/shim.md` has the whole picture.
//!
//! It has back ends for x86-64 and aarch64.
#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

pub mod arch;
mod elf;
mod frames;
mod hook;
mod interface;
mod kernel;
mod loader;
mod numbers;
mod patch;
mod plan;
mod stub_area;
mod survey;

pub use hook::install;
pub use interface::{Call, Handler, Hooks, Shortcut, Survey, SurveyError, Verdict};
pub use loader::has_glibc;
pub use survey::survey;
