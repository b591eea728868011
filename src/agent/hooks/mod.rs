//! The hooks that an admin installs, which give a job an instance from its prolog to its epilog.
//!
//! The prolog and epilog run as [`root`], who only keeps each job's directories and [`leftovers`],
//! and runs a [`reclaimer`] for their space. A [`helper`] does the rest with the rights of the
//! job's user: the [`start`] and the [`end`]. The [`task`] prolog attaches each program.

mod cgroup;
mod end;
pub(crate) mod helper;
mod leftovers;
mod promises;
pub(crate) mod reclaimer;
pub(crate) mod rejoin;
pub(crate) mod root;
mod start;
pub(crate) mod task;
