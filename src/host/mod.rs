//! This machine and this process. Nothing here knows of an instance, or of Slurm's jobs.

pub(crate) mod dirs;
pub(crate) mod files;
pub(crate) mod namespaces;
pub(crate) mod network;
pub(crate) mod process;
pub(crate) mod random;
pub(crate) mod shim;
pub(crate) mod signals;
pub(crate) mod storage;
pub(crate) mod system_log;
pub(crate) mod user;
