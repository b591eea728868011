//! The cache of plans.

use std::ffi::CString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{library, link};
use crate::elf::Object;
use crate::numbers::Numbers;
use crate::plan::{Cache, Key, Plan, PlanBuffer};

const CODE: &str = "{ mov eax, 1; syscall; ret }";

/// A cache that holds the plan of one library.
struct Stored {
    cache: Cache,
    key: Key,
    path: PathBuf,
    _dir: tempfile::TempDir,
}

impl Stored {
    fn new(file: &[u8]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let plans = dir.path().join("plans");
        let cache = Cache::new(&CString::new(plans.as_os_str().as_bytes()).unwrap()).unwrap();
        let (object, all) = (Object::from_file(file).unwrap(), Numbers::matching(|_| true));
        let key = Key::of(object, &all, || crate::kernel::status(c"/").ok()).unwrap();
        cache.store(object, key, &mut Plan::make(object, &all)).unwrap();
        let path = fs::read_dir(plans).unwrap().next().unwrap().unwrap().path();
        Self { cache, key, path, _dir: dir }
    }

    fn sites(&self, file: &[u8]) -> Option<usize> {
        let mut buffer = [0; size_of::<PlanBuffer>()];
        let plan = self.cache.load(Object::from_file(file)?, self.key, &mut buffer)?;
        Some(plan.sites().count())
    }
}

#[test]
fn a_plan_of_any_size_comes_back() {
    for count in [0, 1, 1000] {
        let file = library(&CODE.repeat(count));
        assert_eq!(Stored::new(&file).sites(&file), Some(count));
    }
}

#[test]
fn a_damaged_plan_is_ignored() {
    let file = library(&CODE.repeat(2));
    let stored = Stored::new(&file);
    let whole = fs::read(&stored.path).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for damaged in [&changed[..], &whole[..at]] {
            fs::write(&stored.path, damaged).unwrap();
            assert_eq!(stored.sites(&file), None);
        }
    }
}

#[test]
fn a_plan_for_other_bytes_is_ignored() {
    let stored = Stored::new(&library(CODE));
    assert_eq!(stored.sites(&library("{ mov eax, 2; syscall; ret }")), None);
}

#[test]
fn a_site_under_a_breakpoint_is_given_up() {
    let file = library(&CODE.repeat(2));
    let traced = library(&[CODE, "{ int3; .long 1; syscall; ret }"].concat());
    let (file, traced) = (Object::from_file(&file).unwrap(), Object::from_file(&traced).unwrap());
    let mut plan = Plan::make(file, &Numbers::matching(|_| true));
    plan.adapt(file, traced);
    assert!(plan.sites().map(|site| site.is_patchable()).eq([true, false]));
}

#[test]
fn the_key_depends_on_the_build_and_the_calls() {
    let key = |code, flag, wanted: i64, changed| {
        let file = link(code, &["-shared", flag]);
        let mut status = crate::kernel::status(c"/").unwrap();
        status.st_ctime = changed;
        Key::of(Object::from_file(&file).unwrap(), &Numbers::matching(|n| n == wanted), || {
            Some(status)
        })
    };
    let (named, unnamed) = ("-Wl,--build-id", "-Wl,--build-id=none");
    assert_eq!(key(CODE, named, 1, 0), key(CODE, named, 1, 1));
    assert_ne!(key(CODE, named, 1, 0), key(CODE, named, 2, 0));
    assert_ne!(key(CODE, named, 1, 0), key("{ mov eax, 2; syscall; ret }", named, 1, 0));
    assert_ne!(key(CODE, unnamed, 1, 0), key(CODE, unnamed, 1, 1));
}
