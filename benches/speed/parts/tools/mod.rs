//! The field's own benchmarks, where they are installed.

pub(super) mod dd;
pub(super) mod dlio;
pub(super) mod fio;
pub(super) mod ior;
mod turn;
