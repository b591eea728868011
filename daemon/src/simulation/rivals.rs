//! Rivals: programs that take turns at the same work, at once and on any node.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use mayfly_base::Result;
use mayfly_protocol::Errno;

use super::program::Program;
use super::scenario::Scenario;

pub(super) const RIVALS: u64 = 3;
pub(super) const ROUNDS: u64 = 6;

/// Has each rival do some rounds of `work`, each on any node.
pub(super) async fn compete(
    scenario: &Scenario,
    name: &str,
    work: impl AsyncFn(Turn) -> Result<()>,
) {
    scenario.begin().await;
    let rival = async |rival| {
        let mut random = scenario.cluster.random();
        for round in 0..ROUNDS {
            let program = scenario.anyone();
            let label = format!("{name} {rival}.{round} on node {}", program.rank);
            scenario.cluster.note(format!("{label} begins"));
            let done = work(Turn { program, rival, round, random: random.fork() }).await;
            scenario.cluster.note(format!("{label} ends"));
            let pause_ms = if scenario.tolerated(done).is_some() { 3 } else { 20_000 };
            tokio::time::sleep(Duration::from_millis(random.u64(..pause_ms))).await;
        }
    };
    join_all((0..RIVALS).map(rival)).await;
    scenario.end().await;
}

pub(super) struct Turn {
    pub(super) program: Program,
    pub(super) rival: u64,
    pub(super) round: u64,
    pub(super) random: Rng,
}

/// Takes the errors that losing a race gives for success.
pub(super) fn unless_raced<T>(result: Result<T>, errnos: &[Errno]) -> Result<()> {
    result
        .map(drop)
        .or_else(|error| if errnos.contains(&error.errno) { Ok(()) } else { Err(error) })
}
