//! How a daemon whose disk is full gets the space that earlier jobs' kept results take.
//!
//! It sends a line to a Unix socket: a device's number, and how many bytes its disk should have free.
//! Whoever listens there removes kept results until that is so, and replies with the bytes that the others still take.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;
use mayfly_storage::chunks::Reclaimer;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// After a request that has freed nothing, a program that keeps writing causes no other so soon.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The bytes that whoever listens at `socket` could free on a device.
pub fn reclaimable_bytes(socket: &Path, device: usize, timeout: Duration) -> u64 {
    ask((socket, device), 0, timeout).unwrap_or(0)
}

fn ask((socket, device): (&Path, usize), free_bytes: u64, timeout: Duration) -> Option<u64> {
    let (mut stream, mut reply) = (UnixStream::connect(socket).ok()?, String::new());
    stream.set_read_timeout(Some(timeout)).ok()?;
    stream.write_all(format!("{device} {free_bytes}\n").as_bytes()).ok()?;
    BufReader::new(stream).read_line(&mut reply).ok()?;
    reply.trim().parse().ok()
}

pub(super) struct KeptResults {
    socket: PathBuf,
    device: usize,
    timeout: Duration,
    bytes: Cell<u64>,
    /// When a request last freed too little. Held during one.
    failed: Mutex<Option<Instant>>,
}

impl KeptResults {
    pub(super) fn new(
        (socket, device): (PathBuf, usize),
        bytes: u64,
        timeout: Duration,
    ) -> KeptResults {
        KeptResults { socket, device, timeout, bytes: bytes.into(), failed: Mutex::new(None) }
    }
}

impl Reclaimer for KeptResults {
    fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    fn reclaim<'a>(
        &'a self,
        free_bytes: u64,
        suffices: &'a dyn Fn() -> bool,
    ) -> LocalBoxFuture<'a, bool> {
        Box::pin(async move {
            let mut failed = self.failed.lock().await;
            if failed.is_some_and(|failed| failed.elapsed() < PAUSE_AFTER_FAILURE) || suffices() {
                return suffices();
            }
            let (socket, device, timeout) = (self.socket.clone(), self.device, self.timeout);
            let mut reply = spawn_blocking(move || ask((&socket, device), free_bytes, timeout));
            // A large tree takes long to remove, and a part of it may do.
            while !suffices() {
                if let Ok(left) = tokio::time::timeout(LOOK_INTERVAL, &mut reply).await {
                    left.ok().flatten().inspect(|left| self.bytes.set(*left));
                    break;
                }
            }
            let sufficed = suffices();
            *failed = (!sufficed).then(Instant::now);
            sufficed
        })
    }
}
