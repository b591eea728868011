//! Scenes: faults that strike at one chosen moment, which a seed would seldom hit.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Result;
use mayfly_cluster::{ClusterMap, Layout, name_hash};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Errno, Ino, Partition, Rank};
use mayfly_server::api::Inode;
use mayfly_storage::metadata::{Batch, Key, Table};
use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, DEADLINE, Setup, simulate};
use super::script::noise;

pub(super) const NODES: u16 = 4;

fn map() -> ClusterMap {
    ClusterMap::first(NODES, 1)
}

pub(super) fn owner_of(ino: Ino) -> Rank {
    Rank(ino.partition().0)
}

pub(super) fn chunk_owner(ino: Ino, chunk: u64) -> Rank {
    map().primary(map().placement().chunks(ino, Layout::Hashed).owner(chunk))
}

/// A name at the top whose owner is `rank`.
pub(super) fn name_on(rank: Rank) -> String {
    name_after(rank, "file")
}

pub(super) fn name_after(rank: Rank, stem: &str) -> String {
    let is_there =
        |name: &String| map().primary(map().placement().name(Ino::ROOT, name.as_bytes())) == rank;
    (0..).map(|serial| format!("{stem}-{serial}")).find(is_there).unwrap()
}

/// The first chunk of a file, past its first pair, that `rank` owns.
pub(super) fn chunk_on(ino: Ino, rank: Rank) -> u64 {
    (2..).find(|chunk| chunk_owner(ino, *chunk) == rank).unwrap()
}

fn cut_off(cluster: &Cluster, rank: Rank, is_cut: bool) {
    for (from, to) in cluster.ranks().flat_map(|other| [(rank, other), (other, rank)]) {
        if is_cut { cluster.network.block(from, to) } else { cluster.network.unblock(from, to) }
    }
}

#[test]
fn a_silent_node_fails_its_calls_in_time_and_then_at_once() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (program, silent) = (cluster.program(Rank(1)), Rank(2));
        program.write_file(&name_on(silent), noise(0, 10)).await.unwrap();
        cut_off(cluster, silent, true);
        sleep(DEADLINE).await;
        for limit in [DEADLINE, Duration::from_millis(50)] {
            let asked = Instant::now();
            assert_eq!(program.read_file(&name_on(silent)).await.unwrap_err().errno, Errno::EIO);
            assert!(asked.elapsed() <= limit, "it took {:?}", asked.elapsed());
        }
        program.write_file(&name_on(Rank(3)), noise(0, 10)).await.unwrap();
        cut_off(cluster, silent, false);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(program.read_file(&name_on(silent)).await.unwrap(), noise(0, 10));
    });
}

#[test]
fn a_silent_holder_delays_a_change_and_never_shows_the_old_bytes() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, writer, reader) = (name_on(Rank(0)), cluster.program(Rank(1)), Rank(2));
        writer.write_file(&name, noise(0, 10)).await.unwrap();
        let file = cluster.program(reader).open(&name, libc::O_RDONLY).await.unwrap();
        assert_eq!(file.read(0, 10).await.unwrap(), noise(0, 10));
        cut_off(cluster, reader, true);
        let asked = Instant::now();
        writer.write_file(&name, noise(1, 10)).await.unwrap();
        assert!(asked.elapsed() <= DEADLINE, "it took {:?}", asked.elapsed());
        assert_eq!(file.read(0, 10).await.unwrap_err().errno, Errno::EIO);
        cut_off(cluster, reader, false);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(file.read(0, 10).await.unwrap(), noise(1, 10));
    });
}

/// Has a node make more files, and then gives it time to spare.
async fn move_on(cluster: &Rc<Cluster>, rank: Rank, serials: Range<u32>) -> Vec<Ino> {
    let mut made = Vec::new();
    for serial in serials {
        let (program, name) = (cluster.program(rank), name_after(rank, &format!("later-{serial}")));
        made.push(program.open(&name, libc::O_CREAT).await.unwrap().ino);
    }
    cluster.run(rank, async |node| while node.vfs.use_idle_moment() {}).await.unwrap();
    made
}

#[test]
fn a_spare_moment_lets_go_of_new_files_unless_they_are_open_or_the_latest() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (maker, flags) = (cluster.program(Rank(1)), libc::O_CREAT | libc::O_RDWR);
        let open = maker.open(&name_on(Rank(2)), flags).await.unwrap();
        maker.write_file(&name_on(Rank(3)), noise(0, 10)).await.unwrap();
        let closed = maker.stat(&name_on(Rank(3))).await.unwrap().ino;
        let latest = move_on(cluster, Rank(1), 0..16).await;
        let holds = |ino| cluster.node(Rank(1)).unwrap().vfs.shared_cache().is_published(ino);
        assert!(!holds(closed) && holds(open.ino) && latest.into_iter().all(holds));
        sleep(Duration::from_secs(1)).await;
        let holders = |ino: Ino| cluster.node(owner_of(ino)).unwrap().server.holders(ino);
        assert_eq!((holders(closed), holders(open.ino)), (vec![], vec![Rank(1)]));
        assert_eq!(maker.read_file(&name_on(Rank(3))).await.unwrap(), noise(0, 10));
    });
}

