//! The counters that the fronts add to. Reads that the shim serves alone are in the shared cache.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mayfly_base::Counter;
use mayfly_protocol::busy_files::Traffic;
use mayfly_protocol::{Attr, Ino, Kind};
use mayfly_staging::{Location, Totals};
use mayfly_vfs::Vfs;
use tokio::time::Instant;

use super::latency::{Histogram, Operation};
use super::sums::Activity;
use super::timeline::Timeline;
use super::transfers::{TransferKind, TransferStatus, Transfers, Watch};

/// Reading the clock costs more than all else here. So of each kind of the shim's calls, this many
/// are all timed, and after that one in `2^SAMPLING_BITS` stands for the others.
const TIMED_IN_FULL: u64 = 4096;
const SAMPLING_BITS: u32 = 3;

pub(crate) struct Recorder {
    vfs: Rc<Vfs>,
    read_files: Counter,
    read_bytes: Counter,
    source_files: Counter,
    source_bytes: Counter,
    written_files: Counter,
    written_bytes: Counter,
    fuse_waited_ns: Counter,
    operations: [(Counter, Histogram); Operation::ALL.len()],
    pub(super) timeline: Timeline,
    pub(super) transfers: Transfers,
}

/// An operation that has begun.
#[must_use]
pub(crate) struct Timer {
    operation: Operation,
    /// When it began and how many it stands for, if it is being timed.
    timed: Option<(Instant, u64)>,
}

impl Recorder {
    pub(crate) fn new(vfs: &Rc<Vfs>) -> Recorder {
        mayfly_base::assemble!(Recorder { vfs; read_files, read_bytes, source_files, source_bytes, written_files, written_bytes, fuse_waited_ns, operations, timeline, transfers })
    }

    pub(crate) fn busy_files(&self) -> impl Iterator<Item = Traffic> {
        self.vfs.shared_cache().busy_files.iter()
    }

    /// Follows a copy from its start.
    pub(crate) fn watch(&self, kind: TransferKind, path: &[u8], location: &Location) -> Watch<'_> {
        self.transfers.watch(&self.timeline, kind, path, location)
    }

    pub(crate) fn transfers(&self) -> Vec<TransferStatus> {
        self.transfers.latest()
    }

    /// Says that something is happening, which the timeline should follow.
    pub(crate) fn stir(&self) {
        self.timeline.stir();
    }

    /// Counts an operation, and returns how many of its kind there have been.
    pub(crate) fn count(&self, operation: Operation) -> u64 {
        self.stir();
        self.operations[operation as usize].0.next()
    }

    /// Counts a call of the shim's, and perhaps starts to time it.
    pub(crate) fn begin(&self, operation: Operation) -> Timer {
        let weight = weight_of(self.count(operation));
        Timer { operation, timed: (weight > 0).then(|| (Instant::now(), weight)) }
    }

    pub(crate) fn end(&self, timer: Timer) {
        if let Some((began, weight)) = timer.timed {
            self.operations[timer.operation as usize].1.add(began.elapsed(), weight);
        }
    }

    /// Counts a request of FUSE's. These are all timed, as only the daemon knows of the wait.
    pub(crate) fn count_fuse(&self, operation: Operation, took: Duration) {
        self.count(operation);
        self.operations[operation as usize].1.add(took, 1);
        self.fuse_waited_ns.add(took.as_nanos() as u64);
    }

    pub(crate) fn count_open(&self, attr: &Attr, flags: i32) {
        if attr.kind() == Kind::File && flags & libc::O_PATH == 0 {
            let reads = flags & libc::O_ACCMODE == libc::O_RDONLY;
            if reads { &self.read_files } else { &self.written_files }.add(1);
            self.source_files.add((reads && attr.ino.is_from_source()).into());
        }
    }

    /// Counts bytes that the daemon has handed to a program.
    pub(crate) fn count_read(&self, ino: Ino, bytes: u64) {
        self.read_bytes.add(bytes);
        if ino.is_from_source() {
            self.source_bytes.add(bytes);
        }
        self.vfs.shared_cache().busy_files.add_read(ino, bytes);
    }

    /// Counts bytes that a program has written.
    pub(crate) fn count_written(&self, ino: Ino, bytes: u64) {
        self.written_bytes.add(bytes);
        self.vfs.shared_cache().busy_files.add_written(ino, bytes);
    }

    pub(crate) fn activity(&self) -> Activity {
        let native = &self.vfs.shared_cache().totals;
        let native_opens = native.native_opens.load(Relaxed);
        let operations = Operation::ALL.into_iter().zip(&self.operations).map(
            |(operation, (count, histogram))| {
                let unseen = if operation == Operation::Open { native_opens } else { 0 };
                (operation, histogram.latency(count.get().saturating_add(unseen)))
            },
        );
        let mut read = Totals { files: self.read_files.get(), bytes: self.read_bytes.get() };
        read.files = read.files.saturating_add(native_opens);
        read.bytes = read.bytes.saturating_add(native.native_read_bytes.load(Relaxed));
        let waited_ns = native.waited_ns.load(Relaxed).saturating_add(self.fuse_waited_ns.get());
        Activity {
            read,
            written: Totals { files: self.written_files.get(), bytes: self.written_bytes.get() },
            read_of_sources: Totals {
                files: self.source_files.get().saturating_add(native.source_opens.load(Relaxed)),
                bytes: self
                    .source_bytes
                    .get()
                    .saturating_add(native.source_read_bytes.load(Relaxed)),
            },
            fetched_bytes: self.vfs.reader.fetched_bytes(),
            waited_seconds: Duration::from_nanos(waited_ns).as_secs_f64(),
            staged_in: self.transfers.staged_in.get(),
            staged_out: self.transfers.staged_out.get(),
            operations: operations.collect(),
        }
    }
}

/// How many calls the `count`th stands for. The choice follows no period that a program may have.
fn weight_of(count: u64) -> u64 {
    match count.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SAMPLING_BITS) {
        _ if count <= TIMED_IN_FULL => 1,
        0 => 1 << SAMPLING_BITS,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timed_calls_stand_for_all_of_them_at_any_stride() {
        for stride in [1, 2, 3, 8, 16] {
            let total: u64 = (1..=100_000).map(|call| weight_of(call * stride)).sum();
            assert!(total.abs_diff(100_000) < 500, "{total} at stride {stride}");
        }
    }
}
