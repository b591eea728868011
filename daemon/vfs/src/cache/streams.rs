//! Streams: chunks fetched ahead of a large sequential reader, which bypass the backing file.
//!
//! So a big file is stored once, may be larger than any node, and costs no page allocation to read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{FutureExt, LocalBoxFuture, Shared};
use mayfly_base::{Result, task};
use mayfly_protocol::Ino;
use mayfly_protocol::shared_cache::STREAM_BUFFERS;
use tokio::time::Instant;

/// Leaves stream buffers for the chunks that clients are copying out.
const STREAMS_MAX: usize = STREAM_BUFFERS * 3 / 4;
const UNUSED_MAX: Duration = Duration::from_secs(2);

type Arrival = Shared<LocalBoxFuture<'static, Result<Bytes>>>;

#[derive(Default)]
pub(crate) struct Streams(RefCell<VecDeque<Stream>>);

struct Stream {
    key: (Ino, u64),
    began: Instant,
    arrival: Arrival,
}

impl Streams {
    pub(crate) fn get(&self, ino: Ino, chunk: u64) -> Option<Arrival> {
        self.0
            .borrow()
            .iter()
            .find(|stream| stream.key == (ino, chunk))
            .map(|stream| stream.arrival.clone())
    }

    /// Starts to fetch a chunk, unless that has begun or the node has no buffer for it.
    pub(crate) fn begin(
        &self,
        ino: Ino,
        chunk: u64,
        fetch: impl Future<Output = Result<Bytes>> + 'static,
    ) {
        if self.get(ino, chunk).is_none() && self.0.borrow().len() < STREAMS_MAX {
            let arrival = fetch.boxed_local().shared();
            self.0.borrow_mut().push_back(Stream {
                key: (ino, chunk),
                began: Instant::now(),
                arrival: arrival.clone(),
            });
            task::start(arrival.map(drop));
        }
    }

    pub(crate) fn end(&self, ino: Ino, chunk: u64) {
        self.0.borrow_mut().retain(|stream| stream.key != (ino, chunk));
    }

    pub(crate) fn end_all(&self, ino: Ino) {
        self.0.borrow_mut().retain(|stream| stream.key.0 != ino);
    }

    /// Drops the chunks that their reader has not come for. Returns whether any are left.
    pub(crate) fn expire(&self) -> bool {
        let mut streams = self.0.borrow_mut();
        streams.retain(|stream| stream.began.elapsed() < UNUSED_MAX);
        !streams.is_empty()
    }
}
