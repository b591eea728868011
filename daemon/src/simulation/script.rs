//! Scripts: generated sequences of operations, each step on any node.

use std::sync::LazyLock;

use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

const NOISE_BYTES: usize = 3 << 20;

/// Bytes that differ for each `salt`.
pub(super) fn noise(salt: u64, length: u64) -> Bytes {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; NOISE_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    });
    let start = salt as usize * 8191 % (NOISE_BYTES - length as usize);
    Bytes::from_static(&NOISE[start..start + length as usize])
}

/// A path, chosen among those that exist when its step comes, so that most steps succeed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Existing(u8),
    Inside { directory: u8, name: u8 },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Open(Place, i32),
    MakeDirectory(Place),
    Symlink(Place, u8),
    Link(Place, Place),
    Rename(Place, Place, u32),
    Unlink(Place),
    RemoveDirectory(Place),
    Stat(Place),
    List(Place),
    /// On one of the open files, whichever node has opened it.
    Use(u8, Usage),
    Close(u8),
    Pause {
        milliseconds: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Usage {
    Write {
        offset: u64,
        length: u64,
    },
    Append {
        length: u64,
    },
    Read {
        offset: u64,
        length: u64,
    },
    /// Through the daemon, as FUSE reads.
    Copy {
        offset: u64,
        length: u64,
    },
    /// Maps a range for good. Every later step checks what it shows.
    Map {
        offset: u64,
        length: u64,
    },
    WriteMapped {
        offset: u64,
        length: u64,
    },
    Punch {
        offset: u64,
        length: u64,
    },
    Extend {
        offset: u64,
        length: u64,
    },
    Truncate {
        size: u64,
    },
    Chmod {
        mode: u32,
    },
    Stat,
    Commit,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) node: u8,
    pub(super) operation: Operation,
}

impl Operation {
    pub(super) fn places(self) -> Vec<Place> {
        use Operation::*;
        match self {
            Link(from, to) | Rename(from, to, _) => vec![from, to],
            Open(place, _) | Symlink(place, _) | MakeDirectory(place) => vec![place],
            Unlink(place) | RemoveDirectory(place) | Stat(place) | List(place) => vec![place],
            Use(..) | Close(_) | Pause { .. } => Vec::new(),
        }
    }
}

impl Usage {
    pub(super) fn written_bytes(self) -> u64 {
        use Usage::*;
        match self {
            Write { length, .. } | Append { length } | WriteMapped { length, .. } => length,
            _ => 0,
        }
    }

    pub(super) fn changes_data(self) -> bool {
        use Usage::*;
        self.written_bytes() > 0 || matches!(self, Punch { .. } | Extend { .. } | Truncate { .. })
    }
}

fn place(existing_weight: u32) -> impl Strategy<Value = Place> {
    prop_oneof![
        existing_weight => any::<u8>().prop_map(Place::Existing),
        4 => (any::<u8>(), 0..5u8).prop_map(|(directory, name)| Place::Inside { directory, name }),
    ]
}

/// Mostly near the edge of a block or a chunk.
fn offset() -> impl Strategy<Value = u64> {
    let edge = prop_oneof![
        4 => Just(0),
        2 => (0..80u64).prop_map(|block| block * BLOCK_BYTES),
        4 => (1..5u64).prop_map(|chunk| chunk * CHUNK_BYTES),
    ];
    let distance = prop_oneof![Just(0), -2..3i64, -6000..6000i64];
    (edge, distance).prop_map(|(edge, distance)| edge.saturating_add_signed(distance))
}

fn length() -> impl Strategy<Value = u64> {
    prop_oneof![
        10 => 1..200u64,
        20 => 1..10_000u64,
        6 => (1..4u64).prop_map(|blocks| blocks * BLOCK_BYTES),
        3 => 1..300_000u64,
        1 => 1..CHUNK_BYTES * 5 / 4,
    ]
}

fn usage() -> impl Strategy<Value = Usage> {
    let range = || (offset(), length());
    prop_oneof![
        14 => range().prop_map(|(offset, length)| Usage::Write { offset, length }),
        3 => length().prop_map(|length| Usage::Append { length }),
        9 => range().prop_map(|(offset, length)| Usage::Read { offset, length }),
        1 => Just(Usage::Read { offset: 0, length: 8 * CHUNK_BYTES }),
        3 => range().prop_map(|(offset, length)| Usage::Copy { offset, length }),
        1 => range().prop_map(|(offset, length)| Usage::Map { offset, length }),
        1 => range().prop_map(|(offset, length)| Usage::WriteMapped { offset, length }),
        2 => range().prop_map(|(offset, length)| Usage::Punch { offset, length }),
        1 => range().prop_map(|(offset, length)| Usage::Extend { offset, length }),
        4 => offset().prop_map(|size| Usage::Truncate { size }),
        1 => (0..0o100u32).prop_map(|others| Usage::Chmod { mode: 0o600 | others }),
        2 => Just(Usage::Stat),
        2 => Just(Usage::Commit),
    ]
}

fn operation() -> impl Strategy<Value = Operation> {
    use libc::{O_CREAT, O_EXCL, O_TRUNC};
    let flags =
        proptest::sample::select(vec![0, O_CREAT, O_CREAT, O_CREAT | O_EXCL, O_CREAT | O_TRUNC]);
    let rename_flags = proptest::sample::select(vec![0, 0, libc::RENAME_NOREPLACE]);
    let pause = prop_oneof![4 => 0..1000u64, 1 => 0..15_000u64];
    prop_oneof![
        14 => (place(6), flags).prop_map(|(place, flags)| Operation::Open(place, flags)),
        4 => place(1).prop_map(Operation::MakeDirectory),
        1 => (place(1), 0..5u8).prop_map(|(place, target)| Operation::Symlink(place, target)),
        3 => (place(30), place(1)).prop_map(|(from, to)| Operation::Link(from, to)),
        8 => (place(30), place(3), rename_flags).prop_map(|(from, to, flags)| Operation::Rename(from, to, flags)),
        3 => place(30).prop_map(Operation::Unlink),
        2 => place(30).prop_map(Operation::RemoveDirectory),
        5 => place(6).prop_map(Operation::Stat),
        2 => place(10).prop_map(Operation::List),
        45 => (any::<u8>(), usage()).prop_map(|(file, usage)| Operation::Use(file, usage)),
        3 => any::<u8>().prop_map(Operation::Close),
        2 => pause.prop_map(|milliseconds| Operation::Pause { milliseconds }),
    ]
}

pub(super) fn script() -> impl Strategy<Value = Vec<Step>> {
    let step = (any::<u8>(), operation()).prop_map(|(node, operation)| Step { node, operation });
    proptest::collection::vec(step, 1..120)
}

/// The script that `random` leads to.
pub(super) fn draw_script(random: &mut fastrand::Rng) -> Vec<Step> {
    let generator = TestRng::from_seed(RngAlgorithm::XorShift, &random.u128(..).to_le_bytes());
    let mut runner = TestRunner::new_with_rng(Config::default(), generator);
    script().new_tree(&mut runner).expect("no step is ever rejected").current()
}
