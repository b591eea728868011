//! PyTorch with a `--dataset`: the example job on a slow source, and Python's own tree as a dataset.

use std::path::Path;

use anyhow::{Context, Result, ensure};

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

fn with_dataset(options: &Options, source: &str, env: &[(&str, String)]) -> Result<Instance> {
    let start = ["--access", "preload", "--scratch", &options.disk, "--dataset", source, "data"];
    Instance::start(options, options.nodes, &start, env)
}

/// One run of each, since the source's delay sets the pace.
fn train(options: &Options, dir: &str, report: &mut Report) -> Result<()> {
    let (source, images) = (format!("{dir}/data"), options.scaled(IMAGES));
    host::run(&["python3", MAKE_IMAGES, &source, "--count", &images.to_string()])?;
    let (job, slow) = (["python3", TRAIN, "--epochs", "3"], slowed(&source, dir)?);
    let (direct_seconds, direct) =
        timed(|| host::output(host::command(&job).arg(dir).envs(slow.clone())))?;
    let (seconds, (_instance, printed)) = timed(|| {
        let instance = with_dataset(options, &source, &slow)?;
        let printed = instance.mayfly("exec", &[&["--"], &job[..], &[&instance.mount]].concat())?;
        Ok((instance, printed))
    })?;
    ensure!(printed.lines().last() == direct.lines().last(), "the two jobs have other weights");
    let work = format!("train 3 epochs on {} images, slow source", with_commas(images));
    report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(0.67));
    report.add(&work, DIRECT, Unit::Seconds, direct_seconds);
    Ok(())
}

pub(super) fn measure_import(options: &Options, report: &mut Report) -> Result<()> {
    if !has_torch("`import torch` from a dataset", report) {
        return Ok(());
    }
    let paths = "import sys, torch; print(sys.prefix); print(torch.__path__[0])";
    let paths = host::run(&["python3", "-c", paths])?;
    let (prefix, torch) = paths.trim().split_once('\n').context("Python has printed no paths")?;
    let Some(packages) = torch.strip_prefix(prefix).and_then(|it| it.strip_suffix("/torch")) else {
        report.note(format!("`import torch` from a dataset is left out: it is not in {prefix}"));
        return Ok(());
    };
    let instance = with_dataset(options, prefix, &[])?;
    let path = format!("PYTHONPATH={}/data{packages}", instance.mount);
    let import = ["python3", "-c", "import torch; print(torch.__file__)"];
    for round in 0..=options.rounds {
        let (when, times) = if round == 0 { ("first", 1.5) } else { ("later", 1.1) };
        let work = format!("import torch from a dataset: {when}");
        let (seconds, file) =
            timed(|| instance.mayfly("exec", &[&["--", "env", &path], &import[..]].concat()))?;
        ensure!(file.starts_with(&instance.mount), "torch has come from {file}");
        report.add(&work, SHIM, Unit::Seconds, seconds).aim_for(Goal::TimesReference(times));
        report.add(&work, DIRECT, Unit::Seconds, timed(|| host::run(&import))?.0);
    }
    Ok(())
}
