//! Frames on their way out. Those that gather while the daemon is busy leave in one write.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::condition::Condition;
use crate::frame::Frame;
use crate::lanes::Lanes;

/// Heads and small parts are copied together, up to this size, to share a record and a packet.
const GATHERED_BYTES_MAX: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    frames: RefCell<VecDeque<Frame>>,
    /// Those that wait for a lane, and that others overtake.
    parked: RefCell<VecDeque<Frame>>,
    queued_bytes: Cell<usize>,
    filled: Condition,
    emptied: Condition,
}

impl Outbox {
    pub(crate) fn push(&self, frame: Frame) {
        self.queued_bytes.update(|bytes| bytes + frame.len());
        self.frames.borrow_mut().push_back(frame);
        self.filled.signal();
    }

    /// Says that [`Outbox::write_to`] is about to be polled, and need not be woken.
    pub(crate) fn expect_poll(&self) {
        self.filled.expect_poll();
    }

    /// Waits until no more than `bytes` are queued.
    pub(crate) async fn shrink_to(&self, bytes: usize) {
        self.emptied.wait_for(|| self.queued_bytes.get() <= bytes).await;
    }

    fn note_sent(&self, bytes: usize) {
        self.queued_bytes.update(|queued| queued - bytes);
        self.emptied.signal();
    }

    /// The next frame that can leave. If its file data takes a lane, that is on its way already.
    fn next(self: &Rc<Self>, lanes: &Rc<Lanes>) -> Option<Frame> {
        loop {
            if !self.parked.borrow().is_empty()
                && let Some(lane) = lanes.free()
            {
                let mut frame = self.parked.borrow_mut().pop_front()?;
                let (bulk, this) = (std::mem::take(&mut frame.bulk), self.clone());
                let length = bulk.len();
                lanes.send(lane, bulk, move || {
                    this.note_sent(length);
                    this.filled.signal();
                });
                return Some(Frame { parcel: Some((lane, length)), ..frame });
            }
            let frame = self.frames.borrow_mut().pop_front()?;
            if !lanes.note(frame.bulk.len()) {
                return Some(frame);
            }
            self.parked.borrow_mut().push_back(frame);
        }
    }

    /// Writes frames until the connection fails. `complete` fills in each just before it leaves.
    pub(crate) async fn write_to(
        self: &Rc<Self>,
        lanes: &Rc<Lanes>,
        mut writer: impl AsyncWrite + Unpin,
        complete: impl Fn(&mut Frame),
    ) -> io::Result<Infallible> {
        let has_next = || {
            !self.frames.borrow().is_empty()
                || !self.parked.borrow().is_empty() && lanes.free().is_some()
        };
        let mut gathered = Vec::new();
        loop {
            self.filled.wait_for(has_next).await;
            while let Some(mut frame) = self.next(lanes) {
                let length = frame.len();
                complete(&mut frame);
                frame.put_head(&mut gathered);
                for part in frame.bulk.0 {
                    write_part(&mut writer, &mut gathered, part).await?;
                }
                if gathered.len() >= GATHERED_BYTES_MAX {
                    writer.write_all(&std::mem::take(&mut gathered)).await?;
                }
                self.note_sent(length);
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
