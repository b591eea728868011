//! Whether the shim can serve a program, judged from its file and its libraries. It is never run.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use mayfly_patcher::arch::GLIBC_LOADER;
use mayfly_patcher::{Survey, survey};
use nix::libc::{S_ISGID, S_ISUID};

use super::finding::Finding;
use super::finding::Level::{Problem, Warning};
use crate::host::{process, shim};
use crate::ui::units;

/// The `#!` line, the loader's name and Go's note are all this near the start.
const HEAD_BYTES: u64 = 4096;
const INTERPRETERS_MAX: usize = 5;
const GO_BUILD_ID: &[u8] = b"\x04\0\0\0Go\0\0";
const USE_FUSE: &str = "run it with --access both or --access fuse, where FUSE can be mounted";

pub(crate) fn examine(name: &Path) -> Result<Vec<Finding>> {
    let mut path = find(name)?;
    let mut findings = Vec::new();
    for _ in 0..INTERPRETERS_MAX {
        let mut head = Vec::new();
        let read = File::open(&path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        let Some(interpreter) = interpreter(&head).with_context(|| path.display().to_string())?
        else {
            findings.extend(binary(&path, &head));
            return Ok(findings);
        };
        let script = std::mem::replace(&mut path, find(interpreter)?);
        let text = format!("{} is a script for {}", script.display(), path.display());
        findings.push(Finding::ok("program", text + "; check the programs that it starts too"));
    }
    bail!("{} has too many interpreters behind it", name.display())
}

fn find(name: &Path) -> Result<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        ensure!(name.is_file(), "there is no file {name:?}");
        return Ok(name.to_owned());
    }
    process::find_on_path(name)
        .with_context(|| format!("there is no {name:?} on PATH; for a file here, write ./NAME"))
}

/// The program that a script's first line names, itself or through `env`.
pub(super) fn interpreter(head: &[u8]) -> Result<Option<&Path>> {
    ensure!(
        !head.starts_with(b"\xef\xbb\xbf#!"),
        "a byte-order mark hides its #! line; save it as UTF-8 without one"
    );
    let Some(rest) = head.strip_prefix(b"#!") else { return Ok(None) };
    let line = rest.split(|byte| *byte == b'\n').next().unwrap_or(rest);
    ensure!(!line.ends_with(b"\r"), "its #! line ends as on Windows; save it with Unix line ends");
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = words.next().context("its #! line names no program")?;
    let after_env = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
    let name = after_env.filter(|_| first.ends_with(b"/env")).unwrap_or(first);
    Ok(Some(Path::new(OsStr::from_bytes(name))))
}

fn survey_of(path: &Path) -> Option<Survey> {
    survey(&CString::new(path.as_os_str().as_bytes()).ok()?).ok()
}

/// Why the shim would not be loaded into a program, or would be of no use there.
fn obstacle(path: &Path, head: &[u8]) -> Option<&'static str> {
    let has = |bytes: &[u8]| head.windows(bytes.len()).any(|window| window == bytes);
    let changes_user =
        path.metadata().is_ok_and(|metadata| metadata.mode() & (S_ISUID | S_ISGID) != 0);
    Some(match survey_of(path) {
        None => "is neither a program for this processor nor a script with a #! line",
        Some(_) if has(GO_BUILD_ID) => "is written in Go",
        Some(found) if !found.dynamic => "is statically linked",
        Some(_) if has(b"/ld-musl") => "is linked with musl, not glibc",
        Some(_) if changes_user => "is set-user-ID or set-group-ID",
        Some(_) => return None,
    })
}

fn binary(path: &Path, head: &[u8]) -> Vec<Finding> {
    let shown = path.display();
    if let Some(why) = obstacle(path, head) {
        return vec![Problem.of(
            "program",
            format!("the shim cannot serve {shown}: it {why}"),
            USE_FUSE,
        )];
    }
    let (mut findings, mut sites) = (Vec::new(), 0);
    let libraries = libraries(path).unwrap_or_else(|error| {
        let remedy = "check it in the job's environment, with its modules loaded";
        findings.push(Warning.of("program", format!("cannot list its libraries: {error}"), remedy));
        Vec::new()
    });
    for object in libraries.iter().map(PathBuf::as_path).chain([path]) {
        let Some(found) = survey_of(object) else { continue };
        sites += found.sites - found.unpatchable;
        if found.unpatchable > 0 {
            let calls = units::count(found.unpatchable as u64, "system call");
            let text = format!("{} has {calls} that cannot be patched", object.display());
            findings.push(Warning.of("program", text, format!("if it misses files, {USE_FUSE}")));
        }
        if object.file_name().is_some_and(|name| name.as_bytes().starts_with(b"liburing")) {
            let text = "it can use io_uring, where the shim serves descriptors but no paths";
            findings.push(Warning.of("program", text, format!("if it misses files, {USE_FUSE}")));
        }
    }
    let count = libraries.len();
    let text =
        format!("the shim can serve {shown}: {sites} system calls in it and {count} libraries");
    findings.push(Finding::ok("program", text));
    findings
}

/// Asks the system's loader, which runs none of the program's code for this.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let mut loader = Command::new(GLIBC_LOADER);
    let listed = shim::detach(loader.arg("--list").arg(program.canonicalize()?)).output()?;
    ensure!(listed.status.success(), String::from_utf8_lossy(&listed.stderr).trim().to_owned());
    let path = |line: &str| {
        let (names, _address) = line.rsplit_once(" (")?;
        Some(PathBuf::from(names.rsplit("=> ").next()?.trim())).filter(|path| path.is_absolute())
    };
    Ok(String::from_utf8_lossy(&listed.stdout).lines().filter_map(path).collect())
}
