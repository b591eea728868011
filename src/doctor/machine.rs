//! Checks of the machine: its limits, and the directories that a spec would use.

use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::finding::Finding;
use super::finding::Level::{Problem, Warning};
use crate::host::storage;
use crate::instance::{Role, Spec};
use crate::ui::units;

/// A daemon has a descriptor for each program on its node, and two for each peer in use.
const OPEN_FILES_MIN: u64 = 1024;
const OPEN_FILES_AMPLE: u64 = 4096;
const THREADS_AMPLE: u64 = 512;
const SCRATCH_AMPLE_BYTES: u64 = 1 << 30;
/// A daemon's stream buffers and tables, and the write buffers of a few programs.
const SHARED_MEMORY_AMPLE_BYTES: u64 = 128 << 20;

pub(super) fn limits() -> Vec<Finding> {
    let limit = |resource| getrlimit(resource).unwrap_or((RLIM_INFINITY, RLIM_INFINITY));
    let raise = |flag| format!("raise `ulimit {flag}`, in /etc/security/limits.conf or for slurmd");
    let mut findings = Vec::new();
    let (_, files) = limit(Resource::RLIMIT_NOFILE);
    if files < OPEN_FILES_AMPLE {
        let level = if files < OPEN_FILES_MIN { Problem } else { Warning };
        let text = format!("a process may have only {files} open files, not {OPEN_FILES_AMPLE}");
        findings.push(level.of("limits", text, raise("-Hn")));
    }
    if let (threads @ ..THREADS_AMPLE, _) = limit(Resource::RLIMIT_NPROC) {
        let text = format!("you may have only {threads} processes and threads");
        findings.push(Warning.of("limits", text, raise("-u")));
    }
    for (resource, what, flag) in
        [(Resource::RLIMIT_FSIZE, "a file", "-f"), (Resource::RLIMIT_AS, "an address space", "-v")]
    {
        let (bytes, _) = limit(resource);
        if bytes != RLIM_INFINITY {
            let text = format!("{what} may have only {}, a daemon's too", units::size(bytes));
            findings.push(Warning.of("limits", text, raise(flag)));
        }
    }
    if findings.is_empty() {
        findings
            .push(Finding::ok("limits", format!("{files} open files, and no other in the way")));
    }
    findings
}

pub(super) fn directories(spec: &Spec) -> Vec<Finding> {
    let daemons = if matches!(spec.role, Role::Local) { spec.nodes.into() } else { 1 };
    let dirs = spec.scratches();
    let wanted = spec.capacity_bytes.map(|bytes| bytes.saturating_mul(daemons) / dirs.len() as u64);
    let mut findings = Vec::from_iter(dirs.iter().flat_map(|dir| scratch(dir, wanted, daemons)));
    findings.extend(mount(&spec.mount));
    let runtime = storage::nearest_existing(&spec.dir);
    let (free, wanted) =
        (storage::free_bytes(runtime).unwrap_or(0), SHARED_MEMORY_AMPLE_BYTES * daemons);
    if free < wanted {
        let (free, wanted) = (units::size(free), units::size(wanted));
        let text =
            format!("{} has {free} free, and shared memory may take {wanted}", runtime.display());
        let remedy = "enlarge it (docker run --shm-size), or name another in MAYFLY_RUNTIME_DIR";
        findings.push(Warning.of("runtime", text, remedy));
    }
    findings
}

/// `wanted` is its part of the capacity that was asked for.
fn scratch(dir: &Path, wanted: Option<u64>, daemons: u64) -> Vec<Finding> {
    const ANOTHER: &str = "name a local disk or /dev/shm with --scratch";
    let shown = dir.display();
    let problem =
        |text: &str, remedy: &str| Problem.of("scratch", format!("{shown} {text}"), remedy);
    if !dir.exists() {
        return vec![problem("does not exist", &format!("mount or create it, or {ANOTHER}"))];
    }
    if !storage::is_writable_dir(dir) {
        let remedy = format!("have an admin give it mode 1777, or {ANOTHER}");
        return vec![problem("is not a folder that you can write to", &remedy)];
    }
    let mut findings = Vec::new();
    if storage::is_remote(dir) {
        findings.push(problem("is on a network or FUSE file system, not a local one", ANOTHER));
    }
    let free = storage::free_bytes(dir).unwrap_or(0);
    let has_only = format!("is small: it has only {} free", units::size(free));
    match wanted {
        Some(wanted) if wanted > free => findings.push(problem(
            &format!("{has_only}, and --capacity asks for {}", units::size(wanted)),
            "lower --capacity, free some space, or name a larger disk with --scratch",
        )),
        None if free < SCRATCH_AMPLE_BYTES * daemons => {
            let remedy = "free some space, or name a larger disk with --scratch";
            findings.push(Warning.of("scratch", format!("{shown} {has_only}"), remedy));
        }
        _ => {}
    }
    if !storage::allows_exec(dir) {
        let text = format!("{shown} is mounted noexec: the shim cannot run or load what is stored");
        findings.push(Warning.of("scratch", text, format!("remount it with exec, or {ANOTHER}")));
    }
    if findings.is_empty() {
        let text = format!("{shown} is local, with {} free", units::size(free));
        findings.push(Finding::ok("scratch", text));
    }
    findings
}

fn mount(dir: &Path) -> Option<Finding> {
    let nearest = storage::nearest_existing(dir);
    let text = if nearest != dir {
        (!storage::is_writable_dir(nearest)).then_some("cannot be created")?
    } else {
        let is_empty = dir.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        (!is_empty).then_some("is not an empty folder")?
    };
    let text = format!("{} {text}", dir.display());
    Some(Problem.of("mount", text, "give --mount a new or empty folder of your own"))
}
