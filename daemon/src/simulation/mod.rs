//! A seeded simulation: production daemons over a network in memory, on a paused clock.
//!
//! A seed fixes the cluster, the workloads, every delay and every fault, so it replays a failure.
//! For one with a change of the map, tokio has to be built so that it takes a seed too:
//!
//! ```text
//! RUSTFLAGS="--cfg tokio_unstable" MAYFLY_SEEDS=1234..1235 cargo test --workspace --lib simulation::seeds
//! ```

mod aftermath;
mod agreement;
mod cluster;
mod contention;
mod departures;
mod device;
mod failover;
mod faults;
mod late_calls;
mod local;
mod local_files;
mod long_reads;
mod long_writes;
mod mappers;
mod network;
mod overtaking;
mod program;
mod rivals;
mod scale;
mod scenario;
mod scenes;
mod script;

use std::rc::Rc;

use futures::future::join_all;
use mayfly_protocol::Rank;
use mayfly_storage::chunks::Usage;
use proptest::prelude::*;

use self::agreement::{WRITTEN_BYTES_MAX, agree};
use self::cluster::{Cluster, DEADLINE, Setup, simulate};

use self::program::Program;
use self::scenario::{Profile, Scenario};
use crate::control;

const WORKLOADS_PER_SEED: usize = 2;
const PROFILES: [Profile; 11] = {
    use Profile::*;
    [Calm, Brief, Mixed, Loss, Long, Long, Mixed, Failover, Havoc, Failover, Havoc]
};

/// A cluster in which records are checkpointed into redb, and files and blocks are evicted, all the time.
fn cramped(setup: Setup) -> Setup {
    let capacity_bytes = (WRITTEN_BYTES_MAX + (5 << 20)) * u64::from(setup.copies);
    Setup { capacity_bytes, memory_bytes: 64 << 10, ..setup }
}

/// As [`cramped`], and every buffer and table is full at once.
fn tiny(setup: Setup) -> Setup {
    Setup { memory_bytes: 16 << 10, window_bytes: 20 << 10, open_files: 0, ..cramped(setup) }
}

/// Without a scenario, no call has failed.
async fn assert_check_finds_nothing(program: &Program, scenario: Option<&Scenario>) {
    let may_lose_writes = scenario.is_some_and(Scenario::may_fail);
    let repairs = async || {
        let check = program.call(async |node, _| Ok(control::check(&node.dependencies.rpc).await));
        let mut report = check.await.unwrap();
        report.damaged.retain(|finding| !(may_lose_writes && finding.reason.contains("was lost")));
        assert!(report.damaged.is_empty() && report.unchecked.is_empty(), "{report:?}");
        report.repaired
    };
    let mut repaired = repairs().await;
    // A write fails if one of its two disks refuses it, and the other may have it.
    if scenario.is_some_and(|it| it.has_had_disk_errors.get())
        && repaired.iter().all(|finding| finding.reason.contains("differed"))
    {
        repaired = repairs().await;
    }
    assert!(repaired.is_empty(), "{repaired:?}");
}

