//! A seeded simulation: production daemons over a network in memory, on a paused clock.
//!
//! A seed fixes the cluster, the workloads, every delay and every fault, so it replays a failure:
//!
//! ```text
//! MAYFLY_SEEDS=1234..1235 cargo test -p mayfly-daemon simulation::seeds
//! ```

mod aftermath;
mod agreement;
mod cluster;
mod contention;
mod faults;
mod late_calls;
mod local;
mod long_writes;
mod mappers;
mod network;
mod overtaking;
mod program;
mod scale;
mod scenes;
mod script;
mod weather;

use std::rc::Rc;

use futures::future::join_all;
use mayfly_protocol::layout::Placeholder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::agreement::{WRITTEN_BYTES_MAX, agree};
use self::cluster::DEADLINE;
pub(crate) use self::cluster::{Cluster, Setup, simulate};
use self::program::Program;
use self::weather::{Stage, Weather};

const WORKLOADS_PER_SEED: usize = 2;
const WEATHERS: [Weather; 7] = {
    use Weather::*;
    [Calm, Gusts, Storm, Loss, Squall, Squall, Storm]
};

/// The settings of a property test that tries the same cases in every run.
pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(2), None);
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence,
        max_shrink_iters: 400,
        ..ProptestConfig::default()
    }
}

/// Lends `test` the only node of a new instance.
pub(crate) fn with_a_node(test: impl FnOnce(&crate::node::Node)) {
    simulate(Setup::roomy(1, 1), async |cluster| test(&cluster.node(cluster.living()[0]).unwrap()));
}

/// A cluster in which records drain into redb, and files and blocks are evicted, all the time.
fn cramped(setup: Setup) -> Setup {
    let capacity_bytes = (WRITTEN_BYTES_MAX + (5 << 20)) * u64::from(setup.copies);
    Setup { capacity_bytes, memory_bytes: 64 << 10, ..setup }
}

/// As [`cramped`], and every buffer and table is full at once.
fn tiny(setup: Setup) -> Setup {
    Setup { memory_bytes: 16 << 10, window_bytes: 20 << 10, open_images_max: 0, ..cramped(setup) }
}

async fn assert_check_finds_nothing(program: &Program, may_lose_writes: bool) {
    let check = program.call(async |node, _| Ok(crate::control::check(node).await)).await;
    let mut report = check.unwrap();
    report.damaged.retain(|finding| !(may_lose_writes && finding.reason.contains("was lost")));
    let is_clean = report.damaged.is_empty() && report.repaired.is_empty();
    assert!(is_clean && report.unchecked.is_empty(), "{report:?}");
}

/// Once everything is removed, no name, byte or image is left on any node.
async fn assert_nothing_leaks(cluster: &Rc<Cluster>) {
    cluster.program(cluster.living()[0]).clear(".").await.unwrap();
    for rank in cluster.ranks() {
        // A node that was cut off learns what it has missed when it next talks to each home.
        cluster.program(rank).call(async |node, _| node.space().await).await.unwrap();
    }
    tokio::time::sleep(2 * DEADLINE).await;
    for rank in cluster.ranks() {
        let node = cluster.node(rank).unwrap();
        let room = &node.room;
        let taken = [&room.entries, &room.stored, &room.mirrored, &room.cached].map(|it| it.get());
        assert_eq!(taken, [0; 4], "entries, stored, mirrored and cached bytes on node {rank}");
        let images: Vec<(Placeholder, _)> = node.images.list().unwrap().collect();
        assert_eq!(images, [], "images on node {rank}");
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn scripts_agree_with_a_local_directory(
        script in script::script(),
        nodes in 1..6u16,
        copies in 1..3u8,
        is_cramped: bool,
    ) {
        let setup = Setup::roomy(nodes, copies);
        simulate(if is_cramped { cramped(setup) } else { setup }, async |cluster| {
            let stage = Stage::new(cluster, Weather::Calm, 1);
            tokio::join!(stage.direct(), agree(&stage, "script", &script));
            assert_nothing_leaks(cluster).await;
        });
    }
}

fn run_seed(seed: u64) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let weather = WEATHERS[seed as usize % WEATHERS.len()];
    let copies = if weather == Weather::Loss { 2 } else { random.u8(1..=2) };
    let delay_ms_max = random.choice([1, 8, 8, 30]).unwrap();
    // It takes a third node to overtake what is held up between two.
    let nodes = random.u16(2 + u16::from(weather == Weather::Squall)..=5);
    let setup = Setup { seed, delay_ms_max, ..Setup::roomy(nodes, copies) };
    let setup = match random.u8(..8) {
        0 => cramped(setup),
        1 => tiny(setup),
        _ => setup,
    };
    simulate(setup, async |cluster| {
        cluster.note(format!("{weather:?}"));
        let script = script::draw_script(&mut random);
        let mut workloads = contention::WORKLOADS;
        // Every squall gets the first, which it is the most likely to harm.
        random.shuffle(&mut workloads[usize::from(weather == Weather::Squall)..]);
        let stage = Stage::new(cluster, weather, 1 + WORKLOADS_PER_SEED);
        let contention = workloads.iter().take(WORKLOADS_PER_SEED).map(|work| work(&stage));
        tokio::join!(stage.direct(), agree(&stage, "script", &script), join_all(contention));
        if !stage.has_lost_a_node() {
            assert_check_finds_nothing(&stage.anyone(), stage.is_stormy()).await;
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

#[test]
fn a_seed_replays_the_same_history() {
    for seed in 1..4 {
        assert_eq!(run_seed(seed), run_seed(seed));
    }
}
