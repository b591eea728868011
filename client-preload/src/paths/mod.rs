//! Decides which side of the mount a path is on, and sends its call there.

pub(crate) mod in_place;
pub(crate) mod location;
pub(crate) mod mount_point;
pub(crate) mod operand;
mod origin;
mod proc_links;
pub(crate) mod route;
pub(crate) mod screening;
pub(crate) mod working_directory;
