//! What the shim remembers of the process itself.

pub(crate) mod fork;
pub(crate) mod locked_files;
pub(crate) mod mappings;
pub(crate) mod rings;
pub(crate) mod settings;
pub(crate) mod umask;
