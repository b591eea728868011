//! Several nodes map one file for writing, and each changes bytes of its own in the same blocks.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use libc::{O_CREAT, O_RDONLY, O_RDWR};
use mayfly_base::Result;
use mayfly_protocol::limits::{BLOCK_BYTES, PAIR_BYTES};
use mayfly_protocol::{AttrChange, Rank};
use mayfly_storage::chunks::Extent;
use mayfly_vfs::Origin;
use tokio::time::sleep;

use super::agreement::assert_same;
use super::cluster::{Setup, simulate};
use super::program::Descriptor;
use super::scenario::Scenario;
use super::scenes::name_on;

const RIVALS: u64 = 3;
const ROUNDS: u64 = 5;
/// The array lies in chunks of two owners, and ends inside a block.
const START: u64 = PAIR_BYTES - BLOCK_BYTES;
const BYTES: u64 = 2 * BLOCK_BYTES + 300;
/// So few that a byte often gets an earlier value back.
const VALUES: u8 = 3;

/// The bytes of the array that one rival writes: every third cell.
struct Column {
    rival: u64,
    cell_bytes: u64,
    /// What it has written, or `None` once a fault has left that in doubt.
    values: Option<Vec<u8>>,
}

impl Column {
    fn places(&self) -> impl Iterator<Item = u64> + use<> {
        let Column { rival, cell_bytes, .. } = *self;
        (0..BYTES).filter(move |at| at / cell_bytes % RIVALS == rival)
    }

    #[track_caller]
    fn check(&self, array: &[u8], what: &str) {
        let found: Vec<u8> = self.places().map(|at| array[at as usize]).collect();
        self.values.as_ref().inspect(|values| assert_same(&found, values, what));
    }

    async fn change(&mut self, file: &Descriptor, random: &mut Rng) -> Result<()> {
        let (mut places, first) = (self.places().enumerate(), random.usize(..2000));
        for (index, at) in places.by_ref().skip(first).take(random.usize(1..1500)) {
            let value = random.u8(..VALUES);
            if random.u16(..500) == 0 {
                file.write(START + at, vec![value].into()).await?;
            } else {
                file.write_backing_file(START + at, &[value]);
            }
            if let Some(values) = &mut self.values {
                values[index] = value;
            }
        }
        Ok(())
    }

    /// Maps the array on some node, changes and commits it a few times, and unmaps it.
    async fn visit(&mut self, scenario: &Scenario, random: &mut Rng) -> Result<()> {
        let file = scenario.anyone().open("array", O_RDWR).await?;
        scenario.cluster.note(format!("rival {} maps on node {}", self.rival, file.program.rank));
        file.map(START, BYTES, true).await?;
        for _ in 0..random.u8(1..4) {
            for _ in 0..2 {
                self.change(&file, random).await?;
                // Long enough, at times, for the daemon to find the changes by itself.
                let pause_ms = random.choice([1, 30, 1000]).unwrap();
                sleep(Duration::from_millis(random.u64(..pause_ms))).await;
                if !scenario.may_fail_on(file.program.rank) {
                    self.check(&file.read_backing_file(START, BYTES), "a rival's own mapping");
                }
            }
            file.commit().await?;
            if !scenario.may_fail_on(file.program.rank) {
                file.call(async |node, ino| node.vfs.writer.check_no_collision(ino)).await?;
                let elsewhere = scenario.anyone().open("array", O_RDONLY).await?;
                self.check(&elsewhere.read(START, BYTES).await?, "what a rival has committed");
            }
        }
        Ok(())
    }
}

