//! Jobs: one transfer, as all daemons work on it.
//!
//! Every call carries the job's spec, so a daemon joins on first contact, and again after a
//! restart. The daemon that was asked is the coordinator. It polls the others for progress, which
//! also tells them that the job is still wanted: without that they stop by themselves.

mod budget;
mod coordinator;
mod registry;
mod walk;

pub(crate) use self::budget::IO_PERMITS;
pub(crate) use self::coordinator::{Coordinator, beside};
pub(crate) use self::registry::{Job, JobSpec, Jobs, REPORT_INTERVAL};
pub(crate) use self::walk::{Visitor, Walker};
