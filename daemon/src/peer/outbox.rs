//! Frames on their way out. Those that gather while the daemon is busy leave in one write.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::task::{Poll, Waker};

use bytes::Buf;
use tokio::io::AsyncWriteExt;

use super::bulk::{Excerpt, Part};
use super::frame::Frame;
use super::transport::Writer;
use crate::raw;

const SLICES_PER_WRITE: usize = 64;

#[derive(Default)]
pub(super) struct Outbox {
    parts: RefCell<VecDeque<Part>>,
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
    pub(super) fn push(&self, frame: &Frame) {
        let head = frame.head();
        self.queued_bytes.update(|bytes| bytes + head.len() + frame.bulk.len());
        let mut parts = self.parts.borrow_mut();
        parts.push_back(head.into());
        parts.extend(frame.bulk.0.iter().cloned());
        self.filled.signal();
    }

    /// Says that [`Outbox::write_to`] is about to be polled, and need not be woken.
    pub(super) fn expect_poll(&self) {
        self.filled.0.take();
    }

    /// Waits until no more than `bytes` are queued.
    pub(super) async fn drain_to(&self, bytes: usize) {
        self.emptied.wait_for(|| self.queued_bytes.get() <= bytes).await;
    }

    /// Writes frames until the connection fails.
    pub(super) async fn write_to(&self, writer: &mut dyn Writer) -> io::Result<Infallible> {
        let mut taken = VecDeque::new();
        loop {
            self.filled.wait_for(|| self.queued_bytes.get() > 0).await;
            taken.append(&mut self.parts.borrow_mut());
            let written = match taken.pop_front_if(|part| part.bytes().is_none()) {
                Some(Part::Excerpt(excerpt)) => write_excerpt(writer, &excerpt).await?,
                _ => write_bytes(writer, &mut taken).await?,
            };
            self.queued_bytes.update(|bytes| bytes - written);
            self.emptied.signal();
        }
    }
}

/// Writes some of the bytes at the front of `parts`, and takes them off.
async fn write_bytes(writer: &mut dyn Writer, parts: &mut VecDeque<Part>) -> io::Result<usize> {
    let written = if let ([Part::Bytes(only)], []) = parts.as_slices() {
        writer.write(only).await?
    } else {
        let front = parts.iter().map_while(Part::bytes).take(SLICES_PER_WRITE);
        let slices: Vec<_> = front.map(|bytes| IoSlice::new(bytes)).collect();
        match parts.get(slices.len()) {
            Some(Part::Excerpt(_)) => writer.write_ahead(&slices).await?,
            _ => writer.write_vectored(&slices).await?,
        }
    };
    if written == 0 {
        return Err(io::ErrorKind::WriteZero.into());
    }
    let mut left = written;
    while let Some(Part::Bytes(bytes)) = parts.front_mut() {
        if bytes.len() > left {
            bytes.advance(left);
            break;
        }
        left -= bytes.len();
        parts.pop_front();
    }
    Ok(written)
}

async fn write_excerpt(writer: &mut dyn Writer, excerpt: &Excerpt) -> io::Result<usize> {
    let sent = writer.splice(excerpt).await;
    let left = excerpt.len() - sent;
    let rest = raw::read_padded(&excerpt.file, excerpt.range.start + sent as u64, left);
    writer.write_all(&rest.unwrap_or_else(|_| vec![0; left])).await?;
    Ok(excerpt.len())
}
