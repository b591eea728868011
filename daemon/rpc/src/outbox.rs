//! Frames on their way out. Those that gather while the daemon is busy leave in one write.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::task::{Poll, Waker};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::frame::Frame;

/// Heads and small parts are copied together, up to this size, to share a record and a packet.
const GATHERED_BYTES_MAX: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    frames: RefCell<VecDeque<Frame>>,
    queued_bytes: Cell<usize>,
    filled: Condition,
    emptied: Condition,
}

/// Something that one task waits for. Every call passes here, and a `Notify` takes a lock.
#[derive(Default)]
struct Condition(Cell<Option<Waker>>);

impl Condition {
    fn signal(&self) {
        if let Some(waiter) = self.0.take() {
            waiter.wake();
        }
    }

    fn wait_for(&self, holds: impl Fn() -> bool) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            if holds() {
                return Poll::Ready(());
            }
            let known = self.0.take().filter(|known| known.will_wake(context.waker()));
            self.0.set(Some(known.unwrap_or_else(|| context.waker().clone())));
            Poll::Pending
        })
    }
}

impl Outbox {
    pub(crate) fn push(&self, frame: Frame) {
        self.queued_bytes.update(|bytes| bytes + frame.len());
        self.frames.borrow_mut().push_back(frame);
        self.filled.signal();
    }

    /// Says that [`Outbox::write_to`] is about to be polled, and need not be woken.
    pub(crate) fn expect_poll(&self) {
        self.filled.0.take();
    }

    /// Waits until no more than `bytes` are queued.
    pub(crate) async fn shrink_to(&self, bytes: usize) {
        self.emptied.wait_for(|| self.queued_bytes.get() <= bytes).await;
    }

    /// Writes frames until the connection fails. `complete` fills in each just before it leaves.
    pub(crate) async fn write_to(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        complete: impl Fn(&mut Frame),
    ) -> io::Result<Infallible> {
        let next = || self.frames.borrow_mut().pop_front();
        let mut gathered = Vec::new();
        loop {
            self.filled.wait_for(|| self.queued_bytes.get() > 0).await;
            while let Some(mut frame) = next() {
                let length = frame.len();
                complete(&mut frame);
                frame.put_head(&mut gathered);
                for part in frame.bulk.0 {
                    write_part(&mut writer, &mut gathered, part).await?;
                }
                if gathered.len() >= GATHERED_BYTES_MAX {
                    writer.write_all(&std::mem::take(&mut gathered)).await?;
                }
                self.queued_bytes.update(|bytes| bytes - length);
                self.emptied.signal();
            }
            writer.write_all(&gathered).await?;
            gathered.clear();
            writer.flush().await?;
        }
    }
}

/// Adds a part to what is gathered, or writes both.
async fn write_part(
    writer: &mut (impl AsyncWrite + Unpin),
    gathered: &mut Vec<u8>,
    bytes: Bytes,
) -> io::Result<()> {
    if gathered.len() + bytes.len() <= GATHERED_BYTES_MAX {
        gathered.extend_from_slice(&bytes);
        return Ok(());
    }
    writer.write_all_buf(&mut Buf::chain(&gathered[..], bytes)).await?;
    gathered.clear();
    Ok(())
}
