//! A lane: a connection for file data alone, which another thread may drive.
//!
//! It has no framing. Both ends learn each transfer's length and turn from the control connection.

use std::io;

use bytes::Bytes;
use futures::future::{Either, select};
use mayfly_base::shared_memory::StreamBuffer;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use crate::bulk::{Bulk, read_bulk};

type Done<T> = oneshot::Sender<T>;

/// How many bytes to receive, and where to put them if not in a new buffer.
type Wanted = (usize, Option<StreamBuffer>);

/// Transfers in one direction happen in the order of their calls. Dropping it ends the connection.
pub struct Lane {
    sends: mpsc::UnboundedSender<(Bulk, Done<()>)>,
    receives: mpsc::UnboundedSender<(Wanted, Done<Bytes>)>,
    _alive: oneshot::Sender<()>,
}

impl Lane {
    /// The caller runs the future, which connects and then does all the work.
    pub fn new<R: AsyncRead + Unpin, W: AsyncWrite + Unpin>(
        connect: impl Future<Output = io::Result<(R, W)>>,
    ) -> (Lane, impl Future<Output = ()>) {
        let (sends, mut to_send) = mpsc::unbounded_channel::<(Bulk, Done<()>)>();
        let (receives, mut to_receive) = mpsc::unbounded_channel::<(_, Done<Bytes>)>();
        let (alive, dropped) = oneshot::channel();
        let work = Box::pin(async move {
            let (mut reader, mut writer) = connect.await?;
            let send = async {
                while let Some((bulk, done)) = to_send.recv().await {
                    for part in bulk.0 {
                        writer.write_all(&part).await?;
                    }
                    writer.flush().await?;
                    _ = done.send(());
                }
                io::Result::Ok(())
            };
            let receive = async {
                while let Some(((length, buffer), done)) = to_receive.recv().await {
                    _ = done.send(read_bulk(&mut reader, length, buffer).await?);
                }
                Ok(())
            };
            futures::future::try_join(send, receive).await
        });
        let drive = async move {
            if let Either::Right((Err(error), _)) = select(dropped, work).await {
                tracing::debug!("a connection for file data has failed: {error}");
            }
        };
        (Lane { sends, receives, _alive: alive }, drive)
    }

    pub(crate) fn send(&self, bulk: Bulk) -> impl Future<Output = io::Result<()>> + use<> {
        submit(&self.sends, bulk)
    }

    pub(crate) fn receive(
        &self,
        length: usize,
        buffer: Option<StreamBuffer>,
    ) -> impl Future<Output = io::Result<Bytes>> + use<> {
        submit(&self.receives, (length, buffer))
    }
}

/// The transfer is queued at once, and not when the future is first polled.
fn submit<A, T>(
    queue: &mpsc::UnboundedSender<(A, Done<T>)>,
    transfer: A,
) -> impl Future<Output = io::Result<T>> + use<A, T> {
    let (done, result) = oneshot::channel();
    _ = queue.send((transfer, done));
    async { result.await.map_err(|_| io::Error::other("a connection for file data has ended")) }
}
