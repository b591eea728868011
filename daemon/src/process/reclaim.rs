//! How a daemon whose disk is full gets the space that earlier jobs' kept results take.
//!
//! It sends a line to a Unix socket: a device's number, and how many bytes its disk should have free.
//! Whoever listens there removes kept results until that is so, and replies with the bytes that the others still take.

use std::cell::Cell;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mayfly_storage::chunks::Reclaimer;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// After a request that has freed nothing, a program that keeps writing causes no other so soon.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The bytes that whoever listens at `socket` could free on a device.
pub fn reclaimable_bytes(socket: &Path, device: usize, timeout: Duration) -> u64 {
    ask((socket, device), 0, timeout, &|| false).unwrap_or(0)
}

/// Waits for the reply, unless `suffices` comes first: a large tree takes long to remove.
fn ask(
    (socket, device): (&Path, usize),
    free_bytes: u64,
    timeout: Duration,
    suffices: &dyn Fn() -> bool,
) -> Option<u64> {
    let mut stream = UnixStream::connect(socket).ok()?;
    stream.set_read_timeout(Some(LOOK_INTERVAL)).ok()?;
    stream.write_all(format!("{device} {free_bytes}\n").as_bytes()).ok()?;
    let (mut reader, mut reply, since) = (BufReader::new(stream), String::new(), Instant::now());
    while reader.read_line(&mut reply).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        if suffices() || since.elapsed() > timeout {
            return None;
        }
    }
    reply.trim().parse().ok()
}

pub(super) struct KeptResults {
    socket: PathBuf,
    device: usize,
    timeout: Duration,
    bytes: Cell<u64>,
    failed: Cell<Option<Instant>>,
}

impl KeptResults {
    pub(super) fn new(
        (socket, device): (PathBuf, usize),
        bytes: u64,
        timeout: Duration,
    ) -> KeptResults {
        KeptResults { socket, device, timeout, bytes: bytes.into(), failed: Cell::new(None) }
    }
}

impl Reclaimer for KeptResults {
    fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    fn reclaim(&self, free_bytes: u64, suffices: &dyn Fn() -> bool) -> bool {
        if self.failed.get().is_some_and(|failed| failed.elapsed() < PAUSE_AFTER_FAILURE) {
            return false;
        }
        if let Some(left) = ask((&self.socket, self.device), free_bytes, self.timeout, suffices) {
            self.bytes.set(left);
        }
        let sufficed = suffices();
        self.failed.set((!sufficed).then(Instant::now));
        sufficed
    }
}
