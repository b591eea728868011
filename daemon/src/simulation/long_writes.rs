//! Long runs of writes, which have several batches on their way at once.

use std::time::Duration;

use libc::{O_CREAT, O_RDWR};
use mayfly_protocol::limits::{CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{AttrChange, Errno, Rank};
use tokio::time::sleep;

use super::cluster::{DEADLINE, Setup, simulate};
use super::scenes::{NODES, chunk_owner, owner_of};
use super::script::noise;

#[test]
fn the_last_write_to_each_byte_wins_over_kills_and_damage() {
    for seed in 0..10 {
        let setup =
            Setup { seed, is_drained: seed >= 6, ..Setup::ample(NODES, 1 + seed as u8 % 2) };
        simulate(setup, async |cluster| {
            let flags = libc::O_CREAT | libc::O_RDWR;
            let file = cluster.program(Rank(1)).open("long", flags).await.unwrap();
            let (mut random, mut model, mut end) = (cluster.random(), Vec::new(), 0);
            let mut flips = 0;
            for salt in 0..24 {
                let start = if random.u8(..3) == 0 { random.usize(end / 2..=end) } else { end };
                let bytes = noise(salt, random.u64(CHUNK_BYTES / 2..CHUNK_BYTES * 5 / 4));
                end = start + bytes.len();
                model.resize(model.len().max(end), 0);
                model[start..end].copy_from_slice(&bytes);
                file.write(start as u64, bytes).await.unwrap();
                sleep(Duration::from_millis(random.u64(..6))).await;
                match random.u16(..8 * NODES) {
                    victim @ ..NODES => {
                        cluster.kill(Rank(victim));
                        cluster.start(Rank(victim));
                    }
                    // The batch is sent again, behind those that have followed it.
                    ..12 if cluster.setup.copies == 1 => {
                        // One that is damaged three times is given up.
                        if flips % 2 == 0 {
                            file.call(async |node, ino| node.vfs.writer.flush(ino).await)
                                .await
                                .unwrap();
                        }
                        flips += 1;
                        cluster.network.flips_in_bulk.set(1);
                    }
                    _ => {}
                }
            }
            assert_eq!(file.stat().await.unwrap().size, model.len() as u64);
            file.commit().await.unwrap();
            assert!(cluster.program(Rank(2)).read_file("long").await.unwrap() == model);
        });
    }
}

#[test]
fn writes_that_overtake_a_lost_one_add_no_size_and_can_be_truncated() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (writer, flags) = (Rank(1), libc::O_CREAT | libc::O_RDWR);
        let file = cluster.program(writer).open("long", flags).await.unwrap();
        let owner = |pair| chunk_owner(file.ino, 2 * pair);
        let is_gap = |pair: &u64| {
            ![writer, owner_of(file.ino), owner(pair - 1), owner(pair + 1)].contains(&owner(*pair))
        };
        let gap = (2..).find(is_gap).unwrap();
        let write = async |pair| file.write(pair * PAIR_BYTES, noise(pair, PAIR_BYTES)).await;
        write(gap - 1).await.unwrap();
        file.call(async |node, ino| node.vfs.writer.flush(ino).await).await.unwrap();

        cluster.network.block(writer, owner(gap));
        write(gap).await.unwrap();
        write(gap + 1).await.unwrap();
        sleep(Duration::from_secs(1)).await;
        let is_stored = async |pair| {
            let chunks = cluster.node(owner(pair)).unwrap().dependencies.chunks;
            !chunks.native.checksums(file.ino, 2 * pair).await.unwrap().is_empty()
        };
        assert!(is_stored(gap + 1).await && !is_stored(gap).await);

        assert_eq!(file.commit().await.unwrap_err().errno, Errno::EIO);
        cluster.network.unblock(writer, owner(gap));
        sleep(DEADLINE).await;
        let other = cluster.program(Rank(2)).open("long", flags).await.unwrap();
        assert_eq!(other.stat().await.unwrap().size, gap * PAIR_BYTES);
        for size in [gap, gap + 2].map(|pairs| Some(pairs * PAIR_BYTES)) {
            other.change(AttrChange { size, ..AttrChange::default() }).await.unwrap();
        }
        let beyond = other.read(gap * PAIR_BYTES, 2 * PAIR_BYTES).await.unwrap();
        assert!(beyond == vec![0; 2 * PAIR_BYTES as usize]);
    });
}

#[test]
fn only_a_truncation_to_before_a_lost_write_clears_its_error() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (writer, flags) = (Rank(1), libc::O_CREAT | libc::O_RDWR);
        let file = cluster.program(writer).open("long", flags).await.unwrap();
        let is_remote =
            |chunk: &u64| ![writer, owner_of(file.ino)].contains(&chunk_owner(file.ino, *chunk));
        let chunk = (2..).find(is_remote).unwrap();
        let (offset, owner) = (chunk * CHUNK_BYTES, chunk_owner(file.ino, chunk));
        file.write(offset, noise(0, 1000)).await.unwrap();
        file.commit().await.unwrap();

        cluster.network.block(writer, owner);
        file.write(offset + 100, noise(1, 100)).await.unwrap();
        assert_eq!(file.commit().await.unwrap_err().errno, Errno::EIO);
        cluster.network.unblock(writer, owner);
        sleep(DEADLINE).await;
        for (kept, is_sound) in [(500, false), (100, true)] {
            let size = Some(offset + kept);
            file.change(AttrChange { size, ..AttrChange::default() }).await.unwrap();
            let inode = file.call(async |node, ino| node.vfs.attributes.inode(ino).await).await;
            assert_eq!(
                [inode.unwrap().failed.is_none(), file.commit().await.is_ok()],
                [is_sound; 2]
            );
        }
    });
}

#[test]
fn a_lost_write_is_reported_over_a_kill_until_a_truncation_mends_the_file() {
    simulate(Setup { capacity_bytes: 1 << 20, ..Setup::ample(2, 1) }, async |cluster| {
        let restart = || (cluster.kill(Rank(0)), cluster.start(Rank(0)));
        let file = cluster.program(Rank(0)).open("file", O_CREAT | O_RDWR).await.unwrap();
        for pair in 0..2 {
            _ = file.write(pair * PAIR_BYTES, noise(pair, PAIR_BYTES)).await;
        }
        // The daemon commits by itself meanwhile.
        sleep(DEADLINE).await;
        restart();
        assert_eq!(file.commit().await.unwrap_err().errno, Errno::ENOSPC);
        file.change(AttrChange { size: Some(0), ..AttrChange::default() }).await.unwrap();
        restart();
        file.write(0, "new".into()).await.unwrap();
        file.commit().await.unwrap();
    });
}
