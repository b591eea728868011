//! Stage-in beside `cp -a`, and how soon a dataset gives its first sample.
//!
//! Source and scratch share one disk, and the page cache is warm for both sides.

use std::fs::{self, File};
use std::io::Write;

use anyhow::Result;

use crate::client::SMALL_FILE_BYTES;
use crate::options::Options;
use crate::report::names::{COPY, SHIM};
use crate::report::{Goal, Report, Unit, with_commas};
use crate::rig::host::{self, timed, touch_memory};
use crate::rig::instance::Instance;
use crate::rig::source::{make_files, noise, slowed};
use crate::rig::team::with_dir;

const FILES: u64 = 100_000;
const FILE_BYTES: usize = 4096;
const FILES_PER_DIR: u64 = 1000;
const LARGE_FILE_MIB: u64 = 4096;
/// `cp -a` of all the files would take five minutes on the slow source, and its rate is constant.
const SLOW_COPY_FILES: u64 = 5000;
const DATASET_FILES: u64 = 1_000_000;

type Environment<'a> = &'a [(&'a str, String)];

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    for measure in [small_files, large_file, first_sample] {
        with_dir(&options.disk, "staging", |dir| measure(options, dir, report))?;
    }
    Ok(())
}

fn start(options: &Options, more: &[&str], env: Environment) -> Result<Instance> {
    let start = [&["--access", "preload", "--scratch", &options.disk], more].concat();
    Instance::start(options, options.nodes, &start, env)
}

/// The seconds that `work` takes on a machine that has nothing left to write back.
fn timed_alone<T>(options: &Options, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    touch_memory(options.scaled(LARGE_FILE_MIB * 3 / 2) << 20)?;
    nix::unistd::syncfs(File::open(&options.disk)?)?;
    Ok(timed(work)?.0)
}

fn stage_in(options: &Options, source: &str, env: Environment) -> Result<f64> {
    let instance = start(options, &[], env)?;
    timed_alone(options, || instance.mayfly("stage-in", &[source, "data"]))
}

fn copy(options: &Options, source: &str, env: Environment) -> Result<f64> {
    with_dir(&options.disk, "copy", |dir| {
        let mut command = host::command(&["cp", "-a", "--reflink=never", source, dir]);
        timed_alone(options, || host::output(command.envs(env.iter().cloned())))
    })
}

fn beside_copy(options: &Options, work: &str, source: &str, report: &mut Report) -> Result<()> {
    for _ in 0..options.rounds {
        let seconds = stage_in(options, source, &[])?;
        report.add(work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(1.5));
        report.add(work, COPY, Unit::Seconds, copy(options, source, &[])?);
    }
    Ok(())
}

fn small_files(options: &Options, dir: &str, report: &mut Report) -> Result<()> {
    let (source, files) = (format!("{dir}/all"), options.scaled(FILES));
    make_files(&source, files, FILE_BYTES, FILES_PER_DIR)?;
    let work = format!("stage in {} files of 4 KiB", with_commas(files));
    beside_copy(options, &work, &source, report)?;

    let (work, slow) = (format!("{work}, slow source"), slowed(&source, dir)?);
    for _ in 0..options.rounds {
        let seconds = stage_in(options, &source, &slow)?;
        report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(0.1));
    }
    let (sample, sampled) = (format!("{dir}/sample"), options.scaled(SLOW_COPY_FILES));
    make_files(&sample, sampled, FILE_BYTES, FILES_PER_DIR)?;
    let seconds = copy(options, &sample, &slowed(&sample, dir)?)?;
    report.add(&work, COPY, Unit::Seconds, seconds * files as f64 / sampled as f64);
    Ok(())
}

fn large_file(options: &Options, dir: &str, report: &mut Report) -> Result<()> {
    let (source, mib) = (format!("{dir}/large"), options.scaled(LARGE_FILE_MIB));
    let (mut file, block) = (File::create_new(&source)?, noise(1 << 20));
    (0..mib).try_for_each(|_| file.write_all(&block))?;
    beside_copy(options, &format!("stage in one file of {} MiB", with_commas(mib)), &source, report)
}

/// From the start of the command until a program has the bytes.
fn first_sample(options: &Options, dir: &str, report: &mut Report) -> Result<()> {
    let (source, files) = (format!("{dir}/data"), options.scaled(DATASET_FILES));
    make_files(&source, files, 0, files)?;
    let sample = format!("data/0/{}", files / 2);
    fs::write(format!("{dir}/{sample}"), noise(SMALL_FILE_BYTES))?;
    let work =
        format!("dataset: first sample of {} in a directory, slow source", with_commas(files));
    let slow = slowed(&source, dir)?;
    for _ in 0..options.rounds {
        let (seconds, _instance) = timed(|| {
            let instance = start(options, &["--dataset", &source, "data"], &slow)?;
            instance.mayfly("exec", &["--", "cat", &format!("{}/{sample}", instance.mount)])?;
            Ok(instance)
        })?;
        report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::AtMost(1.0));
    }
    Ok(())
}
