//! Checks of Slurm's settings, and of the directory that `mayfly slurm init` has written.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::finding::Finding;
use super::finding::Level::{Problem, Warning};
use super::program;
use crate::slurm::config::Config;
use crate::slurm::install::HOOKS;
use crate::slurm::site::{KEY_BYTES, KEY_FILE, SETTINGS_FILE, Site};

const USUAL_DIR: &str = "/etc/mayfly";

/// Also returns the site's scratch, if the hooks are set up.
pub(super) fn examine(named: Option<PathBuf>) -> (Vec<Finding>, Vec<PathBuf>) {
    let config = Config::load();
    let of_prolog = config.as_ref().and_then(Config::prolog).and_then(Path::parent);
    let mut usual = of_prolog.into_iter().chain([Path::new(USUAL_DIR)]);
    let dir = named.as_deref().or_else(|| usual.find(|it| it.join(SETTINGS_FILE).exists()));

    let mut findings = Vec::new();
    for found in config.iter().flat_map(Config::obstacles) {
        let level = if found.fatal && dir.is_some() { Problem } else { Warning };
        let scope = if dir.is_some() { "" } else { "for the hooks, not `mayfly run`: " };
        findings.push(level.of_message("slurm", format!("{scope}{}", found.text), ""));
    }
    if findings.is_empty() {
        findings.push(match config {
            Some(_) => Finding::ok("slurm", "PrologFlags in slurm.conf suits the hooks"),
            None => Finding::ok("slurm", "there is no slurm.conf here to check"),
        });
    }
    let Some(dir) = dir else { return (findings, Vec::new()) };
    let site = Site::load(dir);
    findings.push(match &site {
        Ok(_) => Finding::ok("site", format!("{} is sound", dir.join(SETTINGS_FILE).display())),
        Err(error) => Problem.of_message("site", error, "correct it, or run `mayfly slurm init`"),
    });
    let traps =
        config.iter().zip(&site).flat_map(|(config, site)| config.traps(site.epilog_time()));
    findings.extend(traps.map(|trap| Warning.of_message("slurm", trap, "")));
    findings.extend(HOOKS.iter().filter_map(|(name, _)| hook(&dir.join(name))));
    findings.push(key(&dir.join(KEY_FILE)));
    (findings, site.map(|site| site.scratch).unwrap_or_default())
}

/// A prolog or epilog that cannot be run drains its node.
fn hook(path: &Path) -> Option<Finding> {
    let check = || {
        let script = std::fs::read(path)?;
        ensure!(program::interpreter(&script)?.is_some(), "it has no #! line");
        ensure!(path.metadata()?.mode() & 0o100 != 0, "it is not executable; give it mode 755");
        Ok(())
    };
    let error = check().with_context(|| path.display().to_string()).err()?;
    Some(Problem.of_message("hooks", error, "write it anew with `mayfly slurm init`"))
}

/// Judges the key without reading it, which an ordinary user cannot.
fn key(path: &Path) -> Finding {
    const RENEW: &str = "remove it, run `mayfly slurm init` as root, and copy it to every node";
    let problem =
        |text: &str| Problem.of("key", format!("the site key {} {text}", path.display()), RENEW);
    match path.metadata() {
        Err(error) => problem(&format!("cannot be found: {error}")),
        Ok(metadata) if metadata.mode() & 0o077 != 0 => problem(&format!(
            "has mode {:o}, not 600, so others may know it",
            metadata.mode() & 0o777
        )),
        Ok(metadata) if metadata.uid() != 0 => problem("does not belong to root"),
        Ok(metadata) if metadata.len() < KEY_BYTES as u64 => problem("is too short"),
        Ok(_) => Finding::ok("key", format!("only root can read {}", path.display())),
    }
}
