//! A disk that is slow, finishes calls in any order, stalls and fails. A kill or a failure can come
//! in the middle of a change, and so tear it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures::future::LocalBoxFuture;
use mayfly_storage::chunks::DEVICES_DIR;
use mayfly_storage::device::{BackingFile, Chore, Device, DiskUsage, LocalDevice, Operation};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use tokio::time::{Instant, sleep, sleep_until};

/// How a node's disk behaves. It outlasts the node's daemon.
pub(super) struct Disk {
    random: RefCell<Rng>,
    delay_ms_max: u64,
    caches_names: bool,
    stalled_until: Cell<Instant>,
    failing_until: Cell<Instant>,
}

impl Disk {
    pub(super) fn new(random: Rng, delay_ms_max: u64, caches_names: bool) -> Rc<Disk> {
        let [stalled_until, failing_until] = [Instant::now(); 2].map(Cell::new);
        Rc::new(Disk {
            random: RefCell::new(random),
            delay_ms_max,
            caches_names,
            stalled_until,
            failing_until,
        })
    }

    pub(super) fn mount(self: &Rc<Self>, scratch: &Path, count: usize) -> Vec<Rc<dyn Device>> {
        let further = (1..count).map(|index| scratch.join(format!("{DEVICES_DIR}/{index}")));
        let mount = |dir: PathBuf| {
            std::fs::create_dir_all(&dir).unwrap();
            Rc::new(Mounted { disk: self.clone(), real: LocalDevice::open(&dir, 0).unwrap() }) as _
        };
        [scratch.to_owned()].into_iter().chain(further).map(mount).collect()
    }

    /// No call ends for so long.
    pub(super) fn stall(&self, duration: Duration) {
        self.stalled_until.update(|until| until.max(Instant::now() + duration));
    }

    /// Many calls fail for so long.
    pub(super) fn fail(&self, duration: Duration) {
        self.failing_until.update(|until| until.max(Instant::now() + duration));
    }

    /// Mostly none, as for what the page cache takes.
    async fn wait(&self) -> io::Result<()> {
        let (is_slow, delay_ms, is_unlucky) = {
            let mut random = self.random.borrow_mut();
            (random.u8(..4) == 0, random.u64(..=self.delay_ms_max), random.u8(..4) == 0)
        };
        if is_slow && delay_ms > 0 {
            sleep(Duration::from_millis(delay_ms)).await;
        }
        while Instant::now() < self.stalled_until.get() {
            sleep_until(self.stalled_until.get()).await;
        }
        match is_unlucky && Instant::now() < self.failing_until.get() {
            true => Err(io::Error::from_raw_os_error(libc::EIO)),
            false => Ok(()),
        }
    }

    fn tear(&self, operation: Operation) -> Vec<Operation> {
        let Operation::Write(offset, mut bytes) = operation else { return vec![operation] };
        let head = bytes.split_to(self.random.borrow_mut().usize(..=bytes.len()));
        let rest = Operation::Write(offset + head.len() as u64, bytes);
        vec![Operation::Write(offset, head), rest]
    }
}

struct Mounted {
    disk: Rc<Disk>,
    real: LocalDevice,
}

impl Device for Mounted {
    fn dir(&self) -> &Path {
        self.real.dir()
    }

    fn is_memory(&self) -> bool {
        self.disk.delay_ms_max == 0
    }

    fn read(&self, file: BackingFile, range: Range<u64>) -> LocalBoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            self.disk.wait().await?;
            let bytes = self.real.read(file, range).await?;
            self.disk.wait().await.map(|()| bytes)
        })
    }

    fn change(
        &self,
        file: BackingFile,
        operations: Vec<Operation>,
    ) -> LocalBoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let mut first =
                Vec::from_iter(operations.into_iter().flat_map(|it| self.disk.tear(it)));
            let rest = first.split_off(self.disk.random.borrow_mut().usize(..=first.len()));
            for part in [first, rest] {
                self.disk.wait().await?;
                self.real.change(file.clone(), part).await?;
            }
            Ok(())
        })
    }

    /// These are only slow.
    fn run(&self, _: Chore, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            _ = self.disk.wait().await;
            work();
            _ = self.disk.wait().await;
        })
    }

    fn open_if_cached(&self, dir: &File, name: &[u8], mode: OFlag) -> Option<nix::Result<File>> {
        let open = || openat(dir, name, mode | OFlag::O_NOFOLLOW, Mode::empty()).map(File::from);
        self.disk.caches_names.then(open)
    }

    fn usage(&self) -> io::Result<Option<DiskUsage>> {
        self.real.usage()
    }
}
