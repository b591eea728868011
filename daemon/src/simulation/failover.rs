//! Scenes in which the others go on without a node: how long that takes, and what it costs.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use libc::{O_CREAT, O_RDWR};
use mayfly_protocol::{Errno, LockMode, Partition, Rank};
use mayfly_staging::{Location, Options};
use mayfly_storage::chunks::Extent;
use tokio::time::{Instant, sleep};

use super::agreement::assert_same;
use super::cluster::{Cluster, DEADLINE, Setup, simulate};
use super::faults::Fault;
use super::program::Program;
use super::scenes::{NODES, name_after, name_on};
use super::script::noise;
use crate::node::Node;

const FILES: u64 = 24;

fn content(file: u64) -> Bytes {
    noise(file, if file.is_multiple_of(8) { 2_500_000 } else { 3000 })
}

async fn fill(cluster: &Rc<Cluster>) {
    for file in 0..FILES {
        let program = cluster.program(Rank(file as u16 % cluster.setup.nodes));
        program.write_file(&file.to_string(), content(file)).await.unwrap();
    }
    sleep(DEADLINE / 10).await;
}

/// Reads and rewrites every file at once.
async fn use_all(program: &Program) {
    let check = async |file: u64| {
        assert_same(&program.read_file(&file.to_string()).await.unwrap(), &content(file), "a file");
        program.write_file(&file.to_string(), content(file)).await.unwrap();
    };
    join_all((0..FILES).map(check)).await;
}

#[test]
fn programs_pause_for_less_than_the_deadline_and_outlive_one_loss_after_another() {
    for seed in 0..4 {
        simulate(Setup { seed, is_drained: seed > 1, ..Setup::ample(5, 2) }, async |cluster| {
            fill(cluster).await;
            for rank in [0, 1, 4].map(Rank) {
                let began = Instant::now();
                cluster.vanish(rank, &mut cluster.random());
                use_all(&cluster.program(Rank(2))).await;
                assert!(began.elapsed() < DEADLINE, "a pause of {:?}", began.elapsed());
                sleep(DEADLINE).await;
                assert!(cluster.is_mended(), "{:?}", cluster.map());
            }
        });
    }
}

#[test]
fn every_node_is_replaced_in_turn() {
    simulate(Setup::ample(3, 2), async |cluster| {
        fill(cluster).await;
        for rank in cluster.ranks().chain(cluster.ranks()) {
            cluster.lose(rank);
            cluster.replace(rank);
            sleep(2 * DEADLINE).await;
            assert!(cluster.is_mended(), "{:?}", cluster.map());
            use_all(&cluster.program(rank)).await;
        }
    });
}

