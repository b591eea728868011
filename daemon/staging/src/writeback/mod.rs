//! Write-back: brings a destination up to a state that the job's tree really had.
//!
//! A [`stage_out`] and a [`drain`] are both made of *attempts*, which one daemon, the [`leader`],
//! takes through the [`phases`]. Its [`ledger`] says what the job and the [`destination`] have at
//! each path. All daemons [`export`] their own files into *drafts*: complete copies that do not
//! have their names yet. Drafts outlast an attempt, so the next one copies only what has changed.

mod attempt;
mod checkpoints;
mod conflicts;
mod destination;
mod drain;
mod eviction;
mod export;
mod leader;
mod ledger;
mod locality;
mod manifest;
mod mirror;
mod names;
mod phases;
mod pressure;
mod stage_out;
mod task;

pub(crate) use self::attempt::BufferTop;
pub(crate) use self::conflicts::check_conflicts;
pub(crate) use self::drain::{Drains, KnownDrain};
pub(crate) use self::export::Exporter;
pub(crate) use self::leader::WriteBacks;
pub(crate) use self::names::is_hidden_name;
pub(crate) use self::stage_out::StageOut;
