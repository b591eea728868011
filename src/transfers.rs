//! What an instance copies in at its start and out at its end, and the running of those copies.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Request, Transfer, Verb};
use mayfly_daemon::staging::{self, Location, Options, Outcome};
use serde::{Deserialize, Serialize};

use crate::instance::Instance;
use crate::options::{S3Options, StagingOptions};
use crate::progress::Meter;
use crate::{program, storage, units};

/// Says whether to go on with a copy; an error cancels it.
pub(crate) type Check<'a> = &'a mut dyn FnMut() -> Result<()>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Transfers {
    /// In the order in which they run.
    list: Vec<(Verb, Transfer)>,
    options: Options,
}

/// How one copy out has ended.
pub(crate) struct Delivery {
    pub(crate) transfer: Transfer,
    pub(crate) outcome: Outcome,
    /// There was nothing at its PATH.
    pub(crate) absent: bool,
}

impl Transfers {
    /// Relative paths outside start at `base`.
    pub(crate) fn new(staging: &StagingOptions, base: &Path, mount: &Path) -> Result<Transfers> {
        let mut transfers = Transfers::empty(&staging.s3, staging.manifest.as_deref(), base);
        transfers.options.drain_deletes = staging.drain_deletes;
        for (verb, words) in [
            (Verb::StageIn, &staging.stage_in),
            (Verb::AttachDataset, &staging.dataset),
            (Verb::StartDrain, &staging.drain),
            (Verb::StageOut, &staging.stage_out),
        ] {
            for pair in words.as_chunks().0 {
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

    /// Whether anything is to be copied out at the end.
    pub(crate) fn has_way_out(&self) -> bool {
        self.list.iter().any(|(verb, _)| goes_out(*verb))
    }

    /// Adds a transfer from the two words that the user gave for it, the origin first.
    pub(crate) fn add(
        &mut self,
        verb: Verb,
        [from, to]: &[OsString; 2],
        base: &Path,
        mounts: &[&Path],
    ) -> Result<()> {
        let (path, location) = if goes_out(verb) { (from, to) } else { (to, from) };
        let transfer =
            Transfer { path: path_in(mounts, path)?, location: Location::parse(location, base)? };
        let manifest = self.options.manifest.as_ref().map(Path::new);
        for outside in transfer.location.path().into_iter().chain(manifest) {
            let real = storage::resolve(outside);
            ensure!(
                !mounts.iter().any(|mount| real.starts_with(mount)),
                "{} is inside the mount, and must be outside it; the order is SOURCE PATH, and \
                 PATH DEST",
                outside.display()
            );
        }
        self.list.push((verb, transfer));
        Ok(())
    }

    /// Refuses a source that cannot be read or a destination that cannot be written.
    pub(crate) fn check(&self) -> Result<()> {
        self.list.iter().try_for_each(|(verb, transfer)| match goes_out(*verb) {
            true => staging::check_destination(&transfer.location, &self.options),
            false => staging::check_source(&transfer.location, &self.options),
        })
    }

    /// Stages in, attaches datasets and starts drains. It stops at the first that fails.
    pub(crate) fn bring_in(&self, instance: &Instance, check: Check) -> Result<()> {
        for (verb, transfer) in self.list.iter().filter(|(verb, _)| *verb != Verb::StageOut) {
            let outcome = self.run(instance, *verb, transfer, check)?;
            if !outcome.is_complete() {
                bail!(complaint(*verb, transfer, &outcome));
            }
        }
        Ok(())
    }

    /// Stages out and finishes drains. One that fails does not stop the others.
    ///
    /// With `for_good` false the job goes on, and so must its drains.
    pub(crate) fn take_out(
        &self,
        instance: &Instance,
        for_good: bool,
        check: Check,
    ) -> Result<Vec<Delivery>> {
        let mut deliveries = Vec::new();
        for (verb, transfer) in self.list.iter().filter(|(verb, _)| goes_out(*verb)) {
            let absent = instance.ask(&Request::IsAbsent { path: transfer.path.clone() });
            let absent = absent.unwrap_or(false) && *verb == Verb::StageOut;
            let outcome = match verb {
                _ if absent => Ok(Outcome::refused("there is no such file or folder in the mount")),
                Verb::StageOut => self.run(instance, Verb::StageOut, transfer, check),
                _ if for_good => self.run(instance, Verb::FinishDrain, transfer, check),
                _ => instance.ask(&Request::WaitForDrains),
            };
            let outcome = match outcome {
                Err(error) if error.is::<crate::signals::Interrupted>() => return Err(error),
                outcome => outcome.unwrap_or_else(Outcome::refused),
            };
            deliveries.push(Delivery { transfer: transfer.clone(), outcome, absent });
        }
        Ok(deliveries)
    }

    fn run(
        &self,
        instance: &Instance,
        verb: Verb,
        transfer: &Transfer,
        check: Check,
    ) -> Result<Outcome> {
        let manifest = self.options.manifest.clone().filter(|_| verb == Verb::StageOut);
        let options = Options { manifest, ..self.options.clone() };
        let request = Request::Transfer { verb, transfer: transfer.clone(), options };
        let title = title(verb, transfer);
        let mut meter = Meter::new(&title, check);
        let outcome: Outcome =
            instance.follow(&request, &mut meter).with_context(|| title.clone())?;
        let elapsed = units::duration(meter.finish());
        if outcome.is_complete() && !matches!(verb, Verb::AttachDataset | Verb::StartDrain) {
            program::say(format_args!("{title}: {} in {elapsed}", summary(&outcome)));
        }
        Ok(outcome)
    }
}

fn goes_out(verb: Verb) -> bool {
    !matches!(verb, Verb::StageIn | Verb::AttachDataset)
}

/// Reads a PATH, which is relative to the mount or absolute inside it.
fn path_in(mounts: &[&Path], text: &OsStr) -> Result<Vec<u8>> {
    let shown = text.display();
    let mount = mounts[0].display();
    let leaves = || format!("the PATH {shown} leaves the mount {mount}; give a path inside it");
    ensure!(!text.is_empty(), "a PATH cannot be empty; the whole mount is \".\"");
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

/// A path in the mount, for people.
pub(crate) fn shown(path: &[u8]) -> String {
    staging::printable(path)
}

fn title(verb: Verb, Transfer { path, location }: &Transfer) -> String {
    let path = shown(path);
    match verb {
        Verb::StageIn => format!("stage-in {location} -> {path}"),
        Verb::AttachDataset => format!("dataset {location} -> {path}"),
        Verb::StageOut => format!("stage-out {path} -> {location}"),
        Verb::StartDrain | Verb::FinishDrain => format!("drain {path} -> {location}"),
    }
}

fn summary(outcome: &Outcome) -> String {
    let copied = outcome.copied;
    let mut text = format!("{}, {}", units::count(copied.files, "file"), units::size(copied.bytes));
    if outcome.unchanged.files > 0 {
        let _ = write!(text, " ({} there already)", outcome.unchanged.files);
    }
    if outcome.skipped > 0 {
        let _ = write!(text, " (left out: {} sockets, FIFOs or devices)", outcome.skipped);
    }
    text
}

fn complaint(verb: Verb, transfer: &Transfer, outcome: &Outcome) -> String {
    format!("{} failed: {}", title(verb, transfer), shortfall(outcome))
}

/// Says what an incomplete transfer lacks, one path a line.
pub(crate) fn shortfall(outcome: &Outcome) -> String {
    let missing = (outcome.failed > 0).then(|| format!("{} missing:", outcome.failed));
    let mut text = outcome.error.iter().cloned().chain(missing).collect::<Vec<_>>().join("; ");
    for failure in &outcome.failures {
        let _ = write!(text, "\n  {}: {}", failure.path, failure.reason);
    }
    if let more @ 1.. = outcome.failed.saturating_sub(outcome.failures.len() as u64) {
        let _ = write!(text, "\n  and {more} more, which the log lists");
    }
    text
}

/// Fails with all that is missing, unless every delivery is complete.
pub(crate) fn verdict<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> Result<()> {
    let failed = deliveries.into_iter().filter(|delivery| !delivery.outcome.is_complete());
    let complaints: Vec<_> =
        failed.map(|it| complaint(Verb::StageOut, &it.transfer, &it.outcome)).collect();
    ensure!(complaints.is_empty(), complaints.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> Option<String> {
        let path = path_in(&[Path::new("/no/mount")], text.as_ref()).ok()?;
        String::from_utf8(path).ok()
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