/// Once everything is removed, no name, byte or backing file is left on any node.
async fn assert_nothing_leaks(cluster: &Rc<Cluster>) {
    cluster.program(cluster.living()[0]).clear(".").await.unwrap();
    for rank in cluster.living() {
        // A node that was cut off learns what it has missed when it next talks to each owner.
        cluster.program(rank).call(async |node, _| node.vfs.files.space().await).await.unwrap();
    }
    tokio::time::sleep(2 * DEADLINE).await;
    let has_two_copies = cluster.map().has_replicas();
    assert!(!has_two_copies || cluster.is_mended(), "{:?}", cluster.map());
    for rank in cluster.living() {
        let node = cluster.node(rank).unwrap();
        let chunks = &node.dependencies.chunks;
        assert_eq!(
            (node.server.entries(), chunks.space.usage()),
            (0, Usage::default()),
            "on node {rank}"
        );
        assert_eq!(Vec::from_iter(chunks.files.list().unwrap()), [], "placeholders on node {rank}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn scripts_agree_with_a_local_directory(
        script in script::script(),
        nodes in 1..6u16,
        copies in 1..3u8,
        is_cramped: bool,
        is_drained: bool,
    ) {
        let setup = Setup { is_drained, ..Setup::ample(nodes, copies) };
        simulate(if is_cramped { cramped(setup) } else { setup }, async |cluster| {
            let scenario = Scenario::new(cluster, Profile::Calm, 1);
            tokio::join!(scenario.direct(), agree(&scenario, "script", &script));
            assert_nothing_leaks(cluster).await;
        });
    }
}

fn run_seed(seed: u64) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let profile = PROFILES[seed as usize % PROFILES.len()];
    let departs = matches!(profile, Profile::Failover | Profile::Havoc);
    let copies = if departs || profile == Profile::Loss { 2 } else { random.u8(1..=2) };
    let delay_ms_max = random.choice([1, 8, 8, 30]).unwrap();
    // It takes a third node to overtake what is held up between two.
    let nodes = match profile {
        Profile::Loss => 2,
        Profile::Long => random.u16(3..=5),
        _ if departs => random.choice([3, 3, 4, 4, 5, 7]).unwrap(),
        _ => random.u16(2..=5),
    };
    let setup = Setup {
        seed,
        delay_ms_max,
        devices: random.usize(1..=3),
        disk_delay_ms_max: random.choice([0, 2, 20]).unwrap(),
        lane_bytes_min: random.choice([1000, 64 << 10]).unwrap(),
        is_drained: random.bool(),
        caches_names: random.bool(),
        ..Setup::ample(nodes, copies)
    };
    let setup = match random.u8(..8) {
        0 => cramped(setup),
        1 => tiny(setup),
        _ => setup,
    };
    simulate(setup, async |cluster| {
        cluster.note(format!("{profile:?}"));
        // As at the barrier with which an instance starts, the nodes have met.
        tokio::time::sleep(DEADLINE / 10).await;
        let script = script::draw_script(&mut random);
        let mut workloads = contention::WORKLOADS;
        // Long faults always meet the first, which they are the most likely to harm.
        random.shuffle(&mut workloads[usize::from(profile == Profile::Long)..]);
        let scenario = Scenario::new(cluster, profile, 1 + WORKLOADS_PER_SEED);
        let contention = workloads.iter().take(WORKLOADS_PER_SEED).map(|work| work(&scenario));
        tokio::join!(scenario.direct(), agree(&scenario, "script", &script), join_all(contention));
        if !scenario.has_lost_a_node() {
            assert_check_finds_nothing(&scenario.anyone(), Some(&scenario)).await;
            assert_nothing_leaks(cluster).await;
        }
        cluster.history()
    })
}

#[test]
fn seeds() {
    let range = std::env::var("MAYFLY_SEEDS").unwrap_or("0..40".into());
    let (first, end) = range.split_once("..").expect("MAYFLY_SEEDS is FIRST..END");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let failed: Vec<u64> =
        seeds.filter(|seed| std::panic::catch_unwind(|| run_seed(*seed)).is_err()).collect();
    assert_eq!(failed, [0u64; 0], "the seeds that failed");
}

/// Mostly zeros and small offsets, so that much of it gets past the first checks. What is valid by
/// chance is decoded, but not served.
#[test]
fn every_call_decodes_garbage_safely() {
    let mut random = fastrand::Rng::with_seed(6);
    simulate(Setup::ample(1, 1), async |cluster| {
        let router = cluster.node(Rank(0)).unwrap().router;
        let decode = |_| {
            let (length, zeros) = (random.usize(..300), random.u8(..));
            let mut byte = || match random.u8(..) {
                chance if chance < zeros => 0,
                _ => random.choice([1, 2, 8, 0x80, 0xf0, 0xff, 0xff, 0xff]).unwrap(),
            };
            router.count_decodings(&Vec::from_iter((0..length).map(|_| byte())))
        };
        let valid: Vec<usize> = (0..500).map(decode).collect();
        let (least, most) = (valid.iter().min().unwrap(), valid.iter().max().unwrap());
        assert!(*least < 20 && *most > 40, "from {least} to {most} calls took a message");
    });
}

#[test]
fn a_seed_replays_the_same_history() {
    for seed in 1..if cfg!(tokio_unstable) { 44 } else { 4 } {
        assert_eq!(run_seed(seed), run_seed(seed));
    }
}
