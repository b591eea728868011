//! A node of the scale model is lost, and the others load the checkpoint that all had saved.

use std::process::Child;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::model::with_model;
use crate::options::Options;
use crate::report::names::{DISK, SHIM};
use crate::report::{Goal, Report, Unit};
use crate::rig::model::{self, Cluster, LINK_MB_PER_S, Model, NODES};
use crate::rig::source::noise;
use crate::rig::target::Target;

const SHARD_MIB: u64 = 200;
/// The parallel file system has one part in this many of the pool's bandwidth.
const SOURCE_SHARE: u64 = 20;
const POLL: Duration = Duration::from_millis(200);
const COPYING_TIME_MAX: Duration = Duration::from_secs(600);
const TOP: &str = r#"cd "${BENCH_DIR:-$MAYFLY_MOUNT}""#;

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    with_model(options, report, measure_on)
}

fn measure_on(model: &Model, options: &Options, report: &mut Report) -> Result<()> {
    // So that the checkpoint divides evenly among the nodes that are left.
    let mib = options.scaled(SHARD_MIB).next_multiple_of(u64::from(NODES) - 1);
    let (shard, destination) = (format!("{}/shard", model.dir), format!("{}/drained", model.dir));
    fs::write(&shard, noise(1 << 20).repeat(mib as usize))?;
    let save =
        |node| format!("mkdir -p ckpt; dd if={shard} of=ckpt/{node} bs=1M conv=fsync status=none");

    let source =
        model.add_shared_disk("source", LINK_MB_PER_S * u64::from(NODES) / SOURCE_SHARE)?;
    let direct = model.bare(DISK, &source);
    fs::create_dir(format!("{source}/ckpt"))?;
    (0..NODES).try_for_each(|node| fs::copy(&shard, format!("{source}/ckpt/{node}")).map(drop))?;
    model::evict(&source)?;
    let requeued = on_nodes(&direct, NODES, |node| load(node, NODES, mib))?;

    let scratch = format!("{}/{{node}}/scratch", model.dir);
    let mut start = vec!["--scratch", &scratch, "--copies", "2", "--drain", "ckpt", &destination];
    start.extend(options.quick.iter().flat_map(|_| ["--deadline", "3s"]));
    let mut cluster = model.start(options, NODES, &start)?;
    on_nodes(&cluster.target, NODES, save)?;
    cluster.mayfly(&["drain", "--wait"])?;

    let (lost, left) = (Instant::now(), NODES - 1);
    cluster.cut_off(left)?;
    // Some of these names are the lost node's.
    let pause = on_nodes(&cluster.target, left, |node| format!("touch $(seq -f {node}-%g 32)"))?;
    let loading = on_nodes(&cluster.target, left, |node| load(node, left, mib))?;
    while has_single_copies(&cluster)? {
        ensure!(lost.elapsed() < COPYING_TIME_MAX, "the second copies are not made again");
        thread::sleep(POLL);
    }

    let mended = lost.elapsed().as_secs_f64();
    report.add("loss: the pause", SHIM, Unit::Seconds, pause).aim_for(Goal::AtMost(30.0));
    report
        .add("loss: loading the checkpoint", SHIM, Unit::Seconds, loading)
        .aim_for(Goal::TimesReference(1.0 / 15.0));
    report.add("loss: loading the checkpoint", DISK, Unit::Seconds, requeued);
    report.add("loss: until the checkpoint is loaded", SHIM, Unit::Seconds, pause + loading);
    report.add("loss: until all has two copies", SHIM, Unit::Seconds, mended);
    Ok(())
}

/// A script that reads a node's even share of all shards, taken end to end.
fn load(node: u16, nodes: u16, mib: u64) -> String {
    let share = mib * u64::from(NODES) / u64::from(nodes);
    let (first, end) = (u64::from(node) * share, (u64::from(node) + 1) * share);
    let read = |shard: u64| {
        let (from, to) = (first.max(shard * mib), end.min((shard + 1) * mib));
        format!(
            "dd if=ckpt/{shard} of=/dev/null bs=1M skip={} count={} status=none\n",
            from % mib,
            to - from
        )
    };
    (first / mib..end.div_ceil(mib)).map(read).collect()
}

/// Runs a script on each of the first `nodes` at once, and returns the seconds that this takes.
fn on_nodes(target: &Target, nodes: u16, script: impl Fn(u16) -> String) -> Result<f64> {
    let began = Instant::now();
    let start = |node| {
        target.command(node, "sh").args(["-ec", &format!("{TOP}; {}", script(node))]).spawn()
    };
    for mut child in (0..nodes).map(start).collect::<Result<Vec<Child>, _>>()? {
        ensure!(child.wait()?.success(), "a program on {} has failed", target.name);
    }
    Ok(began.elapsed().as_secs_f64())
}

fn has_single_copies(cluster: &Cluster) -> Result<bool> {
    let status: serde_json::Value = serde_json::from_str(&cluster.mayfly(&["status", "--json"])?)?;
    let nodes = status["nodes"].as_array().context("the status has no nodes")?;
    Ok(nodes.iter().any(|node| node["single_copy_bytes"] != 0 || node["single_copy_entries"] != 0))
}
