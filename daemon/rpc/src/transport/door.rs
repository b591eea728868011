//! The door: accepts connections on a thread of its own, and sorts them by their first byte.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mayfly_base::disk_wait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use super::tls::Tls;

/// Connections that have not said what they are.
const STRANGERS_MAX: usize = 512;
const RETRY: Duration = Duration::from_millis(100);
/// A disk holds the daemon up if it does so both before and after this time.
const SECOND_LOOK: Duration = Duration::from_millis(20);

/// A connection's first byte. TLS follows, in all but a plain lane.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    /// This one is the first byte of TLS itself.
    Control = 0x16,
    Lane = b'L',
    PlainLane = b'P',
    /// Gets one byte: whether the deciding thread is waiting for its disk.
    Probe = b'?',
}

pub(super) struct Door {
    pub(super) tls: Tls,
    /// How long a connection may take to get through.
    pub(super) patience: Duration,
    pub(super) arrivals: mpsc::Sender<(Kind, std::net::TcpStream)>,
}

impl Door {
    pub(super) async fn run(self, listener: std::net::TcpListener) {
        let listener = TcpListener::from_std(listener).expect("a new runtime takes a socket");
        let (this, strangers) = (Arc::new(self), Arc::new(Semaphore::new(STRANGERS_MAX)));
        while let Ok(stranger) = strangers.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let this = this.clone();
                    tokio::spawn(async move {
                        _ = timeout(this.patience, this.sort(stream)).await;
                        drop(stranger);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a peer: {error}");
                    sleep(RETRY).await;
                }
            }
        }
    }

    async fn sort(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut first = [0];
        stream.peek(&mut first).await?;
        let others = [Kind::Lane, Kind::PlainLane, Kind::Probe];
        let kind = others.into_iter().find(|kind| [*kind as u8] == first).unwrap_or(Kind::Control);
        if kind != Kind::Control {
            stream.read_u8().await?;
        }
        if kind != Kind::Probe {
            return self.arrivals.send((kind, stream.into_std()?)).await.map_err(io::Error::other);
        }
        let (mut stream, was_held_up) = (self.tls.accept(stream).await?, disk_wait::is_under_way());
        sleep(SECOND_LOOK).await;
        stream.write_u8((was_held_up && disk_wait::is_under_way()).into()).await?;
        stream.flush().await
    }
}
