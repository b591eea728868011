//! Streams: chunks fetched ahead of a large sequential reader, which bypass the image.
//!
//! So a big file is stored once, may be larger than any node, and costs no page allocation to read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{FutureExt, LocalBoxFuture, Shared};
use mayfly_protocol::Ino;
use mayfly_protocol::limits::BLOCKS_PER_CHUNK;
use mayfly_protocol::shared_cache::STREAM_BUFFERS;
use tokio::time::Instant;

use crate::error::Result;
use crate::home::Run;
use crate::node::Node;
use crate::task;

/// Leaves stream buffers for the chunks that clients are copying out.
const STREAMS_MAX: usize = STREAM_BUFFERS * 3 / 4;
const UNUSED_MAX: Duration = Duration::from_secs(2);

type Arrival = Shared<LocalBoxFuture<'static, Result<Bytes>>>;

#[derive(Default)]
pub(super) struct Streams(RefCell<VecDeque<Stream>>);

struct Stream {
    ino: Ino,
    chunk: u64,
    began: Instant,
    arrival: Arrival,
}

impl Node {
    pub(super) fn stream(&self, ino: Ino, chunk: u64) -> Option<Arrival> {
        let streams = self.cache.streams.0.borrow();
        streams
            .iter()
            .find(|stream| (stream.ino, stream.chunk) == (ino, chunk))
            .map(|stream| stream.arrival.clone())
    }

    /// Starts to fetch a chunk, unless that has begun or the node has no buffer for it.
    pub(super) fn begin_stream(&self, ino: Ino, chunk: u64) {
        if self.stream(ino, chunk).is_some() || self.cache.streams.0.borrow().len() >= STREAMS_MAX {
            return;
        }
        let node = self.clone();
        let arrival =
            async move { node.fetch(&Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK }).await }
                .boxed_local()
                .shared();
        self.cache.streams.0.borrow_mut().push_back(Stream {
            ino,
            chunk,
            began: Instant::now(),
            arrival: arrival.clone(),
        });
        self.schedule_chores();
        task::start(arrival.map(drop));
    }

    pub(super) fn end_stream(&self, ino: Ino, chunk: u64) {
        self.cache
            .streams
            .0
            .borrow_mut()
            .retain(|stream| (stream.ino, stream.chunk) != (ino, chunk));
    }

    pub(super) fn drop_streams(&self, ino: Ino) {
        self.cache.streams.0.borrow_mut().retain(|stream| stream.ino != ino);
    }

    /// A stream refers to its node, which the simulator must be able to drop.
    #[cfg(test)]
    pub(crate) fn drop_all_streams(&self) {
        self.cache.streams.0.take();
    }

    /// Drops the chunks that their reader has not come for. Returns whether any are left.
    pub(super) fn expire_streams(&self) -> bool {
        let mut streams = self.cache.streams.0.borrow_mut();
        streams.retain(|stream| stream.began.elapsed() < UNUSED_MAX);
        !streams.is_empty()
    }
}
