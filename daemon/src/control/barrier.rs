//! Barriers: the nodes wait for each other, and learn who is missing and who leads.
//!
//! Every node calls one coordinator, the lowest rank that answers. A barrier opens once, with one
//! [`Passage`] that latecomers get too. Its leader is the lowest rank that came in time, so work
//! that follows a barrier never falls to a dead node.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{Either, join_all, select};
use mayfly_base::{Error, Result};
use mayfly_protocol::{Errno, Rank};
use mayfly_rpc::{Call, Ping, Roster, Router, Rpc};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::notes::{Note, Notes};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long the coordinator waits before it asks whether the missing nodes are alive.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// The moments at which nodes wait for each other.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Barrier {
    /// Every daemon serves. A node that does not answer may be still to come.
    Started,
    /// The job's programs have ended. A node that does not answer is lost. If the leader is lost
    /// afterwards, the others meet again in the next round.
    Ended { round: u16 },
}

/// How a barrier opened.
#[derive(
    Default, Clone, Debug, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Passage {
    pub leader: u16,
    pub absent: Vec<u16>,
    /// The first trouble that a node brought along.
    pub trouble: Option<String>,
    /// No other node has come, and the others could go on without this one. They meet anew.
    pub is_alone: bool,
    /// This node has taken the place of a lost one, long after the barrier.
    pub is_replacement: bool,
}

/// The barriers that this node coordinates.
pub(super) struct Barriers {
    pub(super) rpc: Rc<Rpc>,
    pub(super) notes: Rc<Notes>,
    pub(super) meetings: RefCell<HashMap<Barrier, Rc<watch::Sender<Meeting>>>>,
}

#[derive(Default)]
pub(super) struct Meeting {
    arrived: BTreeSet<u16>,
    trouble: Option<String>,
    passage: Option<Passage>,
}

/// As [`gather`] at the start, unless this node turns out to replace another.
pub(super) async fn start(
    rpc: &Rpc,
    notes: &Notes,
    wait: Duration,
    trouble: Option<String>,
) -> Result<Passage> {
    let (roster, until) = (rpc.roster(), Instant::now() + wait);
    let replaces = |it: &Roster| {
        it.has_failover()
            && (it.has_own_rank() == Some(false) || it.map().replacement(rpc.rank()).is_some())
    };
    let first = async {
        let passage = gather(rpc, Barrier::Started, wait, trouble.clone()).await;
        if passage.as_ref().is_ok_and(|it| it.absent.is_empty()) {
            _ = timeout_at(until, roster.wait_until(|it| it.has_own_rank().is_some())).await;
        }
        passage
    };
    if let Either::Right((passage, _)) =
        select(pin!(roster.wait_until(replaces)), pin!(first)).await
        && !replaces(roster)
    {
        return passage;
    }
    timeout_at(until, roster.wait_until(Roster::is_member)).await.map_err(|_| {
Error::io(format!("another node has had rank {}, and the others do not let this one take its place: that node still answers, too few others do, or it has data that they lack", rpc.rank()))
})?;
    notes.catch_up().await?;
    Ok(Passage { leader: rpc.rank().0, trouble, is_replacement: true, ..Passage::default() })
}

/// Arrives at `barrier`, and waits at most about `wait` for the others.
pub(super) async fn gather(
    rpc: &Rpc,
    barrier: Barrier,
    wait: Duration,
    trouble: Option<String>,
) -> Result<Passage> {
    let until = Instant::now() + wait;
    let mut coordinator = Rank(0);
    loop {
        let arrive = Arrive { barrier, wait_ms: wait.as_millis() as u64, trouble: trouble.clone() };
        match rpc.call(coordinator, arrive).await {
            Ok(passage) => return Ok(passage),
            Err(error) if coordinator == rpc.rank() => return Err(error),
            Err(_) if barrier != Barrier::Started => coordinator.0 += 1,
            Err(_) if Instant::now() < until => sleep(RETRY_PAUSE).await,
            Err(_) => {
                return Ok(Passage {
                    leader: rpc.rank().0,
                    absent: vec![0],
                    trouble,
                    ..Passage::default()
                });
            }
        }
    }
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Arrive {
    barrier: Barrier,
    wait_ms: u64,
    trouble: Option<String>,
}

impl Call for Arrive {
    type Reply = Passage;
    const FOR_OUTSIDERS: bool = true;
}

impl Barriers {
    pub(super) fn serve(self, router: &Router) {
        router.add(&Rc::new(self), async |this, call: Arrive, from| {
            if call.barrier != Barrier::Started {
                // A prolog that is still staging in looks for this.
                this.notes.write(Note::Ending, "").await?;
            }
            let mut changes = this.enter(call, from);
            let opened = changes.wait_for(|meeting| meeting.passage.is_some()).await;
            opened.ok().and_then(|meeting| meeting.passage.clone()).ok_or(Error::from(Errno::EIO))
        });
    }

    fn enter(
        &self,
        Arrive { barrier, wait_ms, trouble }: Arrive,
        from: Rank,
    ) -> watch::Receiver<Meeting> {
        let mut meetings = self.meetings.borrow_mut();
        meetings
            .retain(|_, meeting| meeting.borrow().passage.as_ref().is_none_or(|it| !it.is_alone));
        let meeting = meetings.entry(barrier).or_insert_with(|| {
            let meeting = Rc::new(watch::Sender::new(Meeting::default()));
            let wait = Duration::from_millis(wait_ms);
            tokio::task::spawn_local(coordinate(self.rpc.clone(), barrier, meeting.clone(), wait));
            meeting
        });
        // Only the last arrival wakes anybody.
        meeting.send_if_modified(|meeting| {
            meeting.trouble = meeting.trouble.take().or(trouble);
            meeting.arrived.insert(from.0)
                && meeting.arrived.len() == usize::from(self.rpc.map().nodes())
        });
        meeting.subscribe()
    }
}

/// Opens the barrier when everybody who still can has come, or when time is up.
async fn coordinate(
    rpc: Rc<Rpc>,
    barrier: Barrier,
    meeting: Rc<watch::Sender<Meeting>>,
    wait: Duration,
) {
    let absent = || -> Vec<u16> {
        (0..rpc.map().nodes()).filter(|rank| !meeting.borrow().arrived.contains(rank)).collect()
    };
    let mut changes = meeting.subscribe();
    let all_came =
        changes.wait_for(|meeting| meeting.arrived.len() == usize::from(rpc.map().nodes()));
    let rest_is_lost = async {
        loop {
            sleep(PROBE_INTERVAL).await;
            if barrier != Barrier::Started {
                let probes = absent().into_iter().map(|rank| is_alive(&rpc, Rank(rank)));
                if !join_all(probes).await.contains(&true) {
                    return;
                }
            }
        }
    };
    let complete = async {
        tokio::select! {
            _ = all_came => {}
            () = rest_is_lost => {}
        }
    };
    let _ = timeout(wait, complete).await;
    let absent = absent();
    meeting.send_modify(|meeting| {
        let leader = meeting.arrived.first().copied().unwrap_or(rpc.rank().0);
        let is_alone = barrier != Barrier::Started
            && meeting.arrived.len() == 1
            && rpc.roster().has_failover();
        meeting.passage = Some(Passage {
            leader,
            absent,
            trouble: meeting.trouble.take(),
            is_alone,
            is_replacement: false,
        });
    });
}

/// Whether a node answers within the deadline.
pub(super) async fn is_alive(rpc: &Rpc, rank: Rank) -> bool {
    matches!(timeout(rpc.deadline() * 2, rpc.call(rank, Ping)).await, Ok(Ok(())))
}
