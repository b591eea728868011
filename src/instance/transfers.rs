//! What an instance copies in at its start and out at its end.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Transfer, Verb};
use mayfly_staging::{InstancePaths, Location, Options, Unreachable, shown};
use serde::{Deserialize, Serialize};

use super::in_place;
use crate::host::storage;
use crate::ui::options::{S3Options, StagingOptions};
use crate::ui::output;
use crate::ui::view_options::View;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Transfers {
    /// In the order in which they run.
    list: Vec<(Verb, Transfer)>,
    options: Options,
}

impl Transfers {
    /// Relative paths outside start at `base`.
    pub(crate) fn new(staging: &StagingOptions, base: &Path, mount: &Path) -> Result<Transfers> {
        let mut transfers = Transfers::empty(&staging.s3, staging.manifest.as_deref(), base);
        transfers.options.drain_deletes = staging.drain_deletes;
        let pairs = |words: &[OsString]| words.as_chunks().0.to_vec();
        let with_paths = |views: &[View]| {
            Vec::from_iter(
                views.iter().filter_map(|it| Some([it.source.clone(), it.path.clone()?])),
            )
        };
        transfers.list = in_place::plan(&staging.views, base, mount)?;
        for (verb, pairs) in [
            (Verb::AttachBuffer, with_paths(&staging.views.buffers)),
            (Verb::StageIn, pairs(&staging.stage_in)),
            (Verb::Unpack, pairs(&staging.unpack)),
            (Verb::AttachDataset, with_paths(&staging.views.datasets)),
            (Verb::StartDrain, pairs(&staging.drain)),
            (Verb::StageOut, pairs(&staging.stage_out)),
        ] {
            for pair in &pairs {
                transfers.add(verb, pair, base, &[mount])?;
            }
        }
        ensure!(
            staging.manifest.is_none() || staging.stage_out.len() == 2,
            "--manifest describes one destination, so it goes with one --stage-out; run `mayfly \
             stage-out --manifest` for the others"
        );
        Ok(transfers)
    }

    pub(crate) fn empty(s3: &S3Options, manifest: Option<&Path>, base: &Path) -> Transfers {
        let options = Options {
            environment: Options::capture_environment(),
            credentials_file: s3.s3_credentials.as_ref().map(|file| base.join(file).into()),
            instance_credentials: s3.s3_instance_credentials,
            manifest: manifest.map(|file| base.join(file).into()),
            drain_deletes: false,
            timeout: None,
        };
        Transfers { list: Vec::new(), options }
    }

    /// Takes over the S3 options that the instance was started with, unless there are others.
    pub(crate) fn inherit_s3(&mut self, started: &Transfers) {
        let options = &mut self.options;
        let has_keys = options.environment.iter().any(|(name, _)| name == "AWS_ACCESS_KEY_ID");
        if options.credentials_file.is_none() && !has_keys {
            options.credentials_file.clone_from(&started.options.credentials_file);
            options.instance_credentials |= started.options.instance_credentials;
        }
    }

    /// Adds S3 settings that this process's variables leave open. Any endpoint of its own wins.
    pub(crate) fn default_to(&mut self, settings: &[(String, String)]) {
        let environment = &mut self.options.environment;
        let subject =
            |name: &str| name.replace("_DEFAULT", "").replace("_URL", "").replace("_S3", "");
        let given: Vec<_> = environment.iter().map(|(name, _)| subject(name)).collect();
        environment.extend(settings.iter().filter(|it| !given.contains(&subject(&it.0))).cloned());
    }

    /// Sets how long a copy out waits for a destination that is down or full.
    pub(crate) fn set_timeout(&mut self, timeout: Duration) {
        self.options.timeout = Some(timeout);
    }

    /// Whether anything is to be copied out at the end.
    pub(crate) fn has_copy_out(&self) -> bool {
        self.at_end().next().is_some()
    }

    /// Adds a transfer from the two words that the user gave for it, the origin first.
    ///
    /// It looks at nothing outside, which may hang: Slurm fails a job whose prolog takes long.
    pub(crate) fn add(
        &mut self,
        verb: Verb,
        [from, to]: &[OsString; 2],
        base: &Path,
        mounts: &[&Path],
    ) -> Result<()> {
        let is_path_first = verb.goes_out() && verb != Verb::AttachBuffer;
        let (word, location) = if is_path_first { (from, to) } else { (to, from) };
        let path = path_in(mounts, word)?;
        ensure!(
            is_path_first || in_place::real_path(&path).is_none(),
            "the PATH {} is kept for what is served in place; choose another",
            word.display()
        );
        let transfer = Transfer { path, location: for_daemons(Location::parse(location, base)?) };
        self.list.push((verb, transfer));
        Ok(())
    }

