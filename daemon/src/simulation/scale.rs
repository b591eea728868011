//! Scale: what operations cost in messages, from 16 nodes to 1,250.
//!
//! `--nocapture` shows the figures. `MAYFLY_FILES_PER_NODE` sets the load on the larger clusters,
//! whose default is too small to show their balance.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use mayfly_base::Counter;
use mayfly_protocol::Rank;
use mayfly_rpc::Counters;
use mayfly_server::client::relay_for;
use mayfly_staging::{Location, Options};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::time::Instant;

use super::cluster::{Cluster, DEADLINE, Setup, simulate};
use super::program::Program;
use super::scenes::owner_of;
use super::script::noise;
use crate::node::Node;

/// With fewer files on a node, chance alone makes the busiest one stand out.
const FILES_FOR_BALANCE: u64 = 60;
const SHARED_FILE_BYTES: u64 = 32 << 10;

/// How much a counter grows on each daemon while every node does `work`.
async fn growth(
    cluster: &Rc<Cluster>,
    counter: fn(&Counters) -> &Counter,
    work: impl AsyncFn(Program) + Clone + 'static,
) -> Vec<u64> {
    let read = |rank| counter(cluster.node(rank).unwrap().dependencies.rpc.counters()).get();
    let before: Vec<u64> = cluster.ranks().map(read).collect();
    let start = |rank| {
        let (work, program) = (work.clone(), cluster.program(rank));
        tokio::task::spawn_local(async move { work(program).await })
    };
    join_all(cluster.ranks().map(start)).await.into_iter().for_each(|ended| ended.unwrap());
    cluster.ranks().zip(before).map(|(rank, before)| read(rank) - before).collect()
}

async fn calls(cluster: &Rc<Cluster>, work: impl AsyncFn(Program) + Clone + 'static) -> Vec<u64> {
    growth(cluster, |counters| &counters.calls_served, work).await
}

fn mean(loads: &[u64]) -> f64 {
    loads.iter().sum::<u64>() as f64 / loads.len() as f64
}

fn peak(loads: &[u64]) -> f64 {
    loads.iter().copied().max().unwrap_or(0) as f64
}

fn files_per_node_or(default: u64) -> u64 {
    std::env::var("MAYFLY_FILES_PER_NODE").map_or(default, |files| files.parse().unwrap())
}

fn allow_all_descriptors() {
    let (_, descriptors_max) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors_max, descriptors_max).unwrap();
}

fn measure(nodes: u16, files: u64) {
    allow_all_descriptors();
    simulate(Setup { delay_ms_max: 0, ..Setup::ample(nodes, 1) }, async |cluster| {
        tokio::time::sleep(DEADLINE).await;
        assert_eq!(cluster.network.connections.get(), 0, "connections after the start");

        cluster.program(Rank(0)).make_directory("shared").await.unwrap();
        let first = calls(cluster, async |program| {
            program.make_directory(&format!("shared/{}", program.rank)).await.unwrap();
        });
        let first = first.await;
        println!("{nodes} nodes, first use of a directory: {:.2} calls a node", mean(&first));
        assert!(mean(&first) <= 6.0);

        use_small_files(cluster, files).await;
        read_one_file(cluster).await;
        read_one_dataset(cluster).await;

        tokio::time::sleep(DEADLINE).await;
        let idle = calls(cluster, async |_| tokio::time::sleep(10 * DEADLINE).await).await;
        assert_eq!(peak(&idle), 0.0, "calls while idle");
    });
}

