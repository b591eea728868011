//! All that Mayfly knows of Slurm. Nothing here knows of an instance.
//!
//! | For | Modules |
//! |---|---|
//! | Any process of a job | [`environment`], [`config`], [`host_list`], [`alarm`] |
//! | `mayfly run` in a job | [`step`] |
//! | The admin | [`install`], [`site`] |
//! | A job of the hooks | [`comment`], [`job_dirs`], [`job_state`], [`batch_script`], [`job_result`] |
//!
//! The hooks' processes, which start and end instances, are in `agent::hooks`.

pub(crate) mod alarm;
pub(crate) mod batch_script;
pub(crate) mod comment;
pub(crate) mod config;
pub(crate) mod environment;
pub(crate) mod host_list;
pub(crate) mod install;
pub(crate) mod job_dirs;
pub(crate) mod job_result;
pub(crate) mod job_state;
pub(crate) mod queue;
pub(crate) mod site;
pub(crate) mod step;
