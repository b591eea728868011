//! The record of an instance on one machine: `instance.json` in its directory.
//!
//! The keeper enters each path here before it creates it, so the record of a dead instance tells
//! what is left to remove.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_daemon::process::is_served;
use serde::{Deserialize, Serialize};

use super::names;
use super::spec::Spec;
use crate::host::dirs::is_own;
use crate::host::{dirs, files};

pub(super) const RECORD_FILE: &str = "instance.json";
const RECORD_VERSION: u32 = 2;

/// What every command needs to know about an instance on this machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) spec: Spec,
    pub(crate) nodes: Vec<LocalNode>,
    /// Directories that are removed with all that is in them, unless that is unsaved results.
    pub(crate) private: Vec<PathBuf>,
    /// Directories that were missing, parents first. They are removed only if they are empty.
    pub(super) created: Vec<PathBuf>,
    /// The mode that the mount point had before it was made read-only.
    pub(super) mount_mode: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LocalNode {
    pub(crate) rank: u16,
    pub(crate) dir: PathBuf,
    pub(crate) scratch: PathBuf,
    /// Its directories on further devices, which the scratch no longer names once its drive is lost.
    pub(crate) further: Vec<PathBuf>,
    pub(crate) mount: PathBuf,
}

impl LocalNode {
    /// The directory that has its records and its marks.
    pub(crate) fn home(&self) -> PathBuf {
        mayfly_daemon::process::home_among(&self.scratch, &self.further)
    }
}

impl Record {
    /// The record of an instance that has nothing on this machine yet.
    pub(crate) fn new(spec: Spec) -> Record {
        let (nodes, private, created, mount_mode) = Default::default();
        Record { version: RECORD_VERSION, spec, nodes, private, created, mount_mode }
    }

    /// The record in an instance directory of this user's, if there is one.
    pub(crate) fn read(dir: &Path) -> Result<Option<Record>> {
        let path = dir.join(RECORD_FILE);
        if !is_own(dir) {
            return Ok(None);
        }
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let record = serde_json::from_slice::<Record>(&text).ok();
        let record = record.filter(|record| record.version == RECORD_VERSION);
        let path = path.display();
        record.map(Some).with_context(|| format!("{path} is from another version of mayfly"))
    }

    pub(crate) fn write(&self) -> Result<()> {
        files::replace(&self.spec.dir.join(RECORD_FILE), serde_json::to_vec(self)?)
    }

    /// Whether any of its daemons runs on this machine.
    pub(crate) fn is_served(&self) -> bool {
        self.nodes.iter().any(|node| is_served(&node.home()))
    }
}

/// The records of this user's instances on this machine, dead ones too.
pub(super) fn records(runtime: &Path) -> Vec<Record> {
    let prefix = names::label_prefix();
    let entries = dirs::entries(runtime);
    entries
        .filter(|entry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(&prefix) && !name.contains('+'))
        })
        .filter_map(|entry| Record::read(&entry.path()).ok()?)
        .collect()
}