/// Every node makes files in one directory, and then uses its neighbour's.
async fn use_small_files(cluster: &Rc<Cluster>, files: u64) {
    let nodes = cluster.setup.nodes;
    let paths = move |program: &Program, distance: u16| {
        let maker = (program.rank.0 + distance) % nodes;
        (0..files).map(move |file| format!("shared/{maker}-{file}"))
    };
    let create = calls(cluster, async move |program| {
        for path in paths(&program, 0) {
            program.write_file(&path, noise(0, 100)).await.unwrap();
        }
    });
    let create = create.await;
    let stat = calls(cluster, async move |program| {
        for path in paths(&program, 1) {
            assert_eq!(program.stat(&path).await.unwrap().size, 100);
        }
    });
    let stat = stat.await;
    let read = calls(cluster, async move |program| {
        for path in paths(&program, 1) {
            assert_eq!(program.read_file(&path).await.unwrap(), noise(0, 100));
        }
    });
    let read = read.await;
    for (name, loads, calls_max) in [("create", create, 2), ("stat", stat, 1), ("read", read, 2)] {
        let (each, busiest) = (mean(&loads) / files as f64, peak(&loads) / mean(&loads));
        println!("{nodes} nodes, {name}: {each:.2} calls a file, busiest {busiest:.2}x the mean");
        // A daemon tells the directory's owner once that it holds a shard.
        let joining = f64::from(name == "create");
        assert!(mean(&loads) <= (calls_max * files) as f64 + joining, "{name} costs {each}");
        assert!(files < FILES_FOR_BALANCE || busiest < 1.5, "{name} loads one {busiest}x");
    }
}

/// Every node reads `path` at once. No daemon may send many more copies than the root of the nodes.
async fn read_everywhere(cluster: &Rc<Cluster>, path: &'static str, content: Bytes) {
    let nodes = cluster.setup.nodes;
    let read =
        async move |program: Program| assert!(program.read_file(path).await.unwrap() == content);
    let served = growth(cluster, |counters| &counters.bulk_bytes_served, read).await;
    let copies = peak(&served) / SHARED_FILE_BYTES as f64;
    println!("{nodes} nodes read {path}: the busiest sends {copies} copies");
    assert!(copies <= f64::from(2 * nodes.isqrt() + 4));
}

async fn read_one_file(cluster: &Rc<Cluster>) {
    for version in 0..2 {
        let content = noise(version, SHARED_FILE_BYTES);
        let file =
            cluster.program(Rank(1)).open("one", libc::O_CREAT | libc::O_RDWR).await.unwrap();
        file.write(0, content.clone()).await.unwrap();
        file.commit().await.unwrap();
        read_everywhere(cluster, "one", content).await;
    }
}

async fn attach_sample(cluster: &Rc<Cluster>, content: &Bytes) {
    let source = cluster.dir().join("source");
    std::fs::create_dir(&source).unwrap();
    std::fs::write(source.join("sample"), content).unwrap();
    let attach = async move |node: &Node| {
        node.staging
            .attach_dataset(&Location::Path(source.into()), b"dataset", &Options::default())
            .await
    };
    cluster.run(Rank(0), attach).await.unwrap().unwrap();
}

async fn read_one_dataset(cluster: &Rc<Cluster>) {
    let content = noise(2, SHARED_FILE_BYTES);
    attach_sample(cluster, &content).await;
    read_everywhere(cluster, "dataset/sample", content).await;
    let loaded = cluster
        .ranks()
        .map(|rank| cluster.node(rank).unwrap().staging.status().dataset_source_bytes);
    assert_eq!(loaded.sum::<u64>(), SHARED_FILE_BYTES, "bytes read from the source");
}

#[test]
fn readers_do_without_a_relay_that_is_lost() {
    for path in ["one", "dataset/sample"] {
        simulate(Setup::ample(16, 1), async |cluster| {
            let (writer, content) = (cluster.program(Rank(0)), noise(0, SHARED_FILE_BYTES));
            writer.write_file("one", content.clone()).await.unwrap();
            attach_sample(cluster, &content).await;
            let ino = writer.stat(path).await.unwrap().ino;
            let owner = owner_of(ino);
            let relays = cluster.ranks().map(|rank| {
                relay_for(&cluster.node(rank).unwrap().dependencies.rpc, ino.partition())
            });
            let lost: Vec<_> = relays.filter(|relay| ![owner, Rank(0)].contains(relay)).collect();
            cluster.ranks().filter(|rank| lost.contains(rank)).for_each(|rank| cluster.lose(rank));
            let began = Instant::now();
            let read = async |rank| cluster.program(rank).read_file(path).await.unwrap() == content;
            assert!(!join_all(cluster.living().into_iter().map(read)).await.contains(&false));
            assert!((DEADLINE / 10..DEADLINE / 5).contains(&began.elapsed()), "{path}");
        });
    }
}