pub(super) async fn mappers_keep_their_bytes(scenario: &Scenario) {
    let file = scenario.anyone().open("array", O_CREAT | O_RDWR).await.unwrap();
    file.change(AttrChange { size: Some(START + BYTES), ..AttrChange::default() }).await.unwrap();
    drop(file);
    let cell_bytes = scenario.cluster.random().choice([1, 7, 1000]).unwrap();
    let rival = async |rival| {
        let (mut column, mut random) =
            (Column { rival, cell_bytes, values: None }, scenario.cluster.random());
        column.values = Some(vec![0; column.places().count()]);
        for _ in 0..ROUNDS {
            if scenario.tolerated(column.visit(scenario, &mut random).await).is_none() {
                column.values = None;
                break;
            }
        }
        column
    };
    scenario.begin().await;
    let columns = join_all((0..RIVALS).map(rival)).await;
    scenario.end().await;
    let file = scenario.anyone().open("array", O_RDONLY).await.unwrap();
    let array = file.read(START, 2 * BYTES).await.unwrap();
    assert_eq!(array.len() as u64, BYTES);
    columns.iter().for_each(|column| column.check(&array, "a rival's bytes in the end"));
}

#[test]
fn a_store_that_a_scan_finds_does_not_undo_a_later_write() {
    for seed in 0..20 {
        simulate(Setup { seed, delay_ms_max: 8, ..Setup::ample(2, 1) }, async |cluster| {
            let mut files = Vec::new();
            for rank in cluster.ranks() {
                let file = cluster.program(rank).open("array", O_CREAT | O_RDWR).await.unwrap();
                file.write(0, vec![0; 2].into()).await.unwrap();
                file.commit().await.unwrap();
                file.map(0, 2, true).await.unwrap();
                files.push(file);
            }
            let file = &files[1];
            let node = cluster.node(Rank(1)).unwrap();
            let store_and_write = async {
                for value in 1..=50 {
                    file.write_backing_file(0, &[100 + value]);
                    node.vfs.writer.queue(
                        file.ino,
                        Extent::data(0, vec![value].into()),
                        Origin::Daemon,
                    );
                    sleep(Duration::from_millis(3)).await;
                }
                Ok(())
            };
            tokio::try_join!(store_and_write, file.commit()).unwrap();
            file.commit().await.unwrap();
            for rank in cluster.ranks() {
                cluster.node(rank).unwrap().vfs.writer.check_no_collision(file.ino).unwrap();
            }
            assert_eq!(files[0].read(0, 2).await.unwrap(), [50, 0]);
        });
    }
}

#[test]
fn a_mappers_last_scan_does_not_undo_a_write_that_comes_during_it() {
    for seed in 0..60 {
        simulate(Setup { seed, disk_delay_ms_max: 40, ..Setup::ample(2, 1) }, async |cluster| {
            let (name, mapper, other) = (name_on(Rank(0)), Rank(1), cluster.program(Rank(0)));
            let file = cluster.program(mapper).open(&name, O_CREAT | O_RDWR).await.unwrap();
            file.write(0, "..".into()).await.unwrap();
            file.map(0, 2, true).await.unwrap();
            file.write_backing_file(0, b"m");
            let (ino, pause) = (file.ino, Duration::from_millis(cluster.random().u64(..40)));
            drop(file);
            let write = async {
                sleep(pause).await;
                cluster.post(mapper, ino, Extent::data(1, "w".into()));
            };
            // Whoever looks the file up has the mapper see whether its writers have gone.
            tokio::join!(other.stat(&name), write).0.unwrap();
            cluster.run(mapper, async move |node| node.vfs.writer.commit(ino).await).await;
            assert_eq!(other.read_file(&name).await.unwrap(), b"mw");
        });
    }
}

#[test]
fn a_store_that_another_node_has_read_can_be_taken_back() {
    // Past what comes with a lookup.
    const AT: u64 = 200 * BLOCK_BYTES;
    simulate(Setup::ample(2, 1), async |cluster| {
        let (name, other) = (name_on(Rank(0)), cluster.program(Rank(1)));
        let file = cluster.program(Rank(0)).open(&name, O_CREAT | O_RDWR).await.unwrap();
        file.write(AT, "old".into()).await.unwrap();
        file.map(AT, 3, true).await.unwrap();
        file.commit().await.unwrap();
        let reader = other.open(&name, O_RDONLY).await.unwrap();
        file.commit().await.unwrap();
        file.write_backing_file(AT, b"new");
        assert_eq!(reader.read(AT, 3).await.unwrap(), b"new");
        file.write_backing_file(AT, b"old");
        file.commit().await.unwrap();
        assert_eq!(reader.read(AT, 3).await.unwrap(), b"old");
    });
}
