//! What the frame decoder and the dispatcher make of bad input.

use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::FutureExt;

use mayfly_protocol::Rank;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::bulk::{Bulk, Excerpt};
use super::calls::{Ping, request};
use super::frame::{BULK_BYTES_MAX, Frame, MESSAGE_BYTES_MAX};
use super::outbox::Outbox;
use crate::calls::dispatch;
use crate::simulation::{Cluster, Setup, seeded, simulate, with_a_node};

/// Nothing here waits for anything but the other futures that it is joined with.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work)
}

fn content(frame: &Frame) -> impl PartialEq + std::fmt::Debug + use<> {
    let bulk: Vec<_> = frame.bulk.slices().cloned().collect();
    (
        frame.id,
        frame.call,
        frame.flag,
        frame.era,
        (frame.clock_us, frame.stamp, frame.received),
        frame.message.clone(),
        bulk,
    )
}

fn frame() -> impl Strategy<Value = Frame> {
    let bytes = || vec(any::<u8>(), 0..100).prop_map(bytes::Bytes::from);
    (any::<(u64, u16, bool, u64, u64, u64, u32)>(), bytes(), bytes()).prop_map(
        |((id, call, flag, era, clock_us, stamp, received), message, bulk)| Frame {
            id,
            call,
            flag,
            era,
            clock_us,
            stamp,
            received,
            message,
            bulk: Bulk::of(bulk),
        },
    )
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let (outbox, mut bytes) = (Outbox::default(), Vec::new());
    frames.iter().for_each(|frame| outbox.push(frame.clone()));
    assert!(
        outbox.write_to(&mut bytes, |_| {}).now_or_never().is_none(),
        "it waits for more frames"
    );
    bytes
}

fn decode(bytes: &mut &[u8]) -> io::Result<Frame> {
    block_on(Frame::read(bytes, None))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn frames_arrive_as_they_were_sent(frames in vec(frame(), 1..4)) {
        let mut bytes = &encode(&frames)[..];
        for frame in frames {
            prop_assert_eq!(content(&decode(&mut bytes).unwrap()), content(&frame));
        }
        prop_assert!(bytes.is_empty());
    }

    #[test]
    fn a_truncated_frame_is_refused(frame in frame(), cut: usize) {
        let bytes = encode(&[frame]);
        let refusal = decode(&mut &bytes[..cut % bytes.len()]).unwrap_err();
        prop_assert_eq!(refusal.kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn damage_to_a_header_or_a_message_is_refused(frame in frame(), place: usize, bits in 1..=u8::MAX) {
        let mut bytes = encode(std::slice::from_ref(&frame));
        let guarded = bytes.len() - frame.bulk.len();
        bytes[place % guarded] ^= bits;
        prop_assert!(decode(&mut &bytes[..]).is_err());
    }

    #[test]
    fn garbage_is_no_frame(lengths in [0..50u32, 0..50u32], garbage in vec(any::<u8>(), 0..200)) {
        let bytes = [lengths.map(u32::to_le_bytes).as_flattened(), &garbage].concat();
        prop_assert!(decode(&mut &bytes[..]).is_err());
    }
}

#[test]
fn an_excerpt_keeps_its_place_and_its_length_past_the_end_of_its_file() {
    let mut file = tempfile::tempfile().unwrap();
    io::Write::write_all(&mut file, b"mayfly").unwrap();
    let bulk = Bulk::of(Excerpt { file: file.into(), range: 3..8 });
    let bytes = encode(&[Frame { bulk, ..Frame::default() }, Frame::default()]);
    let mut bytes = &bytes[..];
    assert_eq!(decode(&mut bytes).unwrap().bulk.take_all().unwrap(), b"fly\0\0"[..]);
    assert_eq!(content(&decode(&mut bytes).unwrap()), content(&Frame::default()));
}

#[test]
fn an_oversized_frame_is_refused_by_its_header() {
    for lengths in [[MESSAGE_BYTES_MAX + 1, 0], [0, BULK_BYTES_MAX + 1], [u32::MAX as usize; 2]] {
        let mut bytes = encode(&[Frame::default()]);
        bytes[..8]
            .copy_from_slice(lengths.map(|length| (length as u32).to_le_bytes()).as_flattened());
        assert_eq!(decode(&mut &bytes[..]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

/// Mostly zeros and small offsets, so that much of it gets past the first checks. What is valid
/// by chance is decoded, but not served.
#[test]
fn garbage_in_a_sound_frame_is_decoded_safely() {
    let mut random = fastrand::Rng::with_seed(6);
    let (mut valid, mut refused) = (0, 0);
    with_a_node(|node| {
        for _ in 0..30_000 {
            let (length, zeros) = (random.usize(..300), random.u8(..));
            let mut byte = || match random.u8(..) {
                chance if chance < zeros => 0,
                _ => random.choice([1, 2, 8, 0x80, 0xf0, 0xff, 0xff, 0xff]).unwrap(),
            };
            let message = (0..length).map(|_| byte()).collect();
            let request = Frame { call: random.u16(..100), message, ..Frame::default() };
            *if dispatch(node, Rank(0), request, Default::default()).is_some() {
                &mut valid
            } else {
                &mut refused
            } += 1;
        }
    });
    assert!(valid > 1000 && refused > 1000, "{valid} were valid, and {refused} refused");
}

/// Connects to node 0 as node 1, sends `said`, and returns whether a frame comes back.
async fn is_answered(cluster: &Cluster, serial: u64, said: &[u8]) -> bool {
    let caller = cluster.node(Rank(1)).unwrap();
    let mut connection = caller.peers.transport.connect(Rank(0), 0).await.unwrap();
    caller.greet_server(&mut connection, Rank(0), serial).await.unwrap();
    _ = connection.writer.write_all(said).await;
    let answer = timeout(Duration::from_secs(1), Frame::read(&mut connection.reader, None));
    answer.await.expect("it neither answers nor hangs up").is_ok()
}

#[test]
fn a_bad_frame_ends_only_its_connection_and_an_older_connection_is_not_heard() {
    simulate(Setup::roomy(2, 1), async |cluster| {
        let ping = encode(&[Frame { id: 1, ..request(Ping) }]);
        let changed = |place: usize, byte: u8| {
            let mut bytes = ping.clone();
            bytes[place] ^= byte;
            bytes
        };
        let bad_frames = [
            changed(3, 0x80),
            changed(7, 0x80),
            changed(ping.len() - 1, 1),
            encode(&[Frame { id: 1, call: 60_000, ..Frame::default() }]),
            encode(&[Frame { id: 1, call: 1, message: vec![0xff; 40].into(), ..Frame::default() }]),
            vec![0xa5; 100],
        ];
        for (serial, bad) in (1..).zip(bad_frames) {
            assert!(!is_answered(cluster, serial, &bad).await, "{bad:?}");
        }
        assert!(is_answered(cluster, 20, &ping).await);
        assert!(!is_answered(cluster, 19, &ping).await);
    });
}

#[test]
fn the_reply_cache_holds_only_what_is_in_flight() {
    simulate(Setup::roomy(2, 1), async |cluster| {
        let caller = cluster.node(Rank(1)).unwrap();
        let peer = cluster.node(Rank(0)).unwrap().peers.get(Rank(1));
        for round in 0..200 {
            let calls = caller.call_each([Rank(0); 4], Ping);
            let reset = async { (round % 3 == 0).then(|| cluster.network.reset(Rank(0))) };
            tokio::join!(calls, reset).0.unwrap();
            assert!(peer.caller.replies.borrow().len() <= 8);
        }
    });
}
