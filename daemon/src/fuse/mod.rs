//! The FUSE front. This build has none, and says so.

use std::path::Path;

use crate::node::Node;

const ABSENT: &str = "this build has no FUSE front";

pub(crate) type Mount = std::fs::File;

pub(crate) fn available() -> Result<(), String> {
    Err(ABSENT.into())
}

pub(crate) fn clear_stale(_: &Path) {}

pub(crate) fn mount(_: &Node, _: &Path, _allow_other: bool) -> anyhow::Result<Mount> {
    anyhow::bail!(ABSENT)
}
