//! The door: what the handshake, the frame decoder and the dispatcher make of bad input.

use std::io::{self, ErrorKind};

use futures::FutureExt;

use mayfly_protocol::Rank;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, WriteHalf, duplex, split};

use super::bulk::{Bulk, Excerpt};
use super::frame::{BULK_BYTES_MAX, Frame, MESSAGE_BYTES_MAX};
use super::handshake::{Party, Role, shake};
use super::outbox::Outbox;
use super::transport::{Connection, Writer};
use crate::calls::dispatch;
use crate::simulation::{seeded, with_a_node};

const SECRET: [u8; 32] = [1; 32];
const CALLER: Party = Party { rank: Rank(1), birth: 11 };
const SERVER: Party = Party { rank: Rank(2), birth: 22 };
const GREETING_BYTES: usize = 38;
const PROOF_BYTES: usize = 32;

impl Writer for Vec<u8> {}
impl Writer for WriteHalf<DuplexStream> {}

/// Nothing here waits for anything but the other futures that it is joined with.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work)
}

fn content(frame: &Frame) -> impl PartialEq + std::fmt::Debug + use<> {
    let bulk: Vec<_> = frame.bulk.slices().cloned().collect();
    (frame.id, frame.call, frame.flag, frame.era, frame.message.clone(), bulk)
}

fn frame() -> impl Strategy<Value = Frame> {
    let bytes = || vec(any::<u8>(), 0..100).prop_map(bytes::Bytes::from);
    (any::<(u64, u16, bool, u64)>(), bytes(), bytes()).prop_map(
        |((id, call, flag, era), message, bulk)| Frame {
            id,
            call,
            flag,
            era,
            message,
            bulk: Bulk::of(bulk),
        },
    )
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let (outbox, mut bytes) = (Outbox::default(), Vec::new());
    frames.iter().for_each(|frame| outbox.push(frame));
    assert!(outbox.write_to(&mut bytes).now_or_never().is_none(), "it waits for more frames");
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
            *if dispatch(node, Rank(0), request).is_some() { &mut valid } else { &mut refused } +=
                1;
        }
    });
    assert!(valid > 1000 && refused > 1000, "{valid} were valid, and {refused} refused");
}

fn connected() -> [Connection; 2] {
    <[_; 2]>::from(duplex(4096)).map(|end| {
        let (reader, writer) = split(end);
        Connection { reader: Box::new(reader), writer: Box::new(writer) }
    })
}

/// As [`shake`], and hangs up afterwards.
async fn greet(mut end: Connection, secret: [u8; 32], role: Role) -> io::Result<Party> {
    shake(&mut end, &secret, if role == Role::Caller { CALLER } else { SERVER }, role).await
}

/// Has a party hear `said`. Returns its verdict, and all that it has said itself.
fn hear(role: Role, said: &[u8]) -> (io::Result<Party>, Vec<u8>) {
    let [mut stranger, party] = connected();
    block_on(async {
        stranger.writer.write_all(said).await.unwrap();
        stranger.writer.shutdown().await.unwrap();
        let (verdict, mut answer) = (greet(party, SECRET, role).await, Vec::new());
        stranger.reader.read_to_end(&mut answer).await.unwrap();
        (verdict, answer)
    })
}

/// What the caller and the server say in a handshake that succeeds.
fn overhear() -> [Vec<u8>; 2] {
    let ([caller, near], [far, server]) = (connected(), connected());
    let relay = async |mut from: Box<dyn tokio::io::AsyncRead + Unpin>,
                       mut to: Box<dyn tokio::io::AsyncWrite + Unpin>| {
        let mut said = vec![0; GREETING_BYTES + PROOF_BYTES];
        for part in said.chunks_mut(GREETING_BYTES) {
            from.read_exact(part).await.unwrap();
            to.write_all(part).await.unwrap();
        }
        said
    };
    let (server, caller, by_caller, by_server) = block_on(futures::future::join4(
        greet(caller, SECRET, Role::Caller),
        greet(server, SECRET, Role::Server),
        relay(near.reader, far.writer),
        relay(far.reader, near.writer),
    ));
    assert_eq!((caller.unwrap(), server.unwrap()), (CALLER, SERVER));
    [by_caller, by_server]
}

#[test]
fn a_wrong_secret_fails_both_sides() {
    let [caller, server] = connected();
    let (by_caller, by_server) = block_on(futures::future::join(
        greet(caller, [2; 32], Role::Caller),
        greet(server, SECRET, Role::Server),
    ));
    assert!(by_caller.is_err());
    assert_eq!(by_server.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn a_replayed_handshake_is_refused_in_either_role() {
    let recordings = overhear();
    for (role, said) in [Role::Server, Role::Caller]
        .into_iter()
        .flat_map(|role| recordings.iter().map(move |said| (role, said)))
    {
        assert_eq!(hear(role, said).0.unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}

#[test]
fn a_stranger_gets_no_proof_from_a_server() {
    let [by_caller, _] = overhear();
    let mut other_version = by_caller.clone();
    other_version[8] ^= 1;
    let request = encode(&[Frame { message: vec![0; 100].into(), ..Frame::default() }]);
    for said in [&[][..], &by_caller[..GREETING_BYTES], &by_caller, &other_version, &request] {
        let (verdict, answer) = hear(Role::Server, said);
        assert!(verdict.is_err());
        assert_eq!(answer.len(), GREETING_BYTES);
    }
}
