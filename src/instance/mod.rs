//! An instance as data. Nothing here starts or stops a process.
//!
//! A [`spec`], with its [`transfers`], says what it should be. On each machine the keeper claims
//! the [`resources`] and lists them in a [`record`], by which anybody can [`cleanup`] after a kill.
//! A command reaches a running instance through a [`handle`], and has it do the [`staging`].
//! Unsaved results outlive it as [`kept`] scratch, and the [`inventory`] lists both.

pub(crate) mod cleanup;
pub(crate) mod container;
pub(crate) mod handle;
mod held_files;
pub(crate) mod in_place;
pub(crate) mod inventory;
pub(crate) mod kept;
pub(crate) mod names;
mod record;
mod resources;
mod role;
mod shared_mount;
mod spec;
pub(crate) mod staging;
pub(crate) mod transfers;

pub(crate) use self::handle::{Instance, RESTORE_TIMEOUT};
pub(crate) use self::inventory::Entry;
pub(crate) use self::record::LocalNode;
pub(crate) use self::resources::Resources;
pub(crate) use self::role::Role;
pub(crate) use self::spec::{DefaultPaths, HookJob, RescuedShare, Retention, Route, Spec};
pub(crate) use self::staging::{CopyOut, StageOutResult};
pub(crate) use self::transfers::Transfers;
