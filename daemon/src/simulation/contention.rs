//! Contention: programs on several nodes use the same files at once, and a promise must hold.
//!
//! A call that a fault has made fail may or may not have taken effect, but undoes no later one.
//! One that returned must have.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fastrand::Rng;
use futures::future::LocalBoxFuture;
use libc::{O_CREAT, O_RDONLY, O_RDWR, O_TRUNC};
use mayfly_base::{Error, Result};
use mayfly_cluster::Tenure;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Errno, Ino, LockMode};

use super::aftermath::{removals_spare_newer_files, saved_bytes_stay};
use super::agreement::assert_same;
use super::cluster::DEADLINE;
use super::program::{Descriptor, Program};
use super::rivals::{RIVALS, ROUNDS, Turn, compete, unless_raced};
use super::scenario::Scenario;
use super::script::noise;

pub(super) type Workload = for<'a> fn(&'a Scenario) -> LocalBoxFuture<'a, ()>;

pub(super) const WORKLOADS: [Workload; 10] = [
    |scenario| Box::pin(saved_bytes_stay(scenario)),
    |scenario| Box::pin(removals_spare_newer_files(scenario)),
    |scenario| Box::pin(appends_land_once(scenario)),
    |scenario| Box::pin(checkpoints_are_whole(scenario)),
    |scenario| Box::pin(renames_keep_every_name(scenario)),
    |scenario| Box::pin(locks_exclude(scenario)),
    |scenario| Box::pin(stripes_do_not_clash(scenario)),
    |scenario| Box::pin(rewrites_show_no_zeros(scenario)),
    |scenario| Box::pin(churn(scenario)),
    |scenario| Box::pin(super::mappers::mappers_keep_their_bytes(scenario)),
];

async fn appends_land_once(scenario: &Scenario) {
    const RECORD_BYTES: u64 = 700;
    const START: u64 = CHUNK_BYTES - 5 * RECORD_BYTES - 1;
    let file = scenario.anyone().open("log", O_CREAT | O_RDWR).await.unwrap();
    file.change(AttrChange { size: Some(START), ..AttrChange::default() }).await.unwrap();
    drop(file);
    let acknowledged = RefCell::new(Vec::new());
    compete(scenario, "append", async |Turn { program, rival, round, .. }| {
        let record = noise(rival * ROUNDS + round, RECORD_BYTES);
        let end = program.open("log", O_RDWR).await?.append(record.clone()).await?;
        acknowledged.borrow_mut().push((end, record));
        Ok(())
    })
    .await;
    let log = scenario.anyone().read_file("log").await.unwrap();
    for (end, record) in acknowledged.take() {
        assert_same(&log[(end - RECORD_BYTES) as usize..end as usize], &record, "a record");
    }
    let mut unused: BTreeSet<Bytes> =
        (0..RIVALS * ROUNDS).map(|salt| noise(salt, RECORD_BYTES)).collect();
    for record in log[START as usize..].chunks(RECORD_BYTES as usize) {
        assert!(unused.remove(record), "a record is torn, or was appended twice");
    }
}

/// A file that is replaced by a rename is always there, whole, and never goes back in time.
async fn checkpoints_are_whole(scenario: &Scenario) {
    const PARTS: [u64; 3] = [8, CHUNK_BYTES - 2000, 2 * CHUNK_BYTES];
    const PART_BYTES: u64 = 5000;
    let save = async |program: Program, version: u64| {
        let draft = format!("checkpoint-{version}");
        let file = program.open(&draft, O_CREAT | O_RDWR).await?;
        file.write(0, version.to_le_bytes().to_vec().into()).await?;
        for offset in PARTS {
            file.write(offset, noise(version + offset, PART_BYTES)).await?;
        }
        file.commit().await?;
        program.rename(&draft, "checkpoint", 0).await
    };
    let load = async |program: Program| {
        let file = program.open("checkpoint", O_RDONLY).await?;
        let version = u64::from_le_bytes(file.read(0, 8).await?.try_into().unwrap());
        for offset in PARTS {
            let part = file.read(offset, PART_BYTES).await?;
            assert_same(&part, &noise(version + offset, PART_BYTES), "a checkpoint");
        }
        Ok::<_, Error>(version)
    };
    save(scenario.anyone(), 0).await.unwrap();
    let saved = Cell::new(0);
    compete(scenario, "checkpoint", async |Turn { program, rival, round, .. }| {
        if rival == 0 {
            save(program, round + 1).await?;
            saved.set(round + 1);
            return Ok(());
        }
        for _ in 0..3 {
            let floor = saved.get();
            let version = load(program.clone()).await?;
            assert!(version >= floor, "read checkpoint {version} after {floor}");
        }
        Ok(())
    })
    .await;
    assert!(load(scenario.anyone()).await.unwrap() >= saved.get());
}

