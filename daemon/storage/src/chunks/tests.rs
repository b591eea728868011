//! The chunk store against a model of one file, on a device that tears writes.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use mayfly_base::{Result, ThreadPool};
use mayfly_cluster::{ClusterMap, CopyId};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino, Partition, Rank};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::blocks::{BLOCK, BlockSet};
use crate::device::{BackingFile, Chore, Device, DiskUsage, LocalDevice, Operation};
use crate::metadata::MetadataStore;

const FILE: Ino = Ino(7);
const BYTES: usize = 5 * BLOCK;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Half of the bytes are written, and then the device reports an error.
    Error,
    /// The same, and then the daemon dies.
    Kill,
}

struct TearingDevice {
    real: LocalDevice,
    next: Cell<Option<Fault>>,
}

impl Device for TearingDevice {
    fn dir(&self) -> &Path {
        self.real.dir()
    }

    fn is_memory(&self) -> bool {
        true
    }

    fn read(&self, file: BackingFile, range: Range<u64>) -> LocalBoxFuture<'_, io::Result<Bytes>> {
        self.real.read(file, range)
    }

    fn change(
        &self,
        file: BackingFile,
        operations: Vec<Operation>,
    ) -> LocalBoxFuture<'_, io::Result<()>> {
        let (Some(fault), [Operation::Write(offset, bytes)]) = (self.next.take(), &operations[..])
        else {
            return self.real.change(file, operations);
        };
        file.write(*offset, &bytes[..bytes.len() / 2]).unwrap();
        match fault {
            Fault::Error => Box::pin(async { Err(io::Error::from_raw_os_error(libc::EIO)) }),
            Fault::Kill => resume_unwind(Box::new(())),
        }
    }

    fn run(&self, chore: Chore, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'_, ()> {
        self.real.run(chore, work)
    }

    fn usage(&self) -> io::Result<Option<DiskUsage>> {
        Ok(None)
    }
}

struct Scratch {
    device: Rc<TearingDevice>,
    _dir: tempfile::TempDir,
}

impl Scratch {
    fn new() -> Scratch {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let real = LocalDevice::open(dir.path(), 0).unwrap();
        Scratch { device: Rc::new(TearingDevice { real, next: Cell::new(None) }), _dir: dir }
    }

    fn open(&self) -> Store {
        let metadata = Rc::new(MetadataStore::open(self.device.dir(), 64 << 20).unwrap());
        let limits = Limits {
            rank: Rank(0),
            placement: ClusterMap::first(1, 1).placement(),
            capacity_bytes: 4 * CHUNK_BYTES,
            copies: 1,
            open_files: 4,
        };
        let all = ChunkStore::open(vec![self.device.clone()], &metadata, limits).unwrap();
        let stored = all.open_copy(Partition(0), CopyId(0), Role::Primary, true).unwrap();
        Store { writer: all.writer(&stored), stored, all }
    }
}

/// With its one partition.
struct Store {
    all: ChunkStore,
    stored: Rc<StoredChunks>,
    writer: ChunkWriter,
}

impl std::ops::Deref for Store {
    type Target = ChunkStore;

    fn deref(&self) -> &ChunkStore {
        &self.all
    }
}

/// The device has no threads, so nothing waits.
fn now<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never().unwrap()
}

fn backing_file(store: &Store, ino: Ino) -> BackingFile {
    now(store.files.work_on((Place::Backing, ino), |file| Ok(file.clone()))).unwrap()
}

fn lock(store: &Store) -> FileLock {
    now(store.stored.lock(FILE))
}

fn write(store: &Store, extent: Extent) -> Result<Option<Written>> {
    now(store.writer.write(&lock(store), &Run::of(extent)))
}

fn content(store: &Store) -> Option<Vec<u8>> {
    let mut bytes =
        Vec::from(now(store.stored.read(&BlockRange::whole(FILE, 0))).unwrap().verified()?);
    bytes.resize(BYTES, 0);
    Some(bytes)
}

