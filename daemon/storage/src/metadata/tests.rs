//! The store against a map, and its journal against damage.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use mayfly_cluster::CopyId;
use mayfly_protocol::Ino;
use proptest::collection::vec;
use proptest::prelude::*;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::task::{LocalSet, yield_now};

use super::dentries::MEMORY_BYTES_PER_DENTRY;
use super::*;
use crate::device::{BackingFile, Chore, Device, DiskUsage, Operation};

/// Small enough that every few batches are checkpointed into redb.
const LITTLE_MEMORY_BYTES: u64 = 8 << 10;
const AMPLE_MEMORY_BYTES: u64 = 64 << 20;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
struct Value(Vec<u8>);

impl Record for Value {
    const TABLE: Table = Table::Xattrs;
}

type Model = BTreeMap<(u64, u64), Value>;
type Changes = Vec<((u64, u64), Option<Value>)>;

fn changes() -> impl Strategy<Value = Changes> {
    let value =
        prop_oneof![1 => Just(None), 2 => vec(any::<u8>(), 0..40).prop_map(|it| Some(Value(it)))];
    vec(((0..3u64, prop_oneof![0..5u64, Just(u64::MAX)]), value), 1..5)
}

fn op(serial: usize) -> Op {
    Op { slot: serial as u64 % 3, serial: serial as u64 }
}

fn commit(store: &MetadataStore, model: &mut Model, changes: &Changes, serial: usize) {
    let mut batch = Batch::default().save_reply(op(serial), serial as u64);
    for (key, value) in changes {
        batch = batch.set(key.0, key.1, value.as_ref());
        match value {
            Some(value) => model.insert(*key, value.clone()),
            None => model.remove(key),
        };
    }
    store.commit(batch).unwrap();
}

fn content(store: &MetadataStore) -> Model {
    let records = store.all::<Value>().unwrap().into_iter();
    records.map(|(key, value)| ((key.major, key.minor), value)).collect()
}

/// Returns a journal of `batches`, and its length and content before them and after each.
fn journal_of(dir: &Path, batches: &[Changes]) -> (Vec<u8>, Vec<(u64, Model)>) {
    let (store, mut model) = (MetadataStore::open(dir, AMPLE_MEMORY_BYTES).unwrap(), Model::new());
    let mut states = vec![(0, Model::new())];
    for (serial, changes) in batches.iter().enumerate() {
        commit(&store, &mut model, changes, serial);
        states.push((store.engine.scribe.extent.get().length, model.clone()));
    }
    let length = store.engine.scribe.extent.get().length as usize;
    (fs::read(dir.join("journal.0")).unwrap()[..length].to_vec(), states)
}

fn dir() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn records_and_saved_replies_outlast_checkpoints_and_restarts(steps in vec((changes(), 0..8u8), 1..40)) {
        let (dir, mut model) = (dir(), Model::new());
        let mut store = MetadataStore::open(dir.path(), LITTLE_MEMORY_BYTES).unwrap();
        for (serial, (changes, restart)) in steps.iter().enumerate() {
            commit(&store, &mut model, changes, serial);
            if *restart == 0 {
                drop(store);
                store = MetadataStore::open(dir.path(), LITTLE_MEMORY_BYTES).unwrap();
            }
            prop_assert_eq!(&content(&store), &model);
            let (major, minor) = changes[0].0;
            prop_assert_eq!(store.get(major, minor).unwrap(), model.get(&(major, minor)).cloned());
            let following = model.range((major, minor)..=(major, u64::MAX)).take(2);
            let following: Vec<_> = following.map(|(key, value)| (key.1, value.clone())).collect();
            prop_assert_eq!(store.scan::<Value>(major, minor, 2).now_or_never().unwrap().unwrap(), following);
            store.commit(Batch::default().save_reply(op(serial.saturating_sub(3)), serial.saturating_sub(3) as u64)).unwrap();
            for earlier in 0..serial + 2 {
                let expected = (earlier + 3 > serial).then_some((earlier <= serial).then_some(earlier as u64));
                prop_assert_eq!(store.saved_reply(op(earlier)).ok(), expected);
            }
        }
    }
}

/// A disk on which all else has a turn before and after each chore.
struct SlowDisk;

impl Device for SlowDisk {
    fn dir(&self) -> &Path {
        Path::new("")
    }

    fn is_memory(&self) -> bool {
        false
    }