#[test]
fn members_join_through_a_relay_or_without_one_that_is_lost() {
    for relays_lost in [false, true] {
        simulate(Setup::ample(16, 1), async |cluster| {
            let program = cluster.program(Rank(0));
            program.make_directory("new").await.unwrap();
            let dir = program.stat("new").await.unwrap().ino;
            let rpc = |rank| cluster.node(rank).unwrap().dependencies.rpc;
            let relays = cluster.ranks().map(|rank| relay_for(&rpc(rank), dir.partition()));
            let spared = [owner_of(dir), Rank(0)];
            let lost: Vec<_> =
                relays.filter(|rank| relays_lost && !spared.contains(rank)).collect();
            let map = rpc(Rank(0)).map();
            let name_owner =
                |name: &String| map.primary(map.placement().name(dir, name.as_bytes()));
            let mut names: Vec<_> = (100..200).map(|number| number.to_string()).collect();
            names.retain(|name| !lost.contains(&name_owner(name)));
            cluster.ranks().filter(|rank| lost.contains(rank)).for_each(|rank| cluster.lose(rank));

            tokio::time::sleep(DEADLINE).await;
            let began = Instant::now();
            let make = async |name| program.make_directory(&format!("new/{name}")).await.unwrap();
            join_all(names.iter().map(make)).await;
            assert_eq!(began.elapsed() >= DEADLINE / 10, relays_lost);
            assert!(began.elapsed() < DEADLINE / 5);
            assert_eq!(program.list("new").await.unwrap(), names);
        });
    }
}

/// A loss costs each node a few calls, and an idle node only keeps in touch with its neighbour.
#[test]
fn twelve_hundred_and_fifty_nodes_lose_one_with_no_traffic_between_all() {
    allow_all_descriptors();
    simulate(Setup { delay_ms_max: 0, ..Setup::ample(1250, 2) }, async |cluster| {
        let sent = || {
            Vec::from_iter(cluster.living().into_iter().map(|rank| {
                cluster.node(rank).unwrap().dependencies.rpc.counters().calls_sent.get()
            }))
        };
        let mean_in_a_deadline = async || {
            let before = mean(&sent());
            tokio::time::sleep(DEADLINE).await;
            mean(&sent()) - before
        };
        mean_in_a_deadline().await;
        let idle = mean_in_a_deadline().await;
        cluster.lose(Rank(0));
        let (recovering, idle_again) = (mean_in_a_deadline().await, mean_in_a_deadline().await);
        let connections = cluster.network.connections.get() as f64 / 1250.0;
        println!(
            "calls a node in a deadline: {idle:.1} idle, {recovering:.1} in a loss, {idle_again:.1} after; {connections:.1} connections"
        );
        assert!(cluster.is_mended());
        assert!(
            idle <= 13.0 && idle_again <= 13.0 && recovering <= idle + 6.0 && connections <= 12.0
        );
    });
}

/// Two nodes have two copies and no failover.
#[test]
fn the_means_for_a_failover_add_no_call_to_a_small_file() {
    const FILES: u64 = 300;
    let cost = |nodes| {
        simulate(
            Setup { delay_ms_max: 0, disk_delay_ms_max: 0, ..Setup::ample(nodes, 2) },
            async |cluster| {
                tokio::time::sleep(DEADLINE).await;
                let work = calls(cluster, async |program| {
                    for path in (0..FILES).map(|file| format!("{}-{file}", program.rank)) {
                        program.write_file(&path, noise(0, 100)).await.unwrap();
                    }
                });
                // The create and the write go to another node unless that is the program's own.
                mean(&work.await) / FILES as f64 - 2.0 * f64::from(nodes - 1) / f64::from(nodes)
            },
        )
    };
    let (without, with) = (cost(2), cost(6));
    println!("calls for a file's second copy: {without:.2} without failover, {with:.2} with it");
    assert!(with <= without + 0.05);
}

#[test]
fn sixteen_nodes() {
    measure(16, FILES_FOR_BALANCE);
}

#[test]
fn a_hundred_and_twenty_eight_nodes() {
    measure(128, files_per_node_or(4));
}

#[test]
fn twelve_hundred_and_fifty_nodes() {
    measure(1250, files_per_node_or(1));
}
