//! The back end for aarch64.

pub(super) mod abi;
pub(super) mod entry;
pub(super) mod planner;
pub(super) mod site;
pub(super) mod stub;
