//! Files that stay on their writer's node, and the moments at which their layout changes.

use std::rc::Rc;
use std::time::Duration;

use libc::{O_CREAT, O_RDWR};
use mayfly_protocol::limits::{CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{AttrChange, Errno, Rank};
use tokio::time::sleep;

use super::assert_nothing_leaks;
use super::cluster::{Cluster, DEADLINE, Setup, simulate};
use super::program::Descriptor;
use super::scenes::{NODES, name_after, name_on};
use super::script::noise;

/// Of the inode.
const OWNER: Rank = Rank(0);
const WRITER: Rank = Rank(1);
const OTHER: Rank = Rank(2);

fn drained(capacity_chunks: u64) -> Setup {
    let capacity_bytes = capacity_chunks * CHUNK_BYTES;
    Setup { is_drained: true, capacity_bytes, ..Setup::ample(NODES, 1) }
}

async fn open(cluster: &Rc<Cluster>, rank: Rank) -> Descriptor {
    cluster.program(rank).open(&name_on(OWNER), O_CREAT | O_RDWR).await.unwrap()
}

async fn resize(file: &Descriptor, chunks: u64) {
    let size = Some(chunks * CHUNK_BYTES);
    file.change(AttrChange { size, ..AttrChange::default() }).await.unwrap();
}

async fn fill(file: &Descriptor, chunks: impl Iterator<Item = u64>) {
    for chunk in chunks {
        file.write(chunk * CHUNK_BYTES, noise(chunk, CHUNK_BYTES)).await.unwrap();
    }
    file.commit().await.unwrap();
}

async fn assert_filled(file: &Descriptor, chunks: impl Iterator<Item = u64>) {
    for chunk in chunks {
        let bytes = file.read(chunk * CHUNK_BYTES, CHUNK_BYTES).await.unwrap();
        assert!(bytes == noise(chunk, CHUNK_BYTES), "chunk {chunk} differs");
    }
}

fn stored_chunks(cluster: &Cluster) -> Vec<u64> {
    let usage = |rank| cluster.node(rank).unwrap().dependencies.chunks.space.usage();
    cluster.ranks().map(|rank| usage(rank).stored_bytes / CHUNK_BYTES).collect()
}

#[test]
fn a_file_stays_with_its_first_writer_over_a_restart_and_a_truncation() {
    simulate(drained(1024), async |cluster| {
        let (creator, file) = (open(cluster, OTHER).await, open(cluster, WRITER).await);
        fill(&file, 0..3).await;
        cluster.kill(WRITER);
        cluster.start(WRITER);
        fill(&file, 3..9).await;
        assert_eq!(stored_chunks(cluster), [1, 8, 0, 0]);
        resize(&creator, 0).await;
        fill(&file, 0..5).await;
        assert_eq!(stored_chunks(cluster), [1, 4, 0, 0]);
        assert_filled(&creator, 0..5).await;
        drop((creator, file));
        assert_nothing_leaks(cluster).await;
    });
}

#[test]
fn a_small_file_costs_no_more_calls_than_a_hashed_one() {
    let calls = [false, true].map(|is_drained| {
        simulate(Setup { is_drained, ..drained(1024) }, async |cluster| {
            let program = cluster.program(WRITER);
            program.make_directory("results").await.unwrap();
            for index in 0..8 {
                let path = format!("results/{index}");
                program.write_file(&path, noise(index, CHUNK_BYTES >> index)).await.unwrap();
            }
            cluster.node(WRITER).unwrap().dependencies.rpc.counters().calls_sent.get()
        })
    });
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn one_writer_can_fill_most_of_the_pool_with_one_file_or_many() {
    // Five sixths of it. Each file's pairs may be dealt unevenly by one or two.
    for (files, chunks) in [(1, 320), (5, 64)] {
        for seed in 0..2 {
            simulate(Setup { seed, ..drained(96) }, async |cluster| {
                for index in 0..files {
                    let name = name_after(Rank(index % NODES), &index.to_string());
                    let file = cluster.program(WRITER).open(&name, O_CREAT | O_RDWR).await.unwrap();
                    fill(&file, 0..chunks).await;
                    assert_filled(&file, (0..chunks).step_by(7)).await;
                }
                assert_nothing_leaks(cluster).await;
            });
        }
    }
}

#[test]
fn ranges_that_are_not_filled_yet_count_against_their_node() {
    simulate(drained(24), async |cluster| {
        let mut files = Vec::new();
        for index in 0..6 {
            let name = name_after(Rank(index % NODES), &index.to_string());
            files.push(cluster.program(WRITER).open(&name, O_CREAT | O_RDWR).await.unwrap());
            files[files.len() - 1].write(7 * CHUNK_BYTES, noise(0, 10)).await.unwrap();
            files[files.len() - 1].commit().await.unwrap();
        }
        for file in &files {
            fill(file, 0..8).await;
        }
    });
}

#[test]
fn nodes_that_share_a_file_share_its_chunks_whoever_begins() {
    for first in [0, 3] {
        simulate(drained(1024), async |cluster| {
            for rank in (0..NODES).map(|index| (first + index) % NODES) {
                let start = u64::from(rank) * 12;
                fill(&open(cluster, Rank(rank)).await, start..start + 12).await;
            }
            let stored = stored_chunks(cluster);
            assert!(stored.iter().all(|chunks| (6..=24).contains(chunks)), "{stored:?}");
            assert_filled(&open(cluster, OTHER).await, (0..48).step_by(5)).await;
        });
    }
}

/// The writer does not know that it owns the chunk, and must not cache a hole over its bytes.
#[test]
fn a_node_that_has_missed_its_grant_spares_what_others_store_there() {
    simulate(drained(1024), async |cluster| {
        let (file, other) = (open(cluster, WRITER).await, open(cluster, OTHER).await);
        resize(&file, 8).await;
        file.stat().await.unwrap();
        let placing = mayfly_server::api::Placing::Here { until: 8 };
        file.call(async move |node, ino| {
            let call = mayfly_server::api::PlaceChunks { ino, placing };
            node.dependencies.rpc.call(ino.partition(), call).await
        })
        .await
        .unwrap();
        for pair in 1..4 {
            other.write(pair * PAIR_BYTES, noise(pair, 5000)).await.unwrap();
        }
        other.call(async |node, ino| node.vfs.writer.flush(ino).await).await.unwrap();
        for pair in 1..4 {
            file.read(pair * PAIR_BYTES, 5000).await.unwrap();
        }
        other.commit().await.unwrap();
        for pair in 1..4 {
            assert!(file.read(pair * PAIR_BYTES, 5000).await.unwrap() == noise(pair, 5000));
        }
    });
}

#[test]
fn a_grant_that_a_second_writer_overtakes_moves_no_chunk() {
    simulate(drained(1024), async |cluster| {
        let (file, other) = (open(cluster, WRITER).await, open(cluster, OTHER).await);
        fill(&file, 0..2).await;
        cluster.network.block(WRITER, OWNER);
        file.write(4 * CHUNK_BYTES, noise(4, CHUNK_BYTES)).await.unwrap();
        let overtake = async {
            sleep(Duration::from_millis(100)).await;
            other.write(5 * CHUNK_BYTES, noise(5, CHUNK_BYTES)).await.unwrap();
            other.call(async |node, ino| node.vfs.writer.flush(ino).await).await.unwrap();
            cluster.network.unblock(WRITER, OWNER);
        };
        tokio::join!(file.commit(), overtake).0.unwrap();
        other.commit().await.unwrap();
        for reader in [&file, &other, &open(cluster, Rank(3)).await] {
            assert_filled(reader, [0, 1, 4, 5].into_iter()).await;
        }
    });
}

#[test]
fn chunks_that_are_not_placed_are_holes_until_a_mapping_shows_their_bytes() {
    simulate(drained(1024), async |cluster| {
        let (file, other) = (open(cluster, WRITER).await, open(cluster, OTHER).await);
        fill(&file, 0..2).await;
        resize(&file, 12).await;
        let seek = async |offset, hole| {
            other.call(async move |node, ino| node.vfs.files.seek(ino, offset, hole).await).await
        };
        assert_eq!(seek(0, true).await.unwrap(), PAIR_BYTES);
        assert_eq!(seek(9 * CHUNK_BYTES, true).await.unwrap(), 9 * CHUNK_BYTES);
        assert_eq!(seek(PAIR_BYTES, false).await.unwrap_err().errno, Errno::ENXIO);
        other.map(9 * CHUNK_BYTES, 100, false).await.unwrap();
        assert_eq!(other.read_backing_file(9 * CHUNK_BYTES, 100), [0; 100]);
        file.map(0, 12 * CHUNK_BYTES, true).await.unwrap();
        file.write_backing_file(9 * CHUNK_BYTES, &noise(9, CHUNK_BYTES));
        file.commit().await.unwrap();
        assert_eq!(other.read_backing_file(9 * CHUNK_BYTES, 100), noise(9, CHUNK_BYTES)[..100]);
        assert_eq!(stored_chunks(cluster), [1, 2, 0, 0]);
    });
}

/// After the restart nothing tells the writer where its bytes went.
#[test]
fn uncommitted_chunks_are_freed_if_the_file_is_deleted_while_their_writer_is_down() {
    simulate(drained(1024), async |cluster| {
        let (file, other) = (open(cluster, WRITER).await, open(cluster, OTHER).await);
        file.call(async |node, ino| {
            node.vfs.writer.write(ino, CHUNK_BYTES, noise(0, 100)).await?;
            node.vfs.writer.flush(ino).await
        })
        .await
        .unwrap();
        cluster.kill(WRITER);
        drop((file, other));
        cluster.program(OTHER).remove(&name_on(OWNER), false).await.unwrap();
        sleep(2 * DEADLINE).await;
        cluster.start(WRITER);
        assert_nothing_leaks(cluster).await;
    });
}