#[test]
fn the_late_end_of_an_earlier_hold_does_not_cost_a_mapping_its_refresh() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, mapper, slow) = (name_on(Rank(0)), Rank(1), Rank(2));
        cluster.program(mapper).write_file(&name, noise(0, 10)).await.unwrap();
        move_on(cluster, mapper, 0..16).await;
        let open = async |rank| cluster.program(rank).open(&name, libc::O_RDWR).await.unwrap();
        let (mapped, _held, writer) = (open(mapper).await, open(slow).await, open(Rank(3)).await);
        mapped.map(0, 10, false).await.unwrap();
        cut_off(cluster, slow, true);
        writer.write(0, noise(1, 10)).await.unwrap();
        // While the owner waits for the slow node, the mapper reports a batch with its first hold.
        let report = async {
            sleep(Duration::from_millis(20)).await;
            move_on(cluster, mapper, 16..100).await;
            sleep(Duration::from_millis(20)).await;
            cut_off(cluster, slow, false);
        };
        tokio::join!(writer.commit(), report).0.unwrap();
        assert_eq!(mapped.read_backing_file(0, 10), noise(1, 10));
    });
}

/// An owner answers for bytes that are gone as it does for a hole.
#[test]
fn a_read_that_a_truncation_overtakes_is_short() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, owner) = (name_on(Rank(0)), Rank(0));
        let writer =
            cluster.program(owner).open(&name, libc::O_CREAT | libc::O_RDWR).await.unwrap();
        let owner = |chunk| chunk_owner(writer.ino, chunk);
        let chunk = (1..).find(|chunk| owner(*chunk) > Rank(1)).unwrap();
        writer.write(chunk * CHUNK_BYTES, noise(0, 10)).await.unwrap();
        writer.commit().await.unwrap();
        let reader = cluster.program(Rank(1)).open(&name, libc::O_RDONLY).await.unwrap();
        cluster.network.block(Rank(1), owner(chunk));
        let truncate = async {
            sleep(Duration::from_millis(100)).await;
            writer.change(AttrChange { size: Some(0), ..AttrChange::default() }).await.unwrap();
            cluster.network.unblock(Rank(1), owner(chunk));
        };
        let (read, ()) = tokio::join!(reader.read(chunk * CHUNK_BYTES, 10), truncate);
        assert_eq!(read.unwrap(), [0u8; 0]);
    });
}

#[test]
fn a_daemon_without_its_records_does_not_start() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        cluster.kill(Rank(2));
        std::fs::remove_dir_all(cluster.scratch(Rank(2))).unwrap();

        let refusal = crate::node::Node::start(cluster.settings(Rank(2))).err().unwrap();
        assert!(refusal.to_string().contains("has lost its data"), "{refusal}");
    });
}

#[test]
fn bytes_that_are_damaged_on_the_wire_are_sent_again() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let name = name_on(Rank(0));
        let open =
            async |rank| cluster.program(rank).open(&name, libc::O_CREAT | libc::O_RDWR).await;
        let writer = open(Rank(1)).await.unwrap();
        for salt in 0..4 {
            let bytes = noise(salt, 200_000);
            cluster.network.flips_in_bulk.set(1);
            writer.write(0, bytes.clone()).await.unwrap();
            writer.commit().await.unwrap();
            assert_eq!(cluster.network.flips_in_bulk.replace(1), 0);
            assert!(open(Rank(2)).await.unwrap().read(0, 200_000).await.unwrap() == bytes);
            assert_eq!(cluster.network.flips_in_bulk.get(), 0);
        }
    });
}

#[test]
fn the_second_copy_is_sound_after_damage_on_the_wire_and_after_a_write_in_between() {
    for flips in 0..3 {
        simulate(Setup::ample(NODES, 2), async |cluster| {
            let (name, owner, replica) = (name_on(Rank(0)), Rank(0), Rank(1));
            let flags = libc::O_CREAT | libc::O_RDWR;
            let first = cluster.program(owner).open(&name, flags).await.unwrap();
            let second = cluster.program(Rank(2)).open(&name, flags).await.unwrap();
            // The first write's copy is still on its way when the second write comes.
            cluster.kill(replica);
            first.write(0, noise(0, 200_000)).await.unwrap();
            let overwrite = async {
                sleep(Duration::from_millis(200)).await;
                second.write(0, noise(1, 200_000)).await.unwrap();
                let restart = async {
                    sleep(Duration::from_millis(200)).await;
                    cluster.network.flips_in_bulk.set(flips);
                    cluster.start(replica);
                };
                tokio::join!(second.commit(), restart).0.unwrap();
            };
            tokio::join!(first.commit(), overwrite).0.unwrap();
            assert_eq!(cluster.network.flips_in_bulk.get(), 0);
            cluster.lose(owner);
            assert!(cluster.program(Rank(3)).read_file(&name).await.unwrap() == noise(1, 200_000));
        });
    }
}

