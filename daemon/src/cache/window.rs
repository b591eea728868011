//! The window: a long run of writes has several batches on their way at once, so that neither this
//! node nor the network stands idle while an owner stores one.
//!
//! Batches in the window never overlap, so owners may apply them in any order. They count as shipped
//! in the order of writing, which keeps the size short of a batch that is lost.

use std::collections::VecDeque;
use std::ops::Range;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use mayfly_protocol::session::ARENA_BYTES;

use super::file::{File, State};
use super::shipping::Shipment;
use super::write::SHIP_BYTES;
use crate::node::Node;

/// All that a writer's arena holds.
const BATCHES_MAX: usize = ARENA_BYTES / SHIP_BYTES as usize;
/// Readers and commits of the file get their turn after this many batches.
const BATCHES_PER_TURN: usize = 16;

impl State {
    /// The epoch to write in, if the next batches need no more than to be sent to their owners.
    /// The first after a commit does: it may have to learn of a truncation, and go again.
    fn steady_epoch(&mut self) -> Option<u32> {
        let steady = self.may_write
            && self.writes.error.is_none()
            && self.inode.mapper.is_none()
            && self.check_may_ship().is_ok();
        self.writes.shipped.filter(|_| steady).map(|shipped| shipped.epoch)
    }
}

impl Node {
    /// Ships a run of writes, if there is one, and returns how many. The first `owed` need not wait
    /// for a batch to fill. The caller holds the file's `shipping`.
    pub(super) async fn ship_run(&self, file: &File, owed: usize) -> usize {
        if file.state().writes.queued_bytes < SHIP_BYTES || self.images.twin(file.ino).is_some() {
            return 0;
        }
        let _traffic = file.traffic.write().await;
        let (mut flying, mut spans) = (FuturesOrdered::new(), VecDeque::<Range<u64>>::new());
        let (mut taken, mut batches, mut failure) = (0, 0, None);
        loop {
            while flying.len() < BATCHES_MAX && batches < BATCHES_PER_TURN && failure.is_none() {
                let mut state = file.state_mut();
                let Some(epoch) = state.steady_epoch() else { break };
                let (count, span) = state.writes.next_batch(SHIP_BYTES, usize::MAX);
                let due = count > 0 && (taken < owed || state.writes.queued_bytes >= SHIP_BYTES);
                if !due || spans.iter().any(|sent| sent.start < span.end && span.start < sent.end) {
                    break;
                }
                let shipment = Shipment::take(&mut state.writes, count);
                (taken, batches) = (taken + count, batches + 1);
                spans.push_back(span);
                flying.push_back(async move {
                    let stored = self.scatter(file.ino, epoch, shipment.pieces.clone(), None).await;
                    (shipment, stored)
                });
            }
            let Some((shipment, stored)) = flying.next().await else { return taken };
            spans.pop_front();
            let noted = failure.take().map_or(stored, Err).and_then(|stored| {
                let sum = file.state().sum_with(&shipment.pieces);
                self.note_shipped(file, &shipment.pieces, sum, stored)
            });
            if let Err(error) = noted {
                self.lose_writes(file, &shipment.pieces, error.clone());
                failure = Some(error);
            }
            self.end_shipment(file, shipment, flying.is_empty());
        }
    }
}
