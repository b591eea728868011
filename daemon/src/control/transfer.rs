//! Hands a transfer to staging, after making sure that there is nothing left to wait for.

use std::convert::Infallible;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Effect, Router, Rpc};
use mayfly_staging::{Location, Options, Outcome, Progress, Staging};
use mayfly_vfs::Vfs;
use rkyv::Archive;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::activity::{Recorder, TransferKind};

/// A place in the mount, and its counterpart outside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// Relative to the mount, with no `.` or `..`; empty for the whole mount.
    pub path: Vec<u8>,
    pub location: Location,
}

/// What to do with a [`Transfer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    StageIn,
    Unpack,
    AttachDataset,
    AttachBuffer,
    StartDrain,
    StageOut,
    FinishDrain,
    FinishBuffer,
}

impl Verb {
    /// Whether it writes to its location, at once or in the course of the job.
    pub fn goes_out(self) -> bool {
        !matches!(self, Verb::StageIn | Verb::Unpack | Verb::AttachDataset)
    }
}

pub(super) struct Transfers {
    pub(super) rpc: Rc<Rpc>,
    pub(super) staging: Rc<Staging>,
    pub(super) recorder: Rc<Recorder>,
    /// A signal can make the launcher and the keeper stage out the same files at the same moment.
    pub(super) staging_out: Mutex<()>,
}

impl Transfers {
    pub(super) fn serve(self, router: &Router, vfs: &Rc<Vfs>) -> Rc<Transfers> {
        router.add(vfs, async |vfs, CommitAll, _| {
            Ok(vfs.writer.commit_all().await.err().map(|error| error.to_string()))
        });
        router.add(&self.rpc, async |rpc, Salvage, _| {
            rpc.salvage_for(2 * rpc.deadline());
            Ok(())
        });
        Rc::new(self)
    }

    pub(super) async fn perform(
        &self,
        verb: Verb,
        Transfer { path, location }: &Transfer,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> Outcome {
        let staging = &self.staging;
        let begun =
            |result: anyhow::Result<()>| result.err().map(Outcome::refused).unwrap_or_default();
        if verb.goes_out()
            && let Err(error) =
                staging.check_conflicts(path, location, options.manifest.as_deref()).await
        {
            return Outcome::refused(error);
        }
        let kind = match verb {
            Verb::AttachDataset => {
                return begun(staging.attach_dataset(location, path, options).await);
            }
            Verb::AttachBuffer => {
                return begun(staging.attach_buffer(location, path, options).await);
            }
            Verb::StartDrain => {
                return begun(staging.start_drain(path, location, options).await);
            }
            Verb::StageIn | Verb::Unpack => TransferKind::StageIn,
            Verb::StageOut => TransferKind::StageOut,
            Verb::FinishDrain | Verb::FinishBuffer => TransferKind::Drain,
        };
        let watch = self.recorder.watch(kind, path, location);
        let progress = |latest: &Progress| {
            watch.advance(latest);
            progress(latest);
        };
        let mut outcome = if verb == Verb::StageIn {
            staging.stage_in(location, path, options, progress).await
        } else if verb == Verb::Unpack {
            staging.unpack(location, path, options, progress).await
        } else {
            let _turn = self.staging_out.lock().await;
            salvage_if_needed(&self.rpc).await;
            let mut outcome = commit_everywhere(&self.rpc).await;
            let copy = async {
                match verb {
                    Verb::StageOut => staging.stage_out(path, location, options, progress).await,
                    Verb::FinishBuffer => {
                        staging.finish_buffer(path, location, options, progress).await
                    }
                    _ => staging.finish_drain(path, location, options, progress).await,
                }
            };
            let copied = tokio::select! {
            copied = copy => copied,
            never = keep_salvaging(&self.rpc) => match never {},
            };
            outcome.merge(copied);
            outcome
        };
        outcome.failed.sort();
        watch.finish(&outcome);
        outcome
    }
}

/// Has every living node commit what its programs have written, killed ones too.
///
/// A node that does not answer is no failure here: the copy finds out what is lost with it.
async fn commit_everywhere(rpc: &Rpc) -> Outcome {
    let commits = (0..rpc.map().nodes()).map(|rank| async move {
        let failure = rpc.call(Rank(rank), CommitAll).await.ok().flatten()?;
        Some(Outcome::refused(format!(
            "node {rank} could not store all that was written: {failure}"
        )))
    });
    join_all(commits).await.into_iter().flatten().collect()
}

/// Commits every file that is written on a node, and replies with the failure, if any.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct CommitAll;

impl Call for CommitAll {
    type Reply = Option<String>;
}

/// Has a node answer reads for a while, although the others may have gone on without it.
#[derive(Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Salvage;

impl Call for Salvage {
    type Reply = ();
    const EFFECT: Effect = Effect::Urgent;
}

/// With most nodes gone, what the rest have is still worth saving beside the destination.
async fn salvage_if_needed(rpc: &Rpc) {
    if rpc.is_salvaging() || rpc.confirm_map().await.is_err() {
        let until = Instant::now() + rpc.deadline() / 10;
        join_all(rpc.map().members().into_iter().map(|rank| rpc.call_until(rank, Salvage, until)))
            .await;
    }
}

async fn keep_salvaging(rpc: &Rpc) -> Infallible {
    loop {
        sleep(rpc.deadline() / 2).await;
        salvage_if_needed(rpc).await;
    }
}
