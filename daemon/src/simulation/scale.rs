//! Scale: what operations cost in messages, from 16 nodes to 1,250.
//!
//! `--nocapture` shows the figures. `MAYFLY_FILES_PER_NODE` sets the load on the largest cluster.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_protocol::Rank;
use mayfly_protocol::limits::CHUNK_BYTES;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::cluster::{Cluster, DEADLINE, Setup, simulate};
use super::program::Program;
use super::script::noise;
use crate::counters::{Counter, Counters};

/// With fewer files on a node, chance alone makes the busiest one stand out.
const FILES_FOR_BALANCE: u64 = 60;

/// How much a counter grows on each daemon while every node does `work`.
async fn growth(
    cluster: &Rc<Cluster>,
    counter: fn(&Counters) -> &Counter,
    work: impl AsyncFn(Program) + Clone + 'static,
) -> Vec<u64> {
    let read = |rank| counter(&cluster.node(rank).unwrap().counters).get();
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

fn measure(nodes: u16, files: u64) {
    let (_, descriptors_max) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors_max, descriptors_max).unwrap();
    simulate(Setup { delay_ms_max: 0, ..Setup::roomy(nodes, 1) }, async |cluster| {
        tokio::time::sleep(DEADLINE).await;
        assert_eq!(cluster.network.connections.get(), 0, "connections after the start");

        cluster.program(Rank(0)).make_directory("shared").await.unwrap();
        let first = calls(cluster, async |program| {
            program.make_directory(&format!("shared/{}", program.rank)).await.unwrap();
        });
        let first = first.await;
        println!("{nodes} nodes, first use of a folder: {:.2} calls a node", mean(&first));
        assert!(mean(&first) <= 6.0);

        use_small_files(cluster, files).await;
        read_one_file(cluster).await;

        tokio::time::sleep(DEADLINE).await;
        let idle = calls(cluster, async |_| tokio::time::sleep(10 * DEADLINE).await).await;
        assert_eq!(peak(&idle), 0.0, "calls while idle");
    });
}

/// Every node makes files in one folder, and then uses its neighbour's.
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
        // A daemon tells the folder's home once that it holds a share.
        let enlisting = f64::from(name == "create");
        assert!(mean(&loads) <= (calls_max * files) as f64 + enlisting, "{name} costs {each}");
        assert!(
            files < FILES_FOR_BALANCE
                || peak(&loads) < 1.5 * mean(&loads) + enlisting * f64::from(nodes)
        );
    }
}

/// Every node reads the same part of each chunk of one file.
async fn read_one_file(cluster: &Rc<Cluster>) {
    const CHUNKS: u64 = 8;
    const PART_BYTES: u64 = 4096;
    let file = cluster.program(Rank(0)).open("one", libc::O_CREAT | libc::O_RDWR).await.unwrap();
    for chunk in 0..CHUNKS {
        file.write(chunk * CHUNK_BYTES, noise(chunk, PART_BYTES)).await.unwrap();
    }
    file.commit().await.unwrap();
    let served = growth(
        cluster,
        |counters| &counters.bulk_bytes_served,
        async |program| {
            let file = program.open("one", libc::O_RDONLY).await.unwrap();
            for chunk in 0..CHUNKS {
                let part = file.read(chunk * CHUNK_BYTES, PART_BYTES).await.unwrap();
                assert_eq!(part, noise(chunk, PART_BYTES));
            }
        },
    );
    let served = served.await;
    let (nodes, share) = (served.len(), peak(&served) / served.iter().sum::<u64>() as f64);
    println!(
        "{nodes} nodes, one file of {CHUNKS} chunks: the busiest sends {share:.2} of the bytes"
    );
    assert!(share < 0.5);
}

#[test]
fn sixteen_nodes() {
    measure(16, FILES_FOR_BALANCE);
}

#[test]
fn a_hundred_and_twenty_eight_nodes() {
    measure(128, 4);
}

#[test]
fn twelve_hundred_and_fifty_nodes() {
    measure(1250, std::env::var("MAYFLY_FILES_PER_NODE").map_or(1, |files| files.parse().unwrap()));
}
