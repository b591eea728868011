//! PyTorch on folders in place: the example job on a slow source, and Python's own tree as a dataset.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::options::Options;
use crate::report::names::{DIRECT, SHIM};
use crate::report::{Goal, Report, Unit, with_commas};
use crate::rig::host::{self, has_torch, timed};
use crate::rig::instance::Instance;
use crate::rig::source::slowed;
use crate::rig::team::with_dir;

const IMAGES: u64 = 60_000;
const TRAIN: &str = "examples/train.py";
const MAKE_IMAGES: &str = "examples/make_images.py";

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    if !has_torch("training", report) {
        return Ok(());
    }
    ensure!(Path::new(TRAIN).exists(), "{TRAIN} is missing; run this at the top of the repository");
    with_dir(&options.disk, "training", |dir| train(options, dir, report))
}

/// One run of each, since the source's delay sets the pace. Mayfly's start and end count.
fn train(options: &Options, dir: &str, report: &mut Report) -> Result<()> {
    let (source, images) = (format!("{dir}/source"), options.scaled(IMAGES));
    let (data, checkpoints) = (format!("{source}/data"), format!("{source}/ckpt"));
    host::run(&["python3", MAKE_IMAGES, &data, "--count", &images.to_string()])?;
    let (job, slow) = (["python3", TRAIN, "--epochs", "3", &source], slowed(&source, dir)?);
    let run = |words: &[&str]| {
        let timed = timed(|| host::output(host::command(words).envs(slow.clone())))?;
        let saved = fs::read(format!("{checkpoints}/epoch-3.pt"))?;
        fs::remove_dir_all(&checkpoints)?;
        anyhow::Ok((timed.0, saved))
    };
    let (direct_seconds, direct) = run(&job)?;
    let nodes = options.nodes.to_string();
    let mut line = vec![&options.mayfly, "run", "--nodes", &nodes, "--access", "preload"];
    line.extend(["--scratch", &options.disk, "--dataset", &data, "--buffer", &checkpoints]);
    line.extend(options.start.split_whitespace());
    // The delay goes by a path's name, and only the daemons reach the source by it.
    line.extend(["--", "env", "--unset=SLOW_SOURCE"]);
    let (seconds, saved) = run(&[&line, &job[..]].concat())?;
    ensure!(saved == direct, "the two jobs have saved other weights");
    let work = format!("train 3 epochs on {} images, slow source", with_commas(images));
    report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(1.0 / 3.0));
    report.add(&work, DIRECT, Unit::Seconds, direct_seconds);
    Ok(())
}

pub(super) fn measure_import(options: &Options, report: &mut Report) -> Result<()> {
    if !has_torch("`import torch` from a dataset", report) {
        return Ok(());
    }
    let prefix = host::run(&["python3", "-c", "import sys; print(sys.prefix)"])?;
    let start = ["--access", "preload", "--scratch", &options.disk, "--dataset", prefix.trim()];
    let instance = Instance::start(options, options.nodes, &start, &[])?;
    let import = ["python3", "-c", "import os, torch; print(os.stat(torch.__file__).st_dev)"];
    for round in 0..=options.rounds {
        let (when, times) = if round == 0 { ("first", 1.5) } else { ("later", 1.1) };
        let work = format!("import torch from a dataset: {when}");
        let (seconds, device) =
            timed(|| instance.mayfly("exec", &[&["--"], &import[..]].concat()))?;
        let (direct_seconds, direct_device) = timed(|| host::run(&import))?;
        ensure!(device != direct_device, "torch does not lie in {prefix}");
        report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(times));
        report.add(&work, DIRECT, Unit::Seconds, direct_seconds);
    }
    Ok(())
}
