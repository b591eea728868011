//! Builds the preload shim and names it in `MAYFLY_SHIM`, for the command to embed.
//!
//! `cargo install` cannot install a shared library, so a second cargo builds it here, in a target
//! folder of its own. The shim lives inside other people's programs: it is built the same way
//! whatever profile, flags or wrapper the outer build uses.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The `shim` profile. It is given on the command line so that all of the recipe is in this file.
const PROFILE: [&str; 7] = [
    "inherits='release'",
    "opt-level=3",
    "panic='abort'",
    "lto='fat'",
    "codegen-units=1",
    "debug=false",
    "strip='debuginfo'",
];

const LINKER_FLAGS: [&str; 5] = [
    // No start files: they bring relocations and a destructor that every process would pay for.
    "-nostartfiles",
    // A missing symbol fails the build, not the user's program.
    "-Wl,-z,defs",
    // Lazy binding would enter ld.so from inside the hook.
    "-Wl,-z,now",
    // Patch before any other library's constructor opens a file or starts a thread.
    "-Wl,-z,initfirst",
    // Where the shim finds libc when it is loaded as an auditor; see its `auditor` module.
    "-Wl,--disable-new-dtags,-rpath,$ORIGIN/system",
];

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let supported = variable("CARGO_CFG_TARGET_ENV") == "gnu";
    // Clippy makes no program, and lints the shim as a member of the workspace.
    let shim = if supported && !cfg!(clippy) { build_shim(&out) } else { empty_shim(&out) };
    println!("cargo::rustc-env=MAYFLY_SHIM={}", shim.display());
    for source in ["build.rs", "Cargo.lock", "client-preload", "daemon/protocol"] {
        println!("cargo::rerun-if-changed={source}");
    }
}

fn build_shim(out: &Path) -> PathBuf {
    let target = variable("TARGET");
    let target_folder = out.join("shim");
    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args(["rustc", "--locked", "--package", "mayfly-preload", "--lib"])
        .args(["--features", "standalone", "--profile", "shim", "--target", &target])
        .arg("--target-dir")
        .arg(&target_folder);
    for setting in PROFILE {
        cargo.arg("--config").arg(format!("profile.shim.{setting}"));
    }
    cargo.arg("--").args(LINKER_FLAGS.map(|flag| format!("-Clink-arg={flag}")));
    cargo
        // Overrides every other source of flags. The hook saves only the registers that every
        // processor has, so the shim must never be built for one with AVX.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Cforce-unwind-tables=yes")
        // A build folder shared with the outer cargo would wait for its lock for ever.
        .env("CARGO_BUILD_BUILD_DIR", &target_folder)
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");

    let status = cargo.status().expect("cannot start cargo to build the shim");
    assert!(status.success(), "the shim (client-preload) did not build: see the errors above");
    target_folder.join(target).join("shim/libmayfly_preload.so")
}

/// Where there is no shim, the command finds an empty file and offers FUSE alone.
fn empty_shim(out: &Path) -> PathBuf {
    let path = out.join("no-shim");
    fs::write(&path, []).expect("cannot write to OUT_DIR");
    path
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"))
}
