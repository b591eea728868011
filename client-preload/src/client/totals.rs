//! Counts what this process does without the daemon, and adds it to the shared cache in batches, so
//! that busy processes do not fight over one cache line.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use mayfly_protocol::Ino;

use super::attach;

const BATCH_READ_BYTES: u64 = 16 << 20;
const BATCH_OPENS: u64 = 128;
const BATCH_WAITED_NS: u64 = 10_000_000;

pub(crate) struct Totals {
    read_bytes: AtomicU64,
    opens: AtomicU64,
    waited_ns: AtomicU64,
    source_read_bytes: AtomicU64,
    source_opens: AtomicU64,
    /// Stands for the range that was mapped last.
    last_mapped: AtomicU64,
    /// The file that was read last, and how much of it since another one was.
    run_ino: AtomicU64,
    run_bytes: AtomicU64,
}

impl Totals {
    pub(crate) fn count_native_read(&self, ino: Ino, bytes: usize) {
        if self.run_ino.load(Relaxed) != ino.0 {
            self.end_run();
            self.run_ino.store(ino.0, Relaxed);
        }
        self.run_bytes.fetch_add(bytes as u64, Relaxed);
        if ino.is_from_source() {
            self.source_read_bytes.fetch_add(bytes as u64, Relaxed);
        }
        self.add(&self.read_bytes, bytes as u64, BATCH_READ_BYTES);
    }

    /// A mapped range counts as read. Loaders of models map a file twice, and read it once.
    pub(crate) fn count_mapped(&self, ino: Ino, offset: u64, bytes: u64) {
        let range = ino.0 ^ offset.rotate_left(16) ^ bytes.rotate_left(32);
        if self.last_mapped.swap(range, Relaxed) != range {
            self.count_native_read(ino, bytes as usize);
        }
    }

    pub(crate) fn count_native_open(&self, ino: Ino) {
        if ino.is_from_source() {
            self.source_opens.fetch_add(1, Relaxed);
        }
        self.add(&self.opens, 1, BATCH_OPENS);
    }

    pub(super) fn count_wait(&self, time: Duration) {
        self.add(&self.waited_ns, time.as_nanos() as u64, BATCH_WAITED_NS);
    }

    fn add(&self, counter: &AtomicU64, amount: u64, batch: u64) {
        if counter.fetch_add(amount, Relaxed) + amount >= batch {
            self.flush();
        }
    }

    fn end_run(&self) {
        if let (bytes @ 1.., Some(shared_cache)) =
            (self.run_bytes.swap(0, Relaxed), attach::mapped_shared_cache())
        {
            shared_cache.busy_files.add_read(Ino(self.run_ino.load(Relaxed)), bytes);
        }
    }

    pub(crate) fn flush(&self) {
        let Some(shared_cache) = attach::mapped_shared_cache() else { return };
        let totals = &shared_cache.totals;
        for (total, own) in [
            (&totals.native_read_bytes, &self.read_bytes),
            (&totals.native_opens, &self.opens),
            (&totals.source_read_bytes, &self.source_read_bytes),
            (&totals.source_opens, &self.source_opens),
            (&totals.waited_ns, &self.waited_ns),
        ] {
            total.fetch_add(own.swap(0, Relaxed), Relaxed);
        }
        self.end_run();
    }
}
