//! The state machine: the cluster map. After a restart it follows from the whole log again.

use std::io;
use std::rc::Rc;

use futures::{Stream, TryStreamExt};
use mayfly_cluster::ClusterMap;
use mayfly_rpc::Rpc;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder};

use super::types::{Types, epoch_of};

pub(crate) type Raft = openraft::Raft<Types, Machine>;

pub(crate) struct Machine {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) map: ClusterMap,
}

pub(crate) struct NoSnapshots;

impl RaftSnapshotBuilder<Types> for NoSnapshots {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = ();
    type SnapshotBuilder = NoSnapshots;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok(Default::default())
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            match &entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposal) => {
                    self.map.apply(&proposal.change().map_err(io::Error::other)?, epoch_of(&entry))
                }
                EntryPayload::Membership(voters) => {
                    let sets =
                        voters.get_joint_config().iter().map(|set| set.iter().copied().collect());
                    self.map.apply_voters(sets.collect(), epoch_of(&entry))
                }
            }
            if let Err(error) = self.rpc.roster().adopt(self.map.clone()) {
                tracing::warn!("cannot go on with the next cluster map: {error}");
            }
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> NoSnapshots {
        NoSnapshots
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, _: ()) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(None)
    }
}