fn chunk_of(byte: u8) -> Checksummed {
    now(Checksummed::of(&ThreadPool::default(), vec![byte; CHUNK_BYTES as usize].into()))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn checksums_and_space_follow_the_bytes_through_torn_writes(
        steps in vec((0..BYTES, 1..2 * BLOCK, 0..4u8, 0..8u8), 1..12),
    ) {
        let (scratch, mut model) = (Scratch::new(), vec![0; BYTES]);
        let mut store = scratch.open();
        for (start, length, byte, fault) in steps {
            let (length, fault) = (length.min(BYTES - start), [Fault::Error, Fault::Kill].get(fault as usize));
            let fault = fault.copied().filter(|_| byte > 0);
            let extent = match byte {
                0 => Extent::zeros(start as u64..(start + length) as u64),
                _ => Extent::data(start as u64, vec![byte; length].into()),
            };
            scratch.device.next.set(fault);
            match catch_unwind(AssertUnwindSafe(|| write(&store, extent))) {
                Ok(written) => prop_assert_eq!(written.is_ok_and(|done| done.is_some()), fault.is_none()),
                Err(_) => store = scratch.open(),
            }
            model[start..][..if fault.is_some() { length / 2 } else { length }].fill(byte);
            prop_assert_eq!(content(&store), Some(model.clone()));
            let data = now(store.stored.data(FILE, 0)).unwrap();
            prop_assert_eq!(store.space.usage().stored_bytes, data.bytes());
        }
    }

    #[test]
    fn patches_of_different_bytes_add_up(stores in vec((0..BYTES, 1..=255u8), 0..12)) {
        let (scratch, mut model) = (Scratch::new(), vec![0; BYTES]);
        let store = scratch.open();
        for writer in 0..3 {
            let mut new = vec![0; BYTES];
            for &(at, value) in stores.iter().filter(|(at, _)| at % 3 == writer) {
                (new[at], model[at]) = (value, value);
            }
            let patch = Patch { old: vec![0; BYTES].into(), new: new.into(), is_applied_here: false };
            for (offset, run) in patch.runs() {
                let extent = Extent { offset, content: Content::Patch(run) };
                prop_assert!(!write(&store, extent.clone()).unwrap().unwrap().collided);
                prop_assert!(!extent.write_to(&backing_file(&store, Ino(8))).unwrap());
            }
        }
        prop_assert_eq!(&backing_file(&store, Ino(8)).read_padded(&(0..BYTES as u64)).unwrap(), &model);
        prop_assert_eq!(content(&store), Some(model));
    }
}

#[test]
fn only_another_value_in_a_changed_byte_is_a_collision() {
    let patch = Patch { old: b"aa"[..].into(), new: b"ba"[..].into(), is_applied_here: false };
    for (before, after, collides) in
        [(b"ax", b"bx", false), (b"ba", b"ba", false), (b"xa", b"ba", true)]
    {
        let mut bytes = *before;
        assert_eq!((patch.apply(&mut bytes), &bytes), (collides, after));
    }
}

#[test]
fn a_write_to_part_of_a_corrupt_block_waits_for_its_repair() {
    let (scratch, good) = (Scratch::new(), vec![1; BYTES]);
    let store = scratch.open();
    write(&store, Extent::data(0, good.clone().into())).unwrap();
    backing_file(&store, FILE).write(BLOCK_BYTES + 9, b"x").unwrap();
    let corrupt = now(store.stored.find_corruption(&ThreadPool::default(), (FILE, 0)));
    assert_eq!(corrupt.unwrap(), BlockSet::of(1..2));
    let write = || write(&store, Extent::data(BLOCK_BYTES, vec![1].into())).unwrap();
    assert!(write().is_none() && content(&store).is_none());
    now(store.writer.repair(&lock(&store), &BlockRange::whole(FILE, 0), &good)).unwrap();
    assert!(write().is_some() && content(&store) == Some(good));
}

