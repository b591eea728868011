//! The back end for x86-64.

pub(super) mod abi;
mod call_number;
mod decode;
pub(super) mod entry;
mod function;
pub(super) mod planner;
pub(super) mod site;
pub(super) mod stub;
#[cfg(test)]
mod tests;
