//! How a node's scratch leads to its directories on further devices.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mayfly_storage::chunks::DEVICES_DIR;

/// Gives a scratch these further devices. They must all have the same last name, by which the shim
/// knows their files, and no other daemon's may.
pub fn link_devices(scratch: &Path, dirs: &[PathBuf]) -> io::Result<()> {
    let links = scratch.join(DEVICES_DIR);
    (1..).zip(dirs).try_for_each(|(index, dir)| {
        fs::create_dir_all(&links)?;
        symlink(dir, links.join(format!("{index}")))
    })
}

/// They need not exist any more.
pub fn further_devices(scratch: &Path) -> Vec<PathBuf> {
    let links = scratch.join(DEVICES_DIR);
    (1..).map_while(|index| fs::read_link(links.join(format!("{index}"))).ok()).collect()
}