    /// For a rescue: writes back a buffer that the job has had at `path`.
    pub(crate) fn add_kept_buffer(&mut self, path: &OsStr, source: Location) {
        self.list.push((
            Verb::AttachBuffer,
            Transfer { path: path.as_bytes().into(), location: source },
        ));
    }

    /// The real path of each dataset and buffer that is served in place.
    pub(crate) fn in_place(&self) -> impl Iterator<Item = &Path> {
        let views =
            self.list.iter().filter(|it| matches!(it.0, Verb::AttachDataset | Verb::AttachBuffer));
        views.filter_map(|(_, view)| in_place::real_path(&view.path))
    }

    /// What is done at the start: all but the stage-outs.
    pub(super) fn at_start(&self) -> impl Iterator<Item = &(Verb, Transfer)> {
        self.list.iter().filter(|(verb, _)| *verb != Verb::StageOut)
    }

    /// What is done at the end: the last round of buffers and drains, and stage-outs.
    pub(crate) fn at_end(&self) -> impl Iterator<Item = &(Verb, Transfer)> {
        self.list.iter().filter(|(verb, _)| verb.goes_out())
    }

    /// The options for one of the transfers. Only a stage-out has a manifest.
    pub(super) fn options_for(&self, verb: Verb) -> Options {
        let manifest = self.options.manifest.clone().filter(|_| verb == Verb::StageOut);
        let mut options = Options { manifest, ..self.options.clone() };
        options.renew_keys(Options::capture_environment());
        options
    }

    /// Each buffer, drain and stage-out: its PATH, and its destination.
    pub(crate) fn exports(&self) -> Vec<(Vec<u8>, Location)> {
        self.at_end().map(pair).collect()
    }

    /// Each dataset: its PATH, and its source.
    pub(crate) fn datasets(&self) -> Vec<(Vec<u8>, Location)> {
        self.list.iter().filter(|(verb, _)| *verb == Verb::AttachDataset).map(pair).collect()
    }

    /// Refuses a source that cannot be read, a destination that cannot be written or would not
    /// outlive the job, and two copies to one place.
    pub(crate) fn check(&self, paths: &InstancePaths) -> Result<()> {
        let manifest = self.options.manifest.clone().map(Location::Path);
        let manifest = manifest.map(|manifest| paths.check_outside(&manifest)).transpose()?;
        let mut taken: Vec<(Location, &[u8])> = Vec::new();
        for (verb, Transfer { path, location }) in &self.list {
            let mounts = InstancePaths { mounts: paths.mounts.clone(), ..InstancePaths::default() };
            if let Err(error) = mounts.check_outside(location) {
                bail!("{error:#}; the order is SOURCE PATH, and PATH DEST");
            }
            let real = paths.check_outside(location)?;
            if !verb.goes_out() {
                mayfly_staging::check_source(location, &self.options)?;
                continue;
            }
            ensure!(
                *verb != Verb::AttachBuffer || !real.path().is_some_and(Path::is_file),
                "the buffer {location} is a file; name the folder that it is in"
            );
            ensure!(manifest.as_ref() != Some(&real), "the manifest would replace {location}");
            // Directories may be merged. A file that both have is found when they are copied.
            let rival = taken.iter().find(|(place, other)| *place == real && other != path);
            if let Some((_, other)) = rival.filter(|_| !is_dir(&real)) {
                bail!(
                    "{} and {} both go to {location}, where one would replace the other; give \
                     each a destination of its own",
                    shown(other),
                    shown(path)
                );
            }
            ensure!(
                !(self.is_known_dir(path) && real.path().is_some_and(Path::is_file)),
                "{} is a folder, and its destination {location} is a file",
                shown(path)
            );
            mayfly_staging::check_destination(location, &self.options)?;
            taken.push((real, path));
        }
        Ok(())
    }

    /// As [`Transfers::check`] while the job runs, when a stage-out waits for S3 to come back.
    pub(crate) fn check_on_request(&self, paths: &InstancePaths) -> Result<()> {
        match self.check(paths) {
            Err(error) if self.has_copy_out() && error.is::<Unreachable>() => {
                output::say(format_args!("{error:#}; waiting for it"));
                Ok(())
            }
            checked => checked,
        }
    }

    /// Whether `path` is sure to be a directory in the mount.
    fn is_known_dir(&self, path: &[u8]) -> bool {
        let as_path = |path| Path::new(OsStr::from_bytes(path));
        let mut incoming = self.list.iter().filter(|(verb, _)| !verb.goes_out());
        path.is_empty()
            || incoming.any(|(_, source)| match source.path == path {
                true => is_dir(&source.location),
                false => as_path(&source.path).starts_with(as_path(path)),
            })
    }
}

