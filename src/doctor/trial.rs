//! Checks of the two fronts. Only a real job shows whether this glibc can be patched, whether a
//! security module allows that, and whether a container lets FUSE be mounted.

use std::process::Stdio;

use super::finding::Finding;
use super::finding::Level::{Problem, Warning};
use crate::host::{process, shim};
use crate::instance::Spec;
use crate::ui::options::Access;

/// Writes and reads a file with nothing but the shell, and so with nothing but glibc.
const SCRIPT: &str =
    r#"echo ok > "$MAYFLY_MOUNT/trial" && read -r word < "$MAYFLY_MOUNT/trial" && [ $word = ok ]"#;
/// How the shim's trace begins a line, and how it names a site that it has had to leave.
const TRACED: &str = "mayfly[";
const UNPATCHED: &str = "cannot be patched";

/// Without `can_start`, no job is tried.
pub(super) fn fronts(spec: &Spec, can_start: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if spec.shim.is_some() && can_start {
        findings.push(preload(spec));
    }
    if spec.access != Access::Preload {
        findings.extend(fuse(spec, can_start));
    }
    findings
}

fn preload(spec: &Spec) -> Finding {
    let trace = match run(spec, "preload") {
        Ok(trace) => trace,
        Err(why) => {
            let remedy = "it needs Linux 4.14, /proc and glibc 2.28; else use --access fuse";
            return Problem.of("shim", format!("a trial job has failed: {why}"), remedy);
        }
    };
    let remedy = "let programs change their code (SELinux: execmod), or use --access fuse";
    match trace.iter().find(|line| line.contains(UNPATCHED)) {
        Some(line) => Problem.of("shim", line.split_once("]: ").map_or(&**line, |it| it.1), remedy),
        None if trace.is_empty() => Problem.of("shim", "this glibc was not patched", remedy),
        None => Finding::ok("shim", "this glibc can be patched: a trial job wrote and read a file"),
    }
}

fn fuse(spec: &Spec, can_start: bool) -> Option<Finding> {
    let tried = match mayfly_daemon::process::fuse_available() {
        Ok(()) if !can_start => return None,
        Ok(()) => run(spec, "fuse"),
        Err(why) => Err(why),
    };
    let Err(why) = tried else {
        return Some(Finding::ok("fuse", "FUSE can be mounted: a trial job wrote and read a file"));
    };
    let remedy = "have an admin install fuse3 and open /dev/fuse to you (--allow-other also needs \
        user_allow_other in /etc/fuse.conf), or use --access preload, which serves all but static \
        and Go programs";
    let level = if spec.needs_fuse() { Problem } else { Warning };
    Some(level.of("fuse", format!("FUSE cannot be mounted: {why}"), remedy))
}

/// Runs a job on one daemon. Returns the shim's trace, or else what was said of the failure.
fn run(spec: &Spec, access: &str) -> Result<Vec<String>, String> {
    let mut job = process::myself("run");
    job.args(["--name", &spec.name, "--access", access, "--no-summary", "--log", "/dev/null"]);
    job.args((spec.allow_other && access == "fuse").then_some("--allow-other"));
    job.arg("--scratch").arg(&spec.scratch).args(["--", "/bin/sh", "-c", SCRIPT]);
    shim::detach(&mut job).env_remove("SLURM_JOB_ID").env("MAYFLY_TRACE", "1");
    let output = job.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    let said = String::from_utf8_lossy(&output.stderr);
    let (trace, rest): (Vec<_>, Vec<_>) =
        said.lines().map(str::to_owned).partition(|line| line.starts_with(TRACED));
    match rest.first() {
        _ if output.status.success() => Ok(trace),
        Some(line) => Err(line.trim_start_matches("mayfly: ").to_owned()),
        None => Err(output.status.to_string()),
    }
}