#[test]
fn a_replacement_is_not_blamed_for_the_silence_before_it() {
    for pause_s in (19..32).step_by(2) {
        simulate(Setup::ample(3, 2), async |cluster| {
            fill(cluster).await;
            cluster.lose(Rank(0));
            let replace = async {
                sleep(Duration::from_secs(pause_s)).await;
                cluster.replace(Rank(0));
            };
            let work = async {
                for turn in 0..400 {
                    cluster
                        .program(Rank(1))
                        .write_file(&format!("new-{turn}"), content(1))
                        .await
                        .unwrap();
                    sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::join!(replace, work);
        });
    }
}

#[test]
fn a_node_that_was_paused_has_lost_its_lock_and_cannot_write_under_it() {
    simulate(Setup::ample(3, 2), async |cluster| {
        fill(cluster).await;
        let open = async |rank| {
            cluster.program(Rank(rank)).open("guarded", O_CREAT | O_RDWR).await.unwrap()
        };
        let (first, second, third) = (open(0).await, open(1).await, open(2).await);
        first.lock(LockMode::Exclusive).await.unwrap();
        let take_over = async {
            second.lock(LockMode::Exclusive).await.unwrap();
            second.write(0, "new".into()).await.unwrap();
            second.commit().await.unwrap();
            cluster.post(Rank(0), first.ino, Extent::data(0, "old".into()));
        };
        tokio::join!(cluster.pause(Rank(0), 2 * DEADLINE), take_over);
        assert_eq!(first.commit().await.unwrap_err().errno, Errno::EIO);
        drop(first);
        sleep(DEADLINE).await;
        for file in [third, open(0).await] {
            assert_eq!(file.read(0, 9).await.unwrap(), b"new");
        }
        use_all(&cluster.program(Rank(0))).await;
    });
}

#[test]
fn a_lost_nodes_last_rename_does_not_replace_a_later_file() {
    for seed in 0..4 {
        simulate(Setup { seed, ..Setup::ample(NODES, 2) }, async |cluster| {
            // The draft's owner has its second copy on the node that is lost, and waits for that.
            let (owner, lost, survivor) = (Rank(1), Rank(2), cluster.program(Rank(0)));
            let (draft, next_draft) = (name_on(owner), name_after(Rank(3), "draft"));
            let latest = name_after(Rank(3), "latest");
            fill(cluster).await;
            survivor.write_file(&draft, "old".into()).await.unwrap();
            let doomed = cluster.program(lost);
            cluster.network.stall(owner, lost, DEADLINE);
            let lose = async {
                let copy = &cluster.node(owner).unwrap().server.copy_of(Partition(owner.0));
                let backlog = &copy.as_ref().unwrap().metadata.backlog;
                let before = backlog.last_serial();
                while backlog.last_serial() == before {
                    sleep(Duration::from_millis(1)).await;
                }
                cluster.network.drop_all(owner, lost);
                cluster.vanish(lost, &mut cluster.random());
            };
            assert!(tokio::join!(doomed.rename(&draft, &latest, 0), lose).0.is_err());
            survivor.write_file(&next_draft, "new".into()).await.unwrap();
            survivor.rename(&next_draft, &latest, 0).await.unwrap();
            sleep(2 * DEADLINE).await;
            assert_eq!(survivor.read_file(&latest).await.unwrap(), b"new");
            assert_eq!(survivor.read_file(&draft).await.unwrap(), b"old");
        });
    }
}

#[test]
fn without_room_for_second_copies_the_job_goes_on_and_says_so() {
    simulate(Setup { capacity_bytes: 16 << 20, ..Setup::ample(3, 2) }, async |cluster| {
        let program = cluster.program(Rank(0));
        for file in 0..36 {
            program.write_file(&format!("f{file}"), noise(file, 500_000)).await.unwrap();
        }
        let status = |rank| cluster.node(Rank(rank)).unwrap().server.single_copies();
        cluster.lose(Rank(2));
        sleep(2 * DEADLINE).await;
        assert!(
            [0, 1].map(status).iter().any(|it| it.recopy_lacks_room && it.single_copy_bytes > 0)
        );
        for file in 0..18 {
            program.remove(&format!("f{file}"), false).await.unwrap();
        }
        program.write_file("more", noise(0, 500_000)).await.unwrap();
        sleep(2 * DEADLINE).await;
        assert!(
            cluster.is_mended() && [0, 1].map(status).iter().all(|it| it.single_copy_bytes == 0)
        );
    });
}

#[test]
fn a_drain_outlives_its_leader_and_follows_the_renames_of_what_that_one_has_saved() {
    for is_lost in [true, false] {
        simulate(Setup::ample(3, 2), async |cluster| {
            let (program, out) = (cluster.program(Rank(1)), cluster.dir().join("out"));
            let to = Location::Path(out.clone().into());
            let start = async move |node: &Node| {
                node.staging.start_drain(b"", &to, &Options::default()).await
            };
            cluster.run(Rank(1), start).await.unwrap().unwrap();
            let drained = async || {
                let outcome = cluster
                    .run(Rank(2), async |node: &Node| node.staging.wait_for_drains().await)
                    .await
                    .unwrap();
                assert!(outcome.is_complete(), "{outcome:?}");
                BTreeSet::from_iter(
                    std::fs::read_dir(&out)
                        .unwrap()
                        .map(|it| it.unwrap().file_name().into_string().unwrap()),
                )
            };
            program.write_file("draft", content(0)).await.unwrap();
            assert!(drained().await.iter().eq(["draft"]));
            let depart = async {
                if is_lost {
                    cluster.lose(Rank(0))
                } else {
                    cluster.pause(Rank(0), 2 * DEADLINE).await
                }
            };
            let work = async {
                program.rename("draft", "first", 0).await.unwrap();
                program.write_file("second", content(8)).await.unwrap();
                assert!(drained().await.iter().eq(["first", "second"]));
            };
            tokio::join!(depart, work);
            sleep(DEADLINE).await;
            assert!(drained().await.iter().eq(["first", "second"]));
            assert!(std::fs::read(out.join("first")).unwrap() == content(0));
        });
    }
}

#[test]
fn a_bare_majority_elects_the_one_voter_whose_log_is_whole() {
    for seed in 0..12 {
        simulate(Setup { seed, ..Setup::ample(5, 2) }, async |cluster| {
            fill(cluster).await;
            cluster.lose(Rank(3));
            // Second copies keep all the voters proposing.
            while !cluster.can_spare(Rank(1)) {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(10 * seed)).await;
            cluster.lose(Rank(1));
            cluster.suffer(Fault::Isolation, [Rank(4); 2], DEADLINE).await;
            sleep(DEADLINE / 2).await;
            assert!(cluster.map().is_out(Rank(1)));
        });
    }
}