    fn read(&self, _: BackingFile, _: Range<u64>) -> LocalBoxFuture<'_, io::Result<Bytes>> {
        unreachable!("records are no file data")
    }

    fn change(&self, _: BackingFile, _: Vec<Operation>) -> LocalBoxFuture<'_, io::Result<()>> {
        unreachable!("records are no file data")
    }

    fn run(&self, _: Chore, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            yield_now().await;
            work();
            yield_now().await;
        })
    }

    fn usage(&self) -> io::Result<Option<DiskUsage>> {
        Ok(None)
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    /// The engine panics at a read that it cannot serve from memory.
    #[test]
    fn resident_records_stay_in_memory_and_current_through_checkpoints(
        steps in vec((changes(), 0..3u64, 0..5u64, 0..4u8), 20..60),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (dir, mut model, mut held) = (dir(), Model::new(), Vec::new());
        LocalSet::new().block_on(&runtime, async {
            let store = MetadataStore::open(dir.path(), LITTLE_MEMORY_BYTES).unwrap();
            store.begin_serving(Rc::new(SlowDisk));
            for (serial, (changes, major, minor, kind)) in steps.into_iter().enumerate() {
                commit(&store, &mut model, &changes, serial);
                for _ in 0..=minor {
                    yield_now().await;
                }
                let following = Vec::from_iter(model.range((major, minor)..=(major, u64::MAX)));
                let following = following.iter().map(|(key, value)| (key.1, (*value).clone()));
                let keys = match kind {
                    0 => Table::Xattrs.at(major, minor),
                    1 => Table::Xattrs.under(major, minor),
                    _ => {
                        let found = store.scan::<Value>(major, minor, kind.into()).await.unwrap();
                        assert_eq!(found, Vec::from_iter(following.take(kind.into())));
                        held.truncate(1);
                        continue;
                    }
                };
                held.insert(0, (store.page_in([keys]).await.unwrap(), major, minor, kind));
                for &(_, major, minor, kind) in &held {
                    for key in (minor..if kind == 0 { minor + 1 } else { 5 }).map(|it| (major, it)) {
                        assert_eq!(store.get(key.0, key.1).unwrap(), model.get(&key).cloned());
                    }
                }
            }
            assert!(dir.path().join(database::FILE).exists());
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn a_journal_cut_short_keeps_its_whole_batches(batches in vec(changes(), 1..6), cut: usize) {
        let dir = dir();
        let (journal, states) = journal_of(dir.path(), &batches);
        let cut = cut % journal.len();
        fs::write(dir.path().join("journal.0"), &journal[..cut]).unwrap();
        let mut model = states.into_iter().rfind(|(length, _)| *length <= cut as u64).unwrap().1;
        let store = MetadataStore::open(dir.path(), AMPLE_MEMORY_BYTES).unwrap();
        prop_assert_eq!(&content(&store), &model);
        commit(&store, &mut model, &batches[0], 0);
        drop(store);
        prop_assert_eq!(content(&MetadataStore::open(dir.path(), AMPLE_MEMORY_BYTES).unwrap()), model);
    }

    #[test]
    fn damage_to_a_journal_is_never_taken_for_its_end(
        batches in vec(changes(), 2..6),
        place: usize,
        bits in 1..=u8::MAX,
    ) {
        let dir = dir();
        let (mut journal, states) = journal_of(dir.path(), &batches);
        journal[place % states[states.len() - 2].0 as usize] ^= bits;
        fs::write(dir.path().join("journal.0"), journal).unwrap();
        prop_assert!(MetadataStore::open(dir.path(), AMPLE_MEMORY_BYTES).is_err());
    }

    #[test]
    fn garbage_in_a_journal_adds_no_record(changes in changes(), garbage in vec(any::<u8>(), 0..200)) {
        let dir = dir();
        let (journal, mut states) = journal_of(dir.path(), &[changes]);
        fs::write(dir.path().join("journal.0"), [journal, garbage].concat()).unwrap();
        if let Ok(store) = MetadataStore::open(dir.path(), AMPLE_MEMORY_BYTES) {
            prop_assert_eq!(content(&store), states.remove(1).1);
        }
    }
}

#[test]
fn a_dentry_ends_with_any_change_of_its_record_and_so_makes_space() {
    let dir = tempfile::tempdir().unwrap();
    let store = MetadataStore::open(dir.path(), 2 * MEMORY_BYTES_PER_DENTRY).unwrap();
    let note = |hash| store.dentries().note((Ino::ROOT, hash), Ino(100 + hash));
    let dentries =
        || [0, 1, 2].map(|hash| store.dentries().get((Ino::ROOT, hash)).map(|ino| ino.0));
    let change = |table, hash, value| {
        store.commit(Batch::of(vec![(Key::new(table, Ino::ROOT.0, hash), value)])).unwrap()
    };
    (0..3).for_each(note);

    change(Table::Inode, 0, None);
    assert_eq!(dentries(), [Some(100), Some(101), None]);
    change(Table::Entry, 0, None);
    change(Table::Entry, 1, Some(vec![1]));
    note(2);
    assert_eq!(dentries(), [None, None, Some(102)]);
}

#[test]
fn each_copy_has_records_of_its_own_and_is_erased_alone() {
    let dir = dir();
    let node = MetadataStore::open(dir.path(), LITTLE_MEMORY_BYTES).unwrap();
    let copies = [0, 1].map(|id| node.of_copy(CopyId(id)).unwrap());
    for (byte, store) in (0..).zip(copies.iter().chain([&node])) {
        (0..50).for_each(|minor| {
            store.commit(Batch::default().put(7, minor, &Value(vec![byte]))).unwrap()
        });
    }
    copies[0].close();
    assert!(copies[0].all::<Value>().is_err() && copies[0].commit(Batch::default()).is_err());
    while copies[0].erase(20).now_or_never().unwrap().unwrap() {}
    assert_eq!(content(&node.of_copy(CopyId(0)).unwrap()), Model::new());
    for (byte, store) in [(1, &copies[1]), (2, &node)] {
        assert_eq!(content(store), (0..50).map(|minor| ((7, minor), Value(vec![byte]))).collect());
    }
}
