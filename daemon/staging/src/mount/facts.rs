//! What the owners of inodes know of how they were written, and who is writing them.

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_base::clock::Stamp;
use mayfly_cluster::in_dataset;
use mayfly_protocol::{Ino, Partition};
use mayfly_server::api::{Facts, FindWriters, GetFacts, Writer};
use std::collections::BTreeMap;

use super::access::Mount;

impl Mount {
    /// The facts of each inode, and who is writing it if that can be told; `None` for one that is
    /// gone.
    pub(crate) async fn inspect(
        &self,
        inos: Vec<Ino>,
    ) -> BTreeMap<Ino, Result<Option<(Facts, Option<Writer>)>>> {
        let (mut answers, mut by_owner) = (BTreeMap::new(), BTreeMap::<Partition, Vec<Ino>>::new());
        for ino in inos {
            if in_dataset(ino) {
                let described = self.vfs.attributes.get(ino).await;
                answers.insert(
                    ino,
                    described.map(|it| Some((Facts::unwritten(it), Some(Writer::None)))),
                );
            } else {
                by_owner.entry(ino.partition()).or_default().push(ino);
            }
        }
        let ask = async |(owner, inos): (Partition, Vec<Ino>)| {
            // In this order: a file that is found closed has all its writes in the facts that
            // follow.
            let writers = self.rpc.call(owner, FindWriters(inos.clone())).await.unwrap_or_default();
            let facts = self.rpc.call(owner, GetFacts(inos.clone())).await;
            let answer = |(index, ino): (usize, Ino)| {
                let writer = writers.get(index).copied().flatten();
                let facts = facts.as_ref().map(|facts| facts.get(index).cloned().flatten());
                (ino, facts.map(|facts| facts.map(|facts| (facts, writer))).map_err(Clone::clone))
            };
            inos.into_iter().enumerate().map(answer).collect::<Vec<_>>()
        };
        answers.extend(join_all(by_owner.into_iter().map(ask)).await.into_iter().flatten());
        answers
    }

    /// Whether a writer that was at work at `time` may have died with nobody left to tell.
    pub(crate) fn may_have_missed_a_kill(&self, time: Stamp) -> bool {
        let uptime = self.rpc.started().elapsed().as_nanos() as u64;
        let silence = time..time.saturating_add(2 * self.rpc.deadline().as_nanos() as u64);
        self.rpc.incarnation() > 1 && time < self.rpc.clock().now().saturating_sub(uptime)
            || self.rpc.map().expulsions().any(|at| silence.contains(&at))
    }
}
