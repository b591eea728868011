//! The store against a map, and its journal against damage.

use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::simulation::seeded;

/// Small enough that every few batches are drained into redb.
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

fn commit(store: &Store, model: &mut Model, changes: &Changes, serial: usize) {
    let mut batch = Batch::default().receipt(op(serial), serial as u64);
    for (key, value) in changes {
        batch = batch.set(Side::Own, key.0, key.1, value.as_ref());
        match value {
            Some(value) => model.insert(*key, value.clone()),
            None => model.remove(key),
        };
    }
    store.commit(batch).unwrap();
}

fn content(store: &Store) -> Model {
    let records = store.all::<Value>().unwrap().into_iter();
    records.map(|(key, value)| ((key.major, key.minor), value)).collect()
}

/// Returns a journal of `batches`, and its length and content before them and after each.
fn journal_of(folder: &Path, batches: &[Changes]) -> (Vec<u8>, Vec<(u64, Model)>) {
    let (store, mut model) = (Store::open(folder, AMPLE_MEMORY_BYTES).unwrap(), Model::new());
    let mut states = vec![(0, Model::new())];
    for (serial, changes) in batches.iter().enumerate() {
        commit(&store, &mut model, changes, serial);
        states.push((store.journal.borrow().length(), model.clone()));
    }
    let length = store.journal.borrow().length() as usize;
    (fs::read(folder.join("journal.0")).unwrap()[..length].to_vec(), states)
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn records_and_receipts_outlast_drains_and_restarts(steps in vec((changes(), 0..8u8), 1..40)) {
        let (folder, mut model) = (folder(), Model::new());
        let mut store = Store::open(folder.path(), LITTLE_MEMORY_BYTES).unwrap();
        for (serial, (changes, restart)) in steps.iter().enumerate() {
            commit(&store, &mut model, changes, serial);
            if *restart == 0 {
                drop(store);
                store = Store::open(folder.path(), LITTLE_MEMORY_BYTES).unwrap();
            }
            prop_assert_eq!(&content(&store), &model);
            let (major, minor) = changes[0].0;
            prop_assert_eq!(store.get(Side::Own, major, minor).unwrap(), model.get(&(major, minor)).cloned());
            let following = model.range((major, minor)..=(major, u64::MAX)).take(2);
            let following: Vec<_> = following.map(|(key, value)| (key.1, value.clone())).collect();
            prop_assert_eq!(store.scan::<Value>(Side::Own, major, minor, 2).unwrap(), following);
            store.commit(Batch::default().receipt(op(serial.saturating_sub(3)), serial.saturating_sub(3) as u64)).unwrap();
            for earlier in 0..serial + 2 {
                let expected = (earlier + 3 > serial).then_some((earlier <= serial).then_some(earlier as u64));
                prop_assert_eq!(store.receipt(op(earlier)).ok(), expected);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_journal_cut_short_keeps_its_whole_batches(batches in vec(changes(), 1..6), cut: usize) {
        let folder = folder();
        let (journal, states) = journal_of(folder.path(), &batches);
        let cut = cut % journal.len();
        fs::write(folder.path().join("journal.0"), &journal[..cut]).unwrap();
        let mut model = states.into_iter().rfind(|(length, _)| *length <= cut as u64).unwrap().1;
        let store = Store::open(folder.path(), AMPLE_MEMORY_BYTES).unwrap();
        prop_assert_eq!(&content(&store), &model);
        commit(&store, &mut model, &batches[0], 0);
        drop(store);
        prop_assert_eq!(content(&Store::open(folder.path(), AMPLE_MEMORY_BYTES).unwrap()), model);
    }

    #[test]
    fn damage_to_a_journal_is_never_taken_for_its_end(
        batches in vec(changes(), 2..6),
        place: usize,
        bits in 1..=u8::MAX,
    ) {
        let folder = folder();
        let (mut journal, states) = journal_of(folder.path(), &batches);
        journal[place % states[states.len() - 2].0 as usize] ^= bits;
        fs::write(folder.path().join("journal.0"), journal).unwrap();
        prop_assert!(Store::open(folder.path(), AMPLE_MEMORY_BYTES).is_err());
    }

    #[test]
    fn garbage_in_a_journal_adds_no_record(changes in changes(), garbage in vec(any::<u8>(), 0..200)) {
        let folder = folder();
        let (journal, mut states) = journal_of(folder.path(), &[changes]);
        fs::write(folder.path().join("journal.0"), [journal, garbage].concat()).unwrap();
        if let Ok(store) = Store::open(folder.path(), AMPLE_MEMORY_BYTES) {
            prop_assert_eq!(content(&store), states.remove(1).1);
        }
    }
}
