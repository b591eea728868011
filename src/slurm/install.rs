//! `mayfly slurm init`: writes a site's directory. What an admin has changed there stays.

use std::fs;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};

use super::config::Config;
use super::site;
use super::site::{KEY_BYTES, KEY_FILE, SETTINGS_FILE, Site};
use crate::host::{random, storage};
use crate::ui::output;

const SETTINGS: &str = include_str!("../../slurm/site.toml");
pub(crate) const HOOKS: [(&str, &str); 3] = [
    ("prolog", include_str!("../../slurm/prolog")),
    ("epilog", include_str!("../../slurm/epilog")),
    ("task-prolog", include_str!("../../slurm/task-prolog")),
];

/// Writes the site's directory, and prints the lines for slurm.conf.
pub(crate) fn run(dir: &Path, scratch: &[PathBuf]) -> Result<()> {
    // Users must be able to run the task prolog, whatever root's umask is.
    umask(Mode::from_bits_truncate(0o022));
    let dir = storage::resolve(&std::path::absolute(dir)?);
    let scratch = scratch.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    let settings = dir.join(SETTINGS_FILE);
    ensure!(
        !scratch.is_empty() || settings.exists(),
        "name the nodes' local storage with --scratch"
    );
    let shown = dir.display();
    let created = fs::DirBuilder::new().recursive(true).mode(0o755).create(&dir);
    created.with_context(|| format!("cannot create {shown}"))?;

    if !scratch.is_empty() {
        let line = format!("scratch = {}", setting(&scratch)?);
        create(&settings, set_line(SETTINGS, "scratch = ", &line).as_bytes(), 0o644)?;
    }
    create(&dir.join(KEY_FILE), &random::bytes::<KEY_BYTES>()?, 0o600)?;
    for (name, template) in HOOKS {
        write_hook(&dir, name, template)?;
    }

    let site = Site::load(&dir)?;
    site::read_key(&dir)?;
    if !scratch.is_empty() && scratch != site.scratch {
        let (settings, kept) = (
            settings.display(),
            Vec::from_iter(site.scratch.iter().map(|it| it.to_string_lossy())).join(", "),
        );
        output::say(format_args!("scratch stays {kept}; to change it, edit {settings}"));
    }
    for obstacle in Config::load().iter().flat_map(Config::obstacles) {
        output::say(obstacle.text);
    }
    Config::load().iter().flat_map(|config| config.traps(site.epilog_time())).for_each(output::say);
    Ok(output::print(format!(
        "# Add these lines to slurm.conf, and copy {shown} to every node.\n\
             # If you have hooks already, call these from yours.\n\
             Prolog={shown}/prolog\nEpilog={shown}/epilog\nTaskProlog={shown}/task-prolog\n\
             PrologFlags=Alloc,DeferBatch\n\
             # For `sbatch -C {0}`, add {0} to the Features of each NodeName line.\n",
        site.feature
    ))?)
}

fn setting(scratch: &[PathBuf]) -> Result<toml::Value> {
    let texts: Option<Vec<_>> = scratch.iter().map(|path| path.to_str()).collect();
    let texts = texts.context("the path of --scratch is not UTF-8")?;
    Ok(if let [only] = texts[..] { only.into() } else { texts.into() })
}

/// Writes a file, unless it exists.
fn create(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    match File::options().write(true).create_new(true).mode(mode).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        file => file
            .and_then(|mut file| file.write_all(content))
            .with_context(|| format!("cannot write {}", path.display())),
    }
}

/// Writes a hook, or else brings only the two paths in the existing one up to date.
fn write_hook(dir: &Path, name: &str, template: &str) -> Result<()> {
    let path = dir.join(name);
    create(&path, template.as_bytes(), 0o755)?;
    let old =
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        old.lines().any(|line| line.starts_with("mayfly=")),
        "{} is not Mayfly's; choose another folder, and call Mayfly's hooks from yours",
        path.display()
    );
    let mut new = old.clone();
    for (start, value) in [("mayfly=", std::env::current_exe()?.as_path()), ("site=", dir)] {
        let value = String::from_utf8(output::quote(value.as_os_str().as_bytes()))?;
        new = set_line(&new, start, &format!("{start}{value}"));
    }
    if new != old {
        // A job may be running the old one.
        let temporary = path.with_extension("new");
        fs::copy(&path, &temporary)?;
        fs::write(&temporary, new)?;
        fs::rename(&temporary, &path)?;
    }
    Ok(())
}

fn set_line(text: &str, start: &str, line: &str) -> String {
    text.lines().flat_map(|old| [if old.starts_with(start) { line } else { old }, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_that_the_template_shows_are_the_defaults() {
        let examples =
            ["#deadline", "#capacity", "#interface", "#groups", "#source_rate", "#squeue"];
        let active: String = (SETTINGS.lines())
            .filter(|line| !examples.iter().any(|example| line.starts_with(example)))
            .map(|line| {
                line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line)
            })
            .flat_map(|line| [line, "\n"])
            .collect();
        assert!(active.contains("\nports = "));
        assert_eq!(
            Site::parse(active.as_bytes()).unwrap(),
            Site { scratch: vec!["/nvme".into()], ..Site::default() }
        );
    }
}
