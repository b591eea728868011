//! A voter's log and vote, in its metadata store.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_cluster::{ClusterMap, Epoch, VoterId};
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{LogIdOf, VoteOf};
use openraft::{EntryPayload, LogId, LogState, RaftLogReader};
use rkyv::{Archive, Deserialize, Serialize};

use super::types::{Entry, Types, epoch_of};

/// JSON, under the voter's id and an entry's index. The vote has the place of the first entry, which
/// follows from the first map.
#[derive(Archive, Serialize, Deserialize)]
struct Saved(Vec<u8>);

impl Record for Saved {
    const TABLE: Table = Table::Votes;
}

#[derive(Clone)]
pub(crate) struct Log {
    metadata: Rc<MetadataStore>,
    voter: VoterId,
    first: Entry,
}

impl Log {
    pub(crate) fn open(metadata: &Rc<MetadataStore>, voter: VoterId, first: &ClusterMap) -> Log {
        let sets = first.voter_sets().iter().map(|set| BTreeSet::from_iter(set.iter().copied()));
        let voters = openraft::Membership::new_with_defaults(sets.collect(), []);
        let first = Entry {
            log_id: LogId::new(LeaderId { term: 0, node_id: 0 }, 0),
            payload: EntryPayload::Membership(voters),
        };
        Log { metadata: metadata.clone(), voter, first }
    }

    /// Whether it has an entry past `epoch`, agreed or not, that outdates a copy or changes the voters.
    pub(crate) fn may_outdate(&self, epoch: Epoch) -> Result<bool> {
        let outdates = |entry: &Entry| match &entry.payload {
            EntryPayload::Blank => false,
            EntryPayload::Normal(proposal) => {
                proposal.change().map_or(true, |it| it.outdates_copies())
            }
            EntryPayload::Membership(_) => true,
        };
        Ok(self
            .entries(epoch.0.into(), usize::MAX)?
            .iter()
            .any(|it| epoch_of(it) > epoch && outdates(it)))
    }

    fn entries(&self, first: u64, limit: usize) -> io::Result<Vec<Entry>> {
        let keys = Table::Votes.under(self.voter, first.max(1));
        let saved = self.metadata.range(keys).map_err(io::Error::other)?;
        let later = saved.into_iter().map(|(_, Saved(json))| Ok(serde_json::from_slice(&json)?));
        (first == 0).then(|| Ok(self.first.clone())).into_iter().chain(later).take(limit).collect()
    }

    async fn commit(&self, batch: Batch) -> io::Result<()> {
        self.metadata.commit(batch).map_err(io::Error::other)?;
        self.metadata.journal().catch_up().await.map_err(io::Error::other)
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let first = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index + 1,
            Bound::Unbounded => 0,
        };
        let count = match range.end_bound() {
            Bound::Included(last) => (last + 1).saturating_sub(first),
            Bound::Excluded(end) => end.saturating_sub(first),
            Bound::Unbounded => u64::MAX,
        };
        self.entries(first, count as usize)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        let saved = self.metadata.get(self.voter, 0).map_err(io::Error::other)?;
        Ok(saved.map(|Saved(json)| serde_json::from_slice(&json)).transpose()?)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Log;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_log_id = self.entries(0, usize::MAX)?.pop().map(|entry| entry.log_id);
        Ok(LogState { last_purged_log_id: None, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Log {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.commit(Batch::default().put(self.voter, 0, &Saved(serde_json::to_vec(vote)?))).await
    }

    async fn append<I: IntoIterator<Item = Entry>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let mut batch = Batch::default();
        for entry in entries.into_iter().filter(|entry| entry.log_id.index > 0) {
            batch = batch.put(self.voter, entry.log_id.index, &Saved(serde_json::to_vec(&entry)?));
        }
        self.commit(batch).await.map(|()| flushed.io_completed(Ok(())))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let later = self.entries(last.map_or(1, |last| last.index + 1), usize::MAX)?;
        let delete =
            |batch: Batch, entry: &Entry| batch.delete::<Saved>(self.voter, entry.log_id.index);
        self.commit(later.iter().fold(Batch::default(), delete)).await
    }

    async fn purge(&mut self, _: LogIdOf<Types>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
