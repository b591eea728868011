//! The processes that start and end an instance.
//!
//! A [`launcher`] starts a [`keeper`] on each machine and speaks the [`protocol`] with it. It is
//! one of the user's commands, the Slurm [`hooks`], or a [`rescue`]. An instance's life has three
//! steps:
//!
//! 1. [`start`]: the nodes meet, and stage in. Programs run only after that.
//! 2. [`finish`]: one node stages out, and the job is told the [`outcome`].
//! 3. [`stop`]: the processes end. The data is discarded only if stage-out was complete.

pub(crate) mod finish;
pub(crate) mod hooks;
pub(crate) mod keeper;
mod keeper_group;
mod launcher;
mod membership;
pub(crate) mod outcome;
mod protocol;
pub(crate) mod rescue;
pub(crate) mod start;
pub(crate) mod stop;

pub(crate) use self::launcher::Launch;
pub(crate) use self::membership::Membership;
pub(crate) use self::protocol::ShutdownRequest;
