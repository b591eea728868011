//! The datasets and buffers that programs find at their sources' own paths.
//!
//! Each lies in the mount at [`IN_PLACE_DIR`] and its real path, and the shim leads programs there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Transfer, Verb};
use mayfly_protocol::layout::{IN_PLACE_BYTES_MAX, IN_PLACE_DIR, in_place};
use mayfly_staging::{InstancePaths, Location};

use crate::ui::units;
use crate::ui::view_options::ViewOptions;

/// Slurm fails a job whose prolog takes long.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);

/// A transfer for each view that has no PATH, unless the one around it is of the same kind.
pub(super) fn plan(
    views: &ViewOptions,
    base: &Path,
    mount: &Path,
) -> Result<Vec<(Verb, Transfer)>> {
    let mut asked = Vec::new();
    for (verb, views) in
        [(Verb::AttachDataset, &views.datasets), (Verb::AttachBuffer, &views.buffers)]
    {
        for view in views.iter().filter(|view| view.path.is_none()) {
            asked.push((resolve(Location::parse(&view.source, base)?, mount)?, verb));
        }
    }
    asked.sort_by(|one, other| one.0.cmp(&other.0));
    let mut planned: Vec<(PathBuf, Verb)> = Vec::new();
    for (real, verb) in asked {
        let shown = real.display();
        let mut around = planned.iter().rev().filter(|(outer, _)| real.starts_with(outer));
        match around.next() {
            Some((_, outer)) if *outer == verb => continue,
            Some((outer, _)) if *outer == real => {
                bail!("{shown} cannot be both a --dataset and a --buffer")
            }
            _ => {}
        }
        if let Some((outer, _)) = around.find(|(_, outer)| *outer == verb && verb.goes_out()) {
            bail!(
                "the buffer {shown} lies in a dataset that lies in the buffer {}; leave one of the three out",
                outer.display()
            );
        }
        planned.push((real, verb));
    }
    let bytes: usize = planned.iter().map(|(real, _)| real.as_os_str().len() + 1).sum();
    ensure!(
        bytes <= IN_PLACE_BYTES_MAX,
        "there are too many folders to serve in place; name one above them"
    );
    // A buffer must have its own directories before a dataset is put into one, and a dataset
    // covers all that lies below it.
    planned.sort_by(|one, other| (!one.1.goes_out(), &other.0).cmp(&(!other.1.goes_out(), &one.0)));
    let transfer = |(real, verb): (PathBuf, Verb)| {
        let path = [IN_PLACE_DIR.as_bytes(), real.as_os_str().as_bytes()].concat();
        (verb, Transfer { path, location: Location::Path(real.into()) })
    };
    Ok(planned.into_iter().map(transfer).collect())
}

fn resolve(source: Location, mount: &Path) -> Result<PathBuf> {
    let shown = source.to_string();
    ensure!(
        source.path().is_some(),
        "{shown} has no path of its own here; give a PATH in the mount after it"
    );
    let paths = InstancePaths { mounts: vec![mount.to_owned()], ..InstancePaths::default() };
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(paths.check_outside(&source)));
    let real = receiver.recv_timeout(RESOLVE_TIMEOUT).with_context(|| {
        format!(
            "the file system of {shown} has not answered in {}",
            units::duration(RESOLVE_TIMEOUT)
        )
    })??;
    let real = real.path().context("it is no path")?;
    // The task prolog exports a variable on one line.
    ensure!(
        !real.as_os_str().as_bytes().contains(&b'\n'),
        "{real:?} has a line break in it; give a PATH after it"
    );
    Ok(real.to_owned())
}

/// The real path of what is served in place at this path of the mount.
pub(crate) fn real_path(path: &[u8]) -> Option<&Path> {
    in_place(path).map(|real| Path::new(OsStr::from_bytes(real)))
}

/// The value that tells the shim of these paths.
pub(super) fn variable<'a>(real_paths: impl Iterator<Item = &'a Path>) -> OsString {
    OsString::from_vec(Vec::from_iter(real_paths.map(|it| it.as_os_str().as_bytes())).join(&b'/'))
}
