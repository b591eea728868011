//! Redirects the `syscall` instructions of a running program to one function.
//!
//! Overriding libc's symbols would miss the calls that libc and ld.so make from inside, and those
//! that other libraries inline. So each object's text is searched (`arch::find_sites`, cached by
//! `plan`), and each site gets a jump to a stub (`patch`) that leads to `hook`. `loader` tells when
//! objects come and go. `docs/shim.md` has the whole picture.
//!
//! The crate only has a back end for x86-64. Elsewhere it offers `survey`, which knows no file.
#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

#[cfg(target_arch = "x86_64")]
pub mod arch;
#[cfg(target_arch = "x86_64")]
mod elf;
#[cfg(target_arch = "x86_64")]
mod frames;
#[cfg(target_arch = "x86_64")]
mod hook;
mod interface;
#[cfg(target_arch = "x86_64")]
mod kernel;
#[cfg(target_arch = "x86_64")]
mod loader;
#[cfg(target_arch = "x86_64")]
mod numbers;
#[cfg(target_arch = "x86_64")]
mod patch;
#[cfg(target_arch = "x86_64")]
mod plan;
#[cfg(target_arch = "x86_64")]
mod stub_area;
#[cfg(target_arch = "x86_64")]
mod survey;

pub use interface::{Call, Handler, Hooks, Shortcut, Survey, SurveyError, Verdict};
#[cfg(target_arch = "x86_64")]
pub use {hook::install, loader::has_glibc, survey::survey};

/// Without a back end, no file is one that the shim could serve.
#[cfg(not(target_arch = "x86_64"))]
pub fn survey(_path: &core::ffi::CStr) -> Result<Survey, SurveyError> {
    Err(SurveyError::NotElf)
}