/// Files, and directories that move into each other, each keep exactly one name below the top.
async fn renames_keep_every_name(scenario: &Scenario) {
    const DIRECTORIES: usize = 3;
    const TOKENS: usize = 5;
    let program = scenario.anyone();
    program.make_directory("tokens").await.unwrap();
    let mut places: Vec<Ino> = vec![program.stat("tokens").await.unwrap().ino];
    for token in 0..TOKENS {
        let path = format!("tokens/{token}a");
        if token < DIRECTORIES {
            program.make_directory(&path).await.unwrap();
            places.push(program.stat(&path).await.unwrap().ino);
        } else {
            program.write_file(&path, noise(0, 10)).await.unwrap();
        }
    }
    compete(scenario, "rename", async |Turn { program, mut random, .. }| {
        let token = random.usize(..TOKENS);
        let (to, new) =
            (*random.choice(&places).unwrap(), format!("{token}{}", random.char('a'..='b')));
        for (&from, letter) in places.iter().flat_map(|place| [(place, 'a'), (place, 'b')]) {
            let (old, new) = (format!("{token}{letter}"), new.clone());
            let rename = program.call(async move |node, caller| {
                node.vfs.names.rename(caller, (from, old.as_bytes()), (to, new.as_bytes()), 0).await
            });
            unless_raced(rename.await, &[Errno::ENOENT, Errno::EINVAL])?;
        }
        Ok(())
    })
    .await;
    let tree = scenario.anyone().tree("tokens").await.unwrap();
    let mut found: Vec<u8> =
        tree.keys().map(|path| path.as_bytes()[path.len() - 2] - b'0').collect();
    found.sort_unstable();
    if scenario.has_lost_a_node() {
        // A rename that the lost node was part of can leave both names.
        found.dedup();
    }
    assert_eq!(found, Vec::from_iter(0..TOKENS as u8), "{tree:?}");
}

/// A lock has one holder at a time, who sees what the last one wrote.
async fn locks_exclude(scenario: &Scenario) {
    let read = async |file: &Descriptor| file.read(0, 1).await.map(|bytes| bytes[0]);
    scenario.anyone().write_file("counter", vec![0].into()).await.unwrap();
    let (holders, counted, in_doubt) =
        (RefCell::new(BTreeMap::new()), Cell::new(0), Cell::new(false));
    compete(scenario, "lock", async |Turn { program, rival, mut random, .. }| {
        let file = program.open("counter", O_RDWR).await?;
        let tenure = scenario.cluster.map().tenure(program.rank);
        file.lock(LockMode::Exclusive).await?;
        holders.borrow_mut().insert(rival, (program.clone(), tenure));
        let map = scenario.cluster.map();
        let lasts =
            |(program, tenure): &&(Program, Tenure)| program.is_alive() && map.has_lasted(*tenure);
        assert!(holders.borrow().values().filter(lasts).count() < 2, "two hold the lock");
        let doubt = || {
            in_doubt
                .update(|in_doubt| in_doubt || scenario.may_fail() && holders.borrow().len() > 1)
        };
        let count = async {
            let count = read(&file).await?;
            doubt();
            assert!(in_doubt.get() || count == counted.get(), "read {count}, not {counted:?}");
            counted.set(count + 1);
            file.write(0, vec![count + 1].into()).await
        };
        let count = count.await;
        holders.borrow_mut().remove(&rival);
        in_doubt.update(|in_doubt| in_doubt || scenario.may_fail());
        // A holder that dies leaves its write to be committed by whoever wants the lock.
        if random.bool() { count.and(file.lock(LockMode::Unlocked).await) } else { count }
    })
    .await;
    let count = read(&scenario.anyone().open("counter", O_RDONLY).await.unwrap()).await.unwrap();
    assert!(in_doubt.get() || count == counted.get(), "the count is {count}, not {counted:?}");
}