#[test]
fn the_check_finds_lost_records_and_copies_them_again() {
    simulate(Setup::ample(NODES, 2), async |cluster| {
        let (program, names) =
            (cluster.program(Rank(0)), [1, 2, 3].map(|rank| name_on(Rank(rank))));
        let mut inos = Vec::new();
        for name in &names {
            program.write_file(name, noise(0, 10)).await.unwrap();
            inos.push(program.stat(name).await.unwrap().ino);
        }
        let hash = name_hash(Ino::ROOT, names[1].as_bytes());
        for (rank, partition, loss) in [
            (1, 1, Batch::default().delete::<Inode>(inos[0].0, 0)),
            (2, 2, Batch::of(vec![(Key::new(Table::Entry, Ino::ROOT.0, hash), None)])),
            (0, 3, Batch::default().delete::<Inode>(inos[2].0, 0)),
        ] {
            let copy =
                cluster.node(Rank(rank)).unwrap().server.copy_of(Partition(partition)).unwrap();
            copy.metadata.commit_unreplicated(loss).unwrap();
        }
        let report = program
            .call(async |node, _| Ok(crate::control::check(&node.dependencies.rpc).await))
            .await
            .unwrap();
        let damaged: Vec<&String> = report.damaged.iter().map(|finding| &finding.path).collect();
        assert_eq!(damaged, [&names[0], &names[1]]);
        cluster.lose(Rank(3));
        assert_eq!(program.read_file(&names[2]).await.unwrap(), noise(0, 10));
    });
}

#[test]
fn a_change_that_a_kill_interrupts_at_any_moment_succeeds_once() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (program, name) = (cluster.program(Rank(1)), name_on(Rank(2)));
        for moment_ms in 0..12 {
            let (draft, victim) = (name_on(Rank(3)), Rank(1 + moment_ms as u16 % 2));
            let interrupt = async |change: futures::future::LocalBoxFuture<'_, Result<()>>| {
                let kill = async {
                    sleep(Duration::from_millis(moment_ms / 2)).await;
                    cluster.kill(victim);
                    cluster.start(victim);
                };
                // The caller is slow to come back, so that recovery acts first.
                let delay = async {
                    sleep(Duration::from_millis(moment_ms / 2)).await;
                    cluster.network.block(Rank(1), Rank(2));
                    sleep(Duration::from_secs(1)).await;
                    cluster.network.unblock(Rank(1), Rank(2));
                };
                tokio::join!(change, kill, delay).0.unwrap();
            };
            interrupt(Box::pin(program.make_directory(&draft))).await;
            interrupt(Box::pin(program.rename(&draft, &name, libc::RENAME_NOREPLACE))).await;
            interrupt(Box::pin(program.remove(&name, true))).await;
            assert_eq!(program.list(".").await.unwrap(), [""; 0]);
        }
    });
}

/// As a static program writes, straight into the backing file.
#[test]
fn a_block_that_fills_while_the_backing_file_is_being_scanned_is_committed_whole() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, owner, mapper) = (name_on(Rank(0)), Rank(0), Rank(1));
        let file = cluster.program(mapper).open(&name, libc::O_CREAT | libc::O_RDWR).await.unwrap();
        let end =
            (1..).find(|chunk| chunk_owner(file.ino, *chunk) != mapper).unwrap() * CHUNK_BYTES + 1;
        let bytes = noise(0, end + 10_000);
        file.map(0, 2 * end, true).await.unwrap();
        file.write_backing_file(0, &bytes[..end as usize]);

        // The scan has taken the backing file's length, and waits for its first chunk to be stored.
        cluster.network.block(mapper, owner);
        let grow = async {
            sleep(Duration::from_millis(100)).await;
            file.write_backing_file(end, &bytes[end as usize..]);
            cluster.network.unblock(mapper, owner);
        };
        tokio::join!(file.commit(), grow).0.unwrap();
        file.commit().await.unwrap();
        assert!(cluster.program(Rank(2)).read_file(&name).await.unwrap() == bytes);
    });
}

#[test]
fn a_mapping_is_refreshed_though_its_node_asks_while_another_is_being_recalled() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let name = name_on(Rank(0));
        let open = async |rank| {
            cluster.program(Rank(rank)).open(&name, libc::O_CREAT | libc::O_RDWR).await.unwrap()
        };
        let writer = open(0).await;
        writer.write(0, noise(0, 100)).await.unwrap();
        writer.commit().await.unwrap();
        let (mapped, _slow) = (open(1).await, open(2).await);
        mapped.map(0, 100, false).await.unwrap();

        cluster.network.block(Rank(0), Rank(2));
        writer.write(0, noise(1, 100)).await.unwrap();
        let meanwhile = async {
            sleep(Duration::from_millis(100)).await;
            mapped.stat().await.unwrap();
            cluster.network.unblock(Rank(0), Rank(2));
        };
        tokio::join!(writer.commit(), meanwhile).0.unwrap();
        assert_eq!(mapped.read_backing_file(0, 100), noise(1, 100));
    });
}
