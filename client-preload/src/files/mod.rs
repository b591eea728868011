//! Descriptors on files in the mount, and what can be done through them.

pub(crate) mod cursors;
pub(crate) mod descriptors;
pub(crate) mod device;
pub(crate) mod opening;
pub(crate) mod pins;
pub(crate) mod placeholder;
pub(crate) mod reading;
pub(crate) mod unclosed;
pub(crate) mod writing;