/// Writers of different bytes never harm each other, and a commit shows through open files.
async fn stripes_do_not_clash(scenario: &Scenario) {
    const STRIPE_BYTES: u64 = 1500;
    let offset = |stripe| CHUNK_BYTES - 7 * STRIPE_BYTES - 1 + stripe * STRIPE_BYTES;
    let mut readers = Vec::new();
    for _ in 0..2 {
        readers.push(scenario.anyone().open("stripes", O_CREAT | O_RDWR).await.unwrap());
    }
    let verify = async |file: &Descriptor, stripe| {
        let bytes = file.read(offset(stripe), STRIPE_BYTES).await?;
        assert_same(&bytes, &noise(stripe, STRIPE_BYTES), "a stripe");
        Ok::<_, Error>(())
    };
    let committed = RefCell::new(Vec::new());
    compete(scenario, "stripe", async |Turn { program, rival, round, mut random }| {
        let (file, stripe) = (program.open("stripes", O_RDWR).await?, round * RIVALS + rival);
        file.write(offset(stripe), noise(stripe, STRIPE_BYTES)).await?;
        file.commit().await?;
        committed.borrow_mut().push(stripe);
        verify(random.choice(&readers).unwrap(), stripe).await
    })
    .await;
    // A node that has lost a write refuses reads until all its programs have closed the file.
    drop(readers);
    tokio::time::sleep(DEADLINE).await;
    let file = scenario.anyone().open("stripes", O_RDONLY).await.unwrap();
    for stripe in committed.take() {
        verify(&file, stripe).await.unwrap();
    }
}

/// A file that is truncated and written anew may read short, but never as zeros.
async fn rewrites_show_no_zeros(scenario: &Scenario) {
    scenario.anyone().write_file("rewritten", vec![1; 9000].into()).await.unwrap();
    compete(scenario, "rewrite", async |Turn { program, rival, mut random, .. }| {
        if rival == 0 {
            let length = random.choice([100, 9000, 9000, 300_000, 1_100_000]).unwrap();
            return program.write_file("rewritten", vec![2; length].into()).await;
        }
        for _ in 0..3 {
            let bytes = program.read_file("rewritten").await?;
            assert!(!bytes.contains(&0), "zeros among {} bytes", bytes.len());
        }
        Ok(())
    })
    .await;
}

/// Anything at all on a few names. The check and the search for leaks judge what is left.
async fn churn(scenario: &Scenario) {
    use Errno as E;
    const RACED: [Errno; 7] =
        [E::ENOENT, E::EEXIST, E::ENOTDIR, E::EISDIR, E::ENOTEMPTY, E::EINVAL, E::EPERM];
    scenario.anyone().make_directory("churn").await.unwrap();
    compete(scenario, "churn", async |Turn { program, mut random, .. }| {
        for _ in 0..6 {
            let mut path = || {
                format!("churn/{}", random.choice(["a", "b", "c", "a/a", "a/b", "b/a"]).unwrap())
            };
            let (path, other, choice) = (path(), path(), random.u8(..11));
            scenario
                .cluster
                .note(format!("churn on node {}: {choice} {path} {other}", program.rank));
            let done = match choice {
                0 | 1 => program.make_directory(&path).await,
                2 => program.remove(&path, true).await,
                3 => program.remove(&path, false).await,
                4..=6 => program.rename(&path, &other, 0).await,
                7 => program.link(&path, &other).await,
                8 => program.read_file(&path).await.map(drop),
                _ => scribble(&program, &path, &mut random).await,
            };
            unless_raced(done, &RACED)?;
        }
        Ok(())
    })
    .await;
}

/// Leaves its writes uncommitted half of the time, as a program that is killed does.
async fn scribble(program: &Program, path: &str, random: &mut Rng) -> Result<()> {
    let file =
        program.open(path, O_CREAT | O_RDWR | if random.bool() { O_TRUNC } else { 0 }).await?;
    let offset = random.u64(..3) * CHUNK_BYTES + random.u64(..5000);
    file.write(offset, noise(offset, 5000)).await?;
    match random.u8(..4) {
        0 => file.commit().await,
        1 => file.append(noise(0, 100)).await.map(drop),
        2 => file.read(offset, 5000).await.map(drop),
        _ => Ok(()),
    }
}
