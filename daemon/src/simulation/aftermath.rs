//! Aftermath: whatever an earlier call does when it is late or repeated, what a later one has been
//! told is saved stays so.

use std::cell::RefCell;
use std::time::Duration;

use bytes::Bytes;
use libc::{O_CREAT, O_RDONLY, O_RDWR, O_TRUNC};
use mayfly_base::{Error, Result};
use mayfly_protocol::Errno;
use mayfly_protocol::limits::PAIR_BYTES;
use tokio::time::{Instant, sleep};

use super::agreement::assert_same;
use super::cluster::DEADLINE;
use super::program::Program;
use super::rivals::{RIVALS, Turn, compete, unless_raced};
use super::scenario::Scenario;
use super::script::noise;
use crate::node::Node;

const PART_BYTES: u64 = 5000;

/// For each rival, what it has last saved, unless it has begun another change since.
type Saved<T> = RefCell<[Option<T>; RIVALS as usize]>;

/// Each rival rewrites a file of its own from any node, after a truncation or in place. The file
/// has a part on most nodes when it is long, and other nodes keep it open.
pub(super) async fn saved_bytes_stay(scenario: &Scenario) {
    let path = |rival| format!("saved-{rival}");
    let part = |version: u64, index: u64| noise(version * 8 + index, PART_BYTES);
    let verify = async |program: Program, rival, (version, parts)| {
        let file = program.open(&path(rival), O_RDONLY).await?;
        for index in 0..parts {
            let (offset, expected) = (index * PAIR_BYTES, part(version, index));
            let what = format!("part {index} of {}", path(rival));
            assert_same(&file.read(offset, PART_BYTES).await?, &expected, &what);
            // A cached copy would hide damage at the owner.
            let stored = async move |node: &Node, ino| {
                node.vfs.reader.read_verified(ino, offset, PART_BYTES).await
            };
            assert_same(&file.call(stored).await?, &expected, &what);
        }
        Ok::<_, Error>(())
    };
    let mut readers = Vec::new();
    for rival in 0..RIVALS {
        scenario.anyone().write_file(&path(rival), noise(0, 10)).await.unwrap();
        for rank in scenario.cluster.ranks().filter(|rank| u64::from(rank.0) != rival) {
            readers
                .push(scenario.cluster.program(rank).open(&path(rival), O_RDONLY).await.unwrap());
        }
    }
    // A rival often stops once a fault has touched it, so that no later save covers the damage.
    let (saved, stopped) = (Saved::default(), RefCell::new(Vec::new()));
    compete(scenario, "save", async |Turn { program, rival, round, mut random }| {
        if stopped.borrow().contains(&rival) {
            return Ok(());
        }
        let earlier = saved.borrow()[rival as usize];
        if let Some(earlier) = earlier.filter(|_| random.u8(..4) == 0) {
            verify(scenario.anyone(), rival, earlier).await?;
        }
        saved.borrow_mut()[rival as usize] = None;
        let began = Instant::now();
        let (version, parts) = (round * RIVALS + rival, [5, 1][(round + rival) as usize % 2]);
        let flags = O_RDWR | if random.u8(..4) == 0 { 0 } else { O_TRUNC };
        let file = program.open(&path(rival), flags).await?;
        let mut written = Ok(());
        for index in 0..parts {
            written = written.and(file.write(index * PAIR_BYTES, part(version, index)).await);
        }
        file.commit().await.and(written)?;
        saved.borrow_mut()[rival as usize] = Some((version, parts));
        let follows_failure = round > 0 && earlier.is_none();
        if (follows_failure || began.elapsed() > DEADLINE / 10) && random.u8(..4) > 0 {
            stopped.borrow_mut().push(rival);
        }
        Ok(())
    })
    .await;
    // A node on which a write was lost refuses reads for as long as it has the file open.
    drop(readers);
    for (rival, saved) in (0..).zip(saved.take()) {
        if let Some(saved) = saved {
            verify(scenario.anyone(), rival, saved).await.unwrap();
        }
    }
}

/// One node removes a name, or renames it away, and another puts a new file there as soon as it can.
pub(super) async fn removals_spare_newer_files(scenario: &Scenario) {
    let path = |rival| format!("removed-{rival}");
    let create = async |program: Program, rival, bytes: Bytes| -> Result<()> {
        let file = program.open(&path(rival), O_CREAT | O_RDWR | libc::O_EXCL).await?;
        file.write(0, bytes).await?;
        file.commit().await
    };
    let saved = Saved::<Bytes>::default();
    let verify = async |rival: u64| {
        let Some(expected) = saved.borrow()[rival as usize].clone() else { return Ok(()) };
        let found = scenario.anyone().read_file(&path(rival)).await?;
        assert_same(&found, &expected, &path(rival));
        Ok::<_, Error>(())
    };
    compete(scenario, "remove", async |Turn { program, rival, round, mut random }| {
        verify(rival).await?;
        let existed = saved.borrow_mut()[rival as usize].take().is_some();
        let away = random.bool().then(|| format!("away-{rival}-{round}"));
        let remove = async {
            let removed = match away {
                Some(away) => program.rename(&path(rival), &away, 0).await,
                None => program.remove(&path(rival), false).await,
            };
            unless_raced(removed, &[Errno::ENOENT])
        };
        if !existed {
            // There may be no file, and then the new one would be the one to go.
            remove.await?;
            return put_back(scenario, rival, round, &create, &saved).await;
        }
        let (removed, created) =
            tokio::join!(remove, put_back(scenario, rival, round, &create, &saved));
        removed.and(created)
    })
    .await;
    for rival in 0..RIVALS {
        verify(rival).await.unwrap();
    }
}

/// Tries for a while to make a rival's file, whose name must be free.
async fn put_back(
    scenario: &Scenario,
    rival: u64,
    round: u64,
    create: &impl AsyncFn(Program, u64, Bytes) -> Result<()>,
    saved: &Saved<Bytes>,
) -> Result<()> {
    let bytes = noise(round * RIVALS + rival, 100);
    for pause_ms in [1, 4, 16, 64, 1000, 4000] {
        match create(scenario.anyone(), rival, bytes.clone()).await {
            Err(error) if error.errno == Errno::EEXIST => {}
            created => return created.map(|()| saved.borrow_mut()[rival as usize] = Some(bytes)),
        }
        sleep(Duration::from_millis(pause_ms)).await;
    }
    Ok(())
}
