//! The back end's tests work on files: the machine's libc, and libraries assembled for the purpose.
//! `tests/shim/test_patcher.py` runs the patched code.

mod decoding;
mod planning;
mod plans;

use std::process::Command;
use std::string::String;
use std::vec::Vec;
use std::{format, fs};

/// The contents of a library that this process has loaded.
fn loaded_library(name: &str) -> Vec<u8> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let path = maps.split_whitespace().find(|word| word.contains(name)).unwrap();
    fs::read(path).unwrap()
}

/// Links assembly, in which `{` and `}` enclose a function, and returns the stripped file.
fn link(assembly: &str, flags: &[&str]) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let text: String = assembly.replace('{', "\n.cfi_startproc\n").replace('}', "\n.cfi_endproc\n");
    let source = format!(".intel_syntax noprefix\n.globl _start\n_start:\n{text}\n");
    fs::write(dir.path().join("code.s"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.current_dir(&dir).args(["-nostdlib", "-s", "-Wl,--eh-frame-hdr", "code.s"]);
    assert!(compiler.args(flags).status().unwrap().success(), "cannot assemble {text}");
    fs::read(dir.path().join("a.out")).unwrap()
}

fn library(assembly: &str) -> Vec<u8> {
    link(assembly, &["-shared"])
}

/// A seeded stream of noise.
fn noise(seed: u64) -> impl Iterator<Item = u8> {
    (0u64..).flat_map(move |count| {
        xxhash_rust::xxh3::xxh3_64_with_seed(&count.to_le_bytes(), seed).to_le_bytes()
    })
}
