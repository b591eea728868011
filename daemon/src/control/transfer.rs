//! Hands a transfer to staging, after making sure that there is nothing left to wait for.

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::{Deserialize, Serialize};

use crate::activity::TransferKind;
use crate::dataset::attach_dataset;
use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;
use crate::staging::{self, Location, Options, Outcome, Progress};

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
    AttachDataset,
    StartDrain,
    StageOut,
    FinishDrain,
}

pub(super) async fn perform(
    node: &Node,
    verb: Verb,
    Transfer { path, location }: &Transfer,
    options: &Options,
    progress: impl Fn(&Progress),
) -> Outcome {
    let staging = staging::of(node);
    let begun = |result: anyhow::Result<()>| result.err().map(Outcome::refused).unwrap_or_default();
    if !matches!(verb, Verb::StageIn | Verb::AttachDataset)
        && let Err(error) =
            staging::check_conflicts(&staging.mount, path, location, options.manifest.as_deref())
                .await
    {
        return Outcome::refused(error);
    }
    let kind = match verb {
        Verb::AttachDataset => {
            return begun(attach_dataset(node, location, path, options).await);
        }
        Verb::StartDrain => {
            return begun(staging.drains.start(path, location, options).await);
        }
        Verb::StageIn => TransferKind::StageIn,
        Verb::StageOut => TransferKind::StageOut,
        Verb::FinishDrain => TransferKind::Drain,
    };
    let watch = node.recorder.watch(kind, path, location);
    let progress = |latest: &Progress| {
        watch.advance(latest);
        progress(latest);
    };
    let mut outcome = if verb == Verb::StageIn {
        staging
            .stage_in
            .run(location, path, options, progress)
            .await
            .unwrap_or_else(Outcome::refused)
    } else {
        let _turn = node.control.staging_out.lock().await;
        let mut outcome = commit_everywhere(node).await;
        let copied = match verb {
            Verb::StageOut => staging.stage_out.run(path, location, options, progress).await,
            _ => staging.drains.finish(path, location, options, progress).await,
        };
        outcome.merge(copied.unwrap_or_else(Outcome::refused));
        outcome
    };
    outcome.failed.sort();
    watch.finish(&outcome);
    outcome
}

/// Has every living node commit what its programs have written, killed ones too.
///
/// A node that does not answer is no failure here: the copy finds out what is lost with it.
async fn commit_everywhere(node: &Node) -> Outcome {
    let commits = (0..node.settings.nodes).map(|rank| async move {
        let failure = node.call(Rank(rank), CommitAll).await.ok().flatten()?;
        Some(Outcome::refused(format!(
            "node {rank} could not store all that was written: {failure}"
        )))
    });
    join_all(commits).await.into_iter().flatten().collect()
}

/// Commits every file that is written on a node, and replies with the failure, if any.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(crate) struct CommitAll;

impl Call for CommitAll {
    type Reply = Option<String>;

    async fn serve(self, node: &Node, _: Rank) -> Result<Option<String>> {
        Ok(node.commit_all().await.err().map(|error| error.to_string()))
    }
}
