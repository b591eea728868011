//! Scenes in which a call is late or repeated, or a kill interrupts the recovery from another.

use std::time::Duration;

use libc::{O_CREAT, O_RDONLY, O_RDWR};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_storage::metadata::{Identity, MetadataStore};
use tokio::time::sleep;

use super::assert_check_finds_nothing;
use super::cluster::{DEADLINE, Setup, simulate};
use super::faults::Fault;
use super::scenes::{NODES, chunk_on, name_after, name_on};
use super::script::noise;

const MOMENT: Duration = Duration::from_millis(200);
const OWNER: Rank = Rank(0);

/// The owner gives up on a holder after a lease, and the link only after the deadline.
#[test]
fn a_truncation_that_reaches_a_holder_late_spares_the_chunks_that_it_has_since_been_given() {
    for fault in [Fault::Pair, Fault::OneWay, Fault::Stall] {
        for tenths in 6..12 {
            simulate(Setup::ample(NODES, 1), async |cluster| {
                let (name, holder, writer) = (name_on(OWNER), Rank(1), cluster.program(Rank(2)));
                writer.write_file(&name, noise(0, 10)).await.unwrap();
                let _held = cluster.program(holder).open(&name, O_RDONLY).await.unwrap();
                writer.write_file(&name, noise(0, 10)).await.unwrap();
                let offset = chunk_on(writer.stat(&name).await.unwrap().ino, holder) * CHUNK_BYTES;
                let rewrite = async {
                    let file = writer.open(&name, O_RDWR | libc::O_TRUNC).await.unwrap();
                    file.write(offset, noise(1, 10)).await.unwrap();
                    file.commit().await.unwrap();
                    file
                };
                let fault = cluster.suffer(fault, [OWNER, holder], DEADLINE * tenths / 10);
                let ((), file) = tokio::join!(biased; fault, rewrite);
                sleep(DEADLINE).await;
                assert_eq!(file.read(offset, 10).await.unwrap(), noise(1, 10));
            });
        }
    }
}

#[test]
fn a_write_that_has_failed_does_not_arrive_after_a_later_one() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, slow, owner) = (name_on(OWNER), Rank(1), Rank(2));
        let open = async |rank| cluster.program(rank).open(&name, O_CREAT | O_RDWR).await.unwrap();
        let (first, second) = (open(slow).await, open(Rank(3)).await);
        let offset = chunk_on(first.ino, owner) * CHUNK_BYTES;
        first.write(offset, noise(0, 10)).await.unwrap();
        first.commit().await.unwrap();

        cluster.network.block(slow, owner);
        first.write(offset, noise(1, 10)).await.unwrap();
        assert_eq!(first.commit().await.unwrap_err().errno, Errno::EIO);
        second.write(offset, noise(2, 10)).await.unwrap();
        second.commit().await.unwrap();
        cluster.network.unblock(slow, owner);
        sleep(DEADLINE).await;
        assert_eq!(open(OWNER).await.read(offset, 10).await.unwrap(), noise(2, 10));
    });
}

#[test]
fn changes_whose_replies_are_lost_apply_once_whoever_is_restarted() {
    let caller = Rank(1);
    for restarted in [&[][..], &[OWNER], &[caller], &[OWNER, caller]] {
        simulate(Setup { memory_bytes: 16 << 10, ..Setup::ample(NODES, 1) }, async |cluster| {
            let [log, removed] = ["log", "removed"].map(|stem| name_after(OWNER, stem));
            let (program, busy) = (cluster.program(caller), cluster.program(OWNER));
            let file = program.open(&log, O_CREAT | O_RDWR).await.unwrap();
            busy.write_file(&removed, noise(0, 10)).await.unwrap();
            file.append(noise(0, 10)).await.unwrap();
            sleep(DEADLINE / 10).await;
            program.stat(&removed).await.unwrap();

            cluster.network.stall(OWNER, caller, DEADLINE);
            let meanwhile = async {
                sleep(MOMENT).await;
                cluster.network.drop_all(caller, OWNER);
                cluster.network.block(caller, OWNER);
                let other = busy.open(&name_on(OWNER), O_CREAT | O_RDWR).await.unwrap();
                busy.open(&removed, O_CREAT | libc::O_EXCL).await.unwrap();
                for _ in 0..100 {
                    other.append(noise(0, 1)).await.unwrap();
                }
                for rank in restarted {
                    cluster.kill(*rank);
                    cluster.start(*rank);
                }
                cluster.network.drop_all(OWNER, caller);
                cluster.network.unblock(caller, OWNER);
            };
            let changes = (file.append(noise(1, 10)), program.remove(&removed, false));
            let (end, removal, ()) = tokio::join!(changes.0, changes.1, meanwhile);
            assert_eq!((end, removal), (Ok(20), Ok(())));
            assert_eq!(busy.stat(&log).await.unwrap().size, 20);
            busy.stat(&removed).await.unwrap();
        });
    }
}

#[test]
fn a_rename_that_has_failed_does_not_replace_a_later_file() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let program = cluster.program(OWNER);
        let [older, newer, latest] = [1, 2, 3].map(|rank| name_on(Rank(rank)));
        for (salt, name) in [(1, &older), (2, &newer)] {
            program.write_file(name, noise(salt, 10)).await.unwrap();
        }
        let renames = async {
            assert_eq!(program.rename(&older, &latest, 0).await.unwrap_err().errno, Errno::EIO);
            program.rename(&newer, &latest, 0).await.unwrap();
        };
        tokio::join!(biased; cluster.suffer(Fault::Pair, [Rank(1), Rank(3)], 2 * DEADLINE), renames);
        sleep(DEADLINE).await;
        assert_eq!(program.read_file(&latest).await.unwrap(), noise(2, 10));
        assert_eq!(program.read_file(&older).await.unwrap(), noise(1, 10));
    });
}