/// Resolves a path that leads elsewhere in a daemon: through this process, or out of the mount.
fn for_daemons(location: Location) -> Location {
    let is_personal = |path: &&Path| {
        ["/proc", "/dev/fd"].iter().any(|top| path.starts_with(top))
            || path.components().any(|component| component == Component::ParentDir)
    };
    // A link that dangles now may lead into the instance, and is left for the checks to follow.
    let is_whole = |path: &&Path| path.ancestors().all(|it| it.exists() || !it.is_symlink());
    let resolved = location.path().filter(is_personal).filter(is_whole).map(storage::resolve);
    resolved.map_or(location, |path| Location::Path(path.into()))
}

fn pair((_, transfer): &(Verb, Transfer)) -> (Vec<u8>, Location) {
    (transfer.path.clone(), transfer.location.clone())
}

fn is_dir(location: &Location) -> bool {
    match location {
        Location::Path(path) => Path::new(path).is_dir(),
        Location::S3 { key, .. } => key.is_empty(),
    }
}

/// Reads a PATH, which is relative to the mount or absolute inside it.
fn path_in(mounts: &[&Path], text: &OsStr) -> Result<Vec<u8>> {
    let shown = text.display();
    let mount = mounts[0].display();
    let leaves = || format!("the PATH {shown} leaves the mount {mount}; give a path inside it");
    ensure!(!text.is_empty(), "a PATH cannot be empty; the whole mount is \".\"");
    ensure!(
        !Location::resembles_s3(text),
        "{shown} stands where a PATH in the mount belongs; the order is SOURCE PATH, and PATH DEST"
    );
    let mut rest = Path::new(text);
    if rest.is_absolute() {
        // The user may spell the mount with links in it. Below it, nothing is looked up here.
        let mut above: Vec<_> = rest.ancestors().collect();
        above.reverse();
        let top = above.into_iter().find(|top| mounts.contains(&storage::resolve(top).as_path()));
        rest = rest.strip_prefix(top.with_context(leaves)?)?;
    }
    let mut path = PathBuf::new();
    for component in rest.components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => ensure!(path.pop(), leaves()),
            _ => {}
        }
    }
    Ok(path.as_os_str().as_bytes().to_vec())
}

/// What a transfer is called, wherever it is shown.
pub(crate) fn title(verb: Verb, path: &str, location: impl Display) -> String {
    let is_in_place = path == location.to_string();
    match verb {
        Verb::StageIn => format!("stage-in {location} -> {path}"),
        Verb::Unpack => format!("unpack {location} -> {path}"),
        Verb::AttachDataset if is_in_place => format!("dataset {path}"),
        Verb::AttachDataset => format!("dataset {location} -> {path}"),
        Verb::AttachBuffer | Verb::FinishBuffer | Verb::StartDrain | Verb::FinishDrain
            if is_in_place =>
        {
            format!("buffer {path}")
        }
        Verb::AttachBuffer | Verb::FinishBuffer => format!("buffer {path} -> {location}"),
        Verb::StageOut => format!("stage-out {path} -> {location}"),
        Verb::StartDrain | Verb::FinishDrain => format!("drain {path} -> {location}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> Option<String> {
        let path = path_in(&[Path::new("/no/mount")], text.as_ref()).ok()?;
        String::from_utf8(path).ok()
    }

    #[test]
    fn a_rescuers_s3_settings_win_over_the_jobs() {
        let pairs = |all: &[(&str, &str)]| -> Vec<(String, String)> {
            all.iter().map(|&(name, value)| (name.into(), value.into())).collect()
        };
        let mut transfers = Transfers::default();
        transfers.options.environment = pairs(&[("AWS_ENDPOINT_URL", "mine")]);
        transfers.default_to(&pairs(&[("AWS_ENDPOINT_URL_S3", "job"), ("AWS_REGION", "mars")]));
        let expected = pairs(&[("AWS_ENDPOINT_URL", "mine"), ("AWS_REGION", "mars")]);
        assert_eq!(transfers.options.environment, expected);
    }

    #[test]
    fn a_path_is_relative_to_the_mount_or_absolute_inside_it() {
        for text in ["a/b", "./a//b/", "a/c/../b", "/no/mount/a/b", "/no/../no/mount/./a/b/."] {
            assert_eq!(path(text).as_deref(), Some("a/b"), "{text}");
        }
        for text in [".", "a/..", "/no/mount", "/no/mount/"] {
            assert_eq!(path(text).as_deref(), Some(""), "{text}");
        }
        for text in ["", "..", "a/../../b", "/", "/no", "/no/mountain", "/no/mount/../a"] {
            assert_eq!(path(text), None, "{text}");
        }
    }
}
