//! The phases of an attempt:
//!
//! 1. [`cut`]: bring the ledger up to one moment, on all nodes.
//! 2. [`examine`]: find out which of the changed files were finished by then.
//! 3. [`copy`]: have all daemons copy those into drafts, in a hidden area of the destination.
//! 4. [`holds`]: stop here if a draft is missing, or a directory is in the middle of a rewrite.
//! 5. [`publish`]: give the drafts their names in the job's order, then follow its [`removals`].
//! 6. After the last attempt, [`finish`] the copy, or [`salvage`] the drafts of one that failed.
//!
//! For a buffer, the ledger starts from its [`imports`], and the steps spare the files of
//! [`outsiders`] and the bytes of [`stubs`].

mod arrivals;
mod copy;
mod cut;
mod examine;
mod finish;
mod holds;
mod imports;
mod listing;
mod outsiders;
mod publish;
mod removals;
mod salvage;
mod steps;
mod stubs;

pub(crate) use self::copy::{Copier, remove_spare_drafts};
pub(crate) use self::cut::{Cut, Tracker};
pub(crate) use self::examine::{Examiner, Findings, OpenFiles};
pub(crate) use self::finish::Finisher;
pub(crate) use self::holds::Holds;
pub(crate) use self::outsiders::keep_outsiders_files;
pub(crate) use self::publish::Publisher;
pub(crate) use self::removals::Remover;
pub(crate) use self::salvage::set_drafts_aside;
