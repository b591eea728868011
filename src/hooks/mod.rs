//! The hooks that an admin installs, which give a job an instance from its prolog to its epilog.
//!
//! [`init`] writes them and the [`site`]'s settings. The prolog and epilog run as [`root`], who only
//! keeps each [`job`]'s folders and [`leftovers`]; the rest is an [`errand`] as the job's [`user`], such as the
//! [`start`] that the job's [`comment`] asks for. The [`task`] prolog attaches each program.

mod comment;
pub(crate) mod errand;
pub(crate) mod init;
mod job;
pub(crate) mod leftovers;
pub(crate) mod root;
pub(crate) mod site;
mod start;
pub(crate) mod task;
mod user;
