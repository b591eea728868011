//! What the parts measure with: the file systems under test, their clients, and this machine.

pub(crate) mod host;
pub(crate) mod instance;
pub(crate) mod isolation;
pub(crate) mod model;
pub(crate) mod source;
pub(crate) mod target;
pub(crate) mod team;
