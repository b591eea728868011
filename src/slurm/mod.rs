//! Slurm as any process of a job meets it: its variables, its settings, its folders and its steps.
//!
//! Nothing here knows of an instance. The route that an admin installs is in
//! [`hooks`](crate::hooks).

pub(crate) mod config;
pub(crate) mod environment;
pub(crate) mod folders;
pub(crate) mod host_list;
pub(crate) mod step;