#[test]
fn a_writer_that_a_restarted_home_does_not_know_of_commits_no_bytes_that_were_cut() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, writer, other) = (name_on(OWNER), Rank(1), cluster.program(Rank(2)));
        other.write_file(&name, noise(0, 100)).await.unwrap();
        let file = cluster.program(writer).open(&name, O_RDWR).await.unwrap();
        file.write(0, noise(1, 100)).await.unwrap();
        file.call(async |node, ino| node.vfs.writer.flush(ino).await).await.unwrap();
        let truncate = async {
            cluster.kill(OWNER);
            cluster.start(OWNER);
            other.write_file(&name, noise(2, 10)).await.unwrap();
        };
        tokio::join!(biased; cluster.suffer(Fault::Pair, [OWNER, writer], 2 * DEADLINE), truncate);
        sleep(DEADLINE).await;
        assert_eq!(file.commit().await.unwrap_err().errno, Errno::EIO);
        assert_eq!(other.read_file(&name).await.unwrap(), noise(2, 10));
    });
}

#[test]
fn a_torn_write_is_mended_however_often_its_recovery_is_killed() {
    for failed_starts in 0..3 {
        simulate(Setup::ample(NODES, 1), async |cluster| {
            let (name, owner, length) = (name_on(OWNER), Rank(2), 3 * 4096);
            let file = cluster.program(Rank(1)).open(&name, O_CREAT | O_RDWR).await.unwrap();
            let offset = chunk_on(file.ino, owner) * CHUNK_BYTES;
            for salt in 0..2 {
                file.write(offset, noise(salt, length)).await.unwrap();
                file.commit().await.unwrap();
            }
            // The second write's checksums are in the journal, and only some of its bytes stored.
            let torn = [&noise(1, length)[..5000], &noise(0, length)[5000..]].concat();
            let at_owner = cluster.program(owner).open(&name, O_RDONLY).await.unwrap();
            at_owner.write_backing_file(offset, &torn);
            drop(at_owner);
            cluster.kill(owner);
            for _ in 0..failed_starts {
                Identity::renew(&MetadataStore::open(&cluster.scratch(owner), 1 << 20).unwrap())
                    .unwrap();
            }
            cluster.start(owner);
            let reader = cluster.program(Rank(3)).open(&name, O_RDONLY).await.unwrap();
            assert!(reader.read(offset, length).await.unwrap() == torn);
        });
    }
}

/// The directory's owner is still asking its members when the name's owner gives up and looks again.
#[test]
fn a_removal_that_outlasts_its_caller_leaves_no_name_without_a_directory() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (program, member) = (cluster.program(OWNER), Rank(3));
        let [born, name] = [1, 2].map(|rank| name_on(Rank(rank)));
        program.make_directory(&born).await.unwrap();
        program.rename(&born, &name, 0).await.unwrap();
        let directory: Ino = program.stat(&name).await.unwrap().ino;
        let map = cluster.node(OWNER).unwrap().dependencies.rpc.map();
        let is_at_member =
            |it: &String| map.primary(map.placement().name(directory, it.as_bytes())) == member;
        let inside = (0..).map(|serial| format!("{serial}")).find(is_at_member).unwrap();
        program.make_directory(&format!("{name}/{inside}")).await.unwrap();
        program.remove(&format!("{name}/{inside}"), true).await.unwrap();

        let restart = async {
            sleep(MOMENT).await;
            // The program's node is lost too, so nobody asks again.
            cluster.kill(OWNER);
            cluster.kill(Rank(2));
            cluster.start(Rank(2));
            sleep(DEADLINE * 7 / 10).await;
        };
        let slow_member = cluster.suffer(Fault::Pair, [Rank(1), member], DEADLINE * 3 / 4);
        let removal = tokio::time::timeout(MOMENT * 2, program.remove(&name, true));
        tokio::join!(biased; slow_member, removal, restart).1.unwrap_err();
        cluster.start(OWNER);
        sleep(DEADLINE).await;
        assert_eq!(program.list(".").await.unwrap(), [""; 0]);
        assert_check_finds_nothing(&program, None).await;
    });
}

#[test]
fn a_name_takes_no_new_file_while_a_node_may_still_find_the_one_before_the_last() {
    for is_removed in [false, true] {
        simulate(Setup::ample(NODES, 1), async |cluster| {
            let (program, reader) = (cluster.program(OWNER), cluster.program(Rank(3)));
            let [draft, name, born] = [0, 1, 2].map(|rank| name_on(Rank(rank)));
            let save = async |draft: &str, salt| {
                program.write_file(draft, noise(salt, 10)).await?;
                program.rename(draft, &name, 0).await
            };
            save(&born, 0).await.unwrap();
            let _held = reader.open(&name, O_RDONLY).await.unwrap();
            let changes = async {
                let interrupted = match is_removed {
                    true => program.remove(&name, false).await,
                    false => save(&draft, 1).await,
                };
                assert_eq!(interrupted.unwrap_err().errno, Errno::EIO);
                let refused = save(&name_after(OWNER, "refused"), 2).await;
                assert_eq!(refused.unwrap_err().errno, Errno::EIO);
            };
            let fault = cluster.suffer(Fault::Pair, [Rank(1), Rank(2)], 3 * DEADLINE);
            tokio::join!(biased; fault, changes);
            sleep(DEADLINE).await;
            save(&name_after(OWNER, "last"), 3).await.unwrap();
            assert_eq!(reader.read_file(&name).await.unwrap(), noise(3, 10));
        });
    }
}