#[test]
fn datasets_give_way_to_written_data_and_copies_to_owned_chunks() {
    let (scratch, size) = (Scratch::new(), 8 * CHUNK_BYTES);
    let store = scratch.open();
    let keep = |holding, chunk| {
        now(store.datasets.keep(holding, Ino(9), chunk, size, chunk_of(2))).unwrap()
    };
    let kept = |store: &ChunkStore| {
        [0, 1, 2, 3, 4].map(|chunk| now(store.datasets.has(Ino(9), chunk)).unwrap())
    };
    assert!(keep(Holding::Copied, 0) && keep(Holding::Owned, 1) && keep(Holding::Owned, 2));
    assert!(!keep(Holding::Copied, 3) && keep(Holding::Owned, 3) && !keep(Holding::Owned, 4));
    assert_eq!(kept(&store), [false, true, true, true, false]);
    drop(store);

    let store = scratch.open();
    assert_eq!(store.space.usage().cached_bytes, 3 * CHUNK_BYTES);
    let write = |chunk| write(&store, Extent::data(chunk * CHUNK_BYTES, chunk_of(1).bytes));
    (0..4).for_each(|chunk| assert!(write(chunk).is_ok()));
    assert_eq!(write(4).err().map(|error| error.errno), Some(Errno::ENOSPC));
    assert_eq!(kept(&store), [false; 5]);
    assert_eq!(store.space.usage(), Usage { stored_bytes: 4 * CHUNK_BYTES, ..Usage::default() });
}

#[test]
fn releasing_cached_blocks_spares_the_stored_ones() {
    let scratch = Scratch::new();
    let store = scratch.open();
    write(&store, Extent::data(0, vec![1; BYTES].into())).unwrap();
    let (range, size) = (BlockRange::whole(FILE, 1), CHUNK_BYTES + 100);
    let fetched = (&range, &Bytes::from(vec![2; 2 * BLOCK]));
    now(store.cached.fill(&lock(&store), fetched, size, BlockSet::default(), || true)).unwrap();
    assert_eq!(store.cached.present(FILE, 1), BlockSet::of(0..1));
    assert_eq!(backing_file(&store, FILE).read(&range.bytes()).unwrap(), [2; 100]);
    store.cached.release(FILE);
    assert_eq!(backing_file(&store, FILE).read(&range.bytes()).unwrap(), [0; 100]);
    assert_eq!((content(&store), store.space.usage().cached_bytes), (Some(vec![1; BYTES]), 0));
}

#[test]
fn removing_a_copy_frees_its_files_and_spares_those_of_the_others() {
    let scratch = Scratch::new();
    let store = scratch.open();
    write(&store, Extent::data(0, vec![1; BYTES].into())).unwrap();
    let (range, ids) = (BlockRange::whole(FILE, 1), [CopyId(1), CopyId(11)]);
    let copies = ids.map(|id| store.open_copy(Partition(0), id, Role::Follower, false).unwrap());
    for copy in &copies {
        now(copy.write_replica(&now(copy.lock(FILE)), &range, &chunk_of(3))).unwrap();
    }
    store.close_copy(&copies[0]);
    store.close_copy(&store.stored);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    [ids[0], CopyId(0)].into_iter().for_each(|id| runtime.block_on(store.remove_copy(id)).unwrap());
    assert_eq!(store.copies().unwrap(), [ids[1]]);
    assert_eq!(store.space.usage(), Usage { replica_bytes: CHUNK_BYTES, ..Usage::default() });
    assert_eq!(
        (
            store.files.list().unwrap().count(),
            now(store.files.list_files(Place::Copy(ids[0]))).unwrap().len()
        ),
        (0, 0)
    );
    assert_eq!(now(copies[1].read(&range)).unwrap().verified().unwrap(), chunk_of(3).bytes);
}
