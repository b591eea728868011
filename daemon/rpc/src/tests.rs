//! Frames against bad input, and calls between two daemons.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use mayfly_base::clock::LogicalClock;
use mayfly_cluster::{ClusterMap, Epoch, MapChange};
use mayfly_protocol::{Partition, Rank};
use proptest::collection::vec;
use proptest::prelude::*;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::call::{encode_request, number};
use crate::frame::{BULK_BYTES_MAX, Frame, MESSAGE_BYTES_MAX};
use crate::greeting::greet_server;
use crate::outbox::Outbox;
use crate::transport::{Connection, Loopback};
use crate::{Bulk, Call, Config, Effect, Known, Ping, Router, Rpc};

/// Nothing here waits for anything but the other futures that it is joined with.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work)
}

fn content(frame: &Frame) -> impl PartialEq + std::fmt::Debug + use<> {
    let bulk = frame.bulk.parts().to_vec();
    (
        frame.id,
        (frame.call, frame.epoch, frame.map.clone(), frame.partition, frame.grants_lease),
        (frame.flag, frame.follows_repeats, frame.parcel),
        frame.lease_epoch,
        (frame.clock_us, frame.stamp, frame.received),
        frame.message.clone(),
        bulk,
    )
}

fn frame() -> impl Strategy<Value = Frame> {
    let bytes = || vec(any::<u8>(), 0..100).prop_map(bytes::Bytes::from);
    (any::<(u64, u32, bool, u64, u64, u64, u32)>(), bytes(), bytes()).prop_map(
        |((id, call, flag, lease_epoch, clock_us, stamp, received), message, bulk)| Frame {
            id,
            call,
            epoch: Epoch(!call),
            map: message.slice(..message.len() / 3),
            partition: flag.then_some(Partition(call as u16 / 2)),
            grants_lease: id % 3 == 0,
            flag,
            follows_repeats: id % 2 == 0,
            parcel: None,
            lease_epoch,
            clock_us,
            stamp,
            received,
            message,
            bulk: Bulk::of(bulk),
        },
    )
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let (outbox, mut bytes) = (Rc::new(Outbox::default()), Vec::new());
    frames.iter().for_each(|frame| outbox.push(frame.clone()));
    assert!(
        outbox.write_to(&Rc::default(), &mut bytes, |_| {}).now_or_never().is_none(),
        "it waits for more frames"
    );
    bytes
}

fn decode(bytes: &mut &[u8]) -> io::Result<Frame> {
    block_on(Frame::read(bytes, None))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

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
fn an_oversized_frame_is_refused_by_its_header() {
    for lengths in [[MESSAGE_BYTES_MAX + 1, 0], [0, BULK_BYTES_MAX + 1], [u32::MAX as usize; 2]] {
        let mut bytes = encode(&[Frame::default()]);
        bytes[..8]
            .copy_from_slice(lengths.map(|length| (length as u32).to_le_bytes()).as_flattened());
        assert_eq!(decode(&mut &bytes[..]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

const DEADLINE: Duration = Duration::from_secs(30);

/// Says how often it has been served, and whether by a replica.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct Count(Vec<u8>);

impl Call for Count {
    type Reply = (u32, bool);
    const EFFECT: Effect = Effect::Reads;
}

/// Runs `test` with two daemons that have two copies. Neither listens yet.
fn with_two(test: impl AsyncFnOnce([(Rc<Rpc>, Rc<Router>); 2])) {
    with_two_closed(
        || Known::fixed(ClusterMap::first(2, 2)),
        async |daemons| {
            daemons.iter().for_each(|(_, router)| router.open());
            test(daemons).await
        },
    );
}

/// As [`with_two`], with daemons that have yet to recover.
fn with_two_closed(known: fn() -> Known, test: impl AsyncFnOnce([(Rc<Rpc>, Rc<Router>); 2])) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.unwrap(), async {
        let network = Loopback::network(2);
        test([0, 1].map(|rank| {
            let config = Config {
                workers: Default::default(),
                rank: Rank(rank),
                store_id: rank.into(),
                incarnation: 1,
                journal: Rc::default(),
                deadline: DEADLINE,
                memory_bytes: 1 << 20,
                clock: LogicalClock::starting_at(0),
                buffers: None,
                transport: network[usize::from(rank)].clone(),
            };
            let (router, served) = (Router::new(), Rc::new(Cell::new(0)));
            let count = async |served: &Rc<Cell<u32>>, _: Count, _| {
                Ok((served.replace(served.get() + 1) + 1, false))
            };
            router.add(&served, count);
            let replica = Rc::new(Router::default());
            replica.add(&served, async |_, _: Count, _| Ok((0, true)));
            replica.open();
            router.mount(Partition(1 - rank), true, replica);
            (Rpc::new(config, known(), &router), router)
        }))
        .await
    });
}

/// Connects to node 0, and sends `said`.
async fn send(caller: &Rpc, serial: u64, said: &[u8]) -> Connection {
    let mut connection = caller.local.config.transport.connect(Rank(0), 0).await.unwrap();
    greet_server(&caller.local, &mut connection, Rank(0), serial).await.unwrap();
    _ = connection.writer.write_all(said).await;
    connection
}

async fn reply_to(caller: &Rpc, serial: u64, said: &[u8]) -> Option<Frame> {
    let mut connection = send(caller, serial, said).await;
    let answer = timeout(Duration::from_secs(1), Frame::read(&mut connection.reader, None));
    answer.await.expect("it neither answers nor hangs up").ok()
}

fn first_request(call: impl Call) -> Frame {
    Frame { id: 1, epoch: Epoch(1), clock_us: 10_000_000, ..encode_request(call) }
}

#[test]
fn a_bad_frame_ends_only_its_connection_and_an_older_connection_is_not_heard() {
    with_two(async |[(server, router), (caller, _)]| {
        server.listen(&router);
        let ping = encode(&[first_request(Ping)]);
        let changed = |place: usize, byte: u8| {
            let mut bytes = ping.clone();
            bytes[place] ^= byte;
            bytes
        };
        let bad_frames = [
            changed(3, 0x80),
            changed(7, 0x80),
            changed(ping.len() - 1, 1),
            encode(&[Frame { call: !number::<Ping>(), ..first_request(Ping) }]),
            encode(&[Frame { epoch: Epoch(2), ..first_request(Ping) }]),
            encode(&[Frame { epoch: Epoch(2), map: vec![0xff; 90].into(), ..first_request(Ping) }]),
            encode(&[Frame { message: vec![0xff; 40].into(), ..first_request(Count(vec![])) }]),
            vec![0xa5; 100],
        ];
        for (serial, bad) in (1..).zip(bad_frames) {
            assert!(reply_to(&caller, serial, &bad).await.is_none(), "{bad:?}");
        }
        assert!(reply_to(&caller, 20, &ping).await.is_some());
        assert!(reply_to(&caller, 19, &ping).await.is_none());
    });
}

#[test]
fn a_request_that_is_sent_again_is_served_once() {
    with_two(async |[(server, router), (caller, _)]| {
        server.listen(&router);
        for serial in 1..4 {
            let reply = reply_to(&caller, serial, &encode(&[first_request(Count(vec![]))])).await;
            assert_eq!(crate::call::decode_reply::<Count>(reply.unwrap()), Ok((1, false)));
        }
    });
}

#[test]
fn a_call_that_waits_for_a_recovery_is_not_served_once_its_sender_is_out() {
    let known = || Known {
        map: ClusterMap::first(2, 2),
        first_stores: vec![(Rank(0), 0), (Rank(1), 1)],
        has_failover: true,
    };
    for is_expelled in [false, true] {
        with_two_closed(known, async |[(server, router), (caller, _router)]| {
            server.listen(&router);
            spawn_local(async move { caller.call(Rank(0), Count(vec![])).await });
            sleep(DEADLINE / 10).await;
            if is_expelled {
                let mut map = ClusterMap::first(2, 2);
                map.apply(&MapChange::Expel(map.tenure(Rank(1)), 0), Epoch(map.epoch().0 + 1));
                server.roster().adopt(map).unwrap();
            }
            router.open();
            sleep(DEADLINE / 10).await;
            let served = if is_expelled { 1 } else { 2 };
            assert_eq!(server.call(Rank(0), Count(vec![])).await, Ok((served, false)));
        });
    }
}

#[test]
fn the_reply_cache_holds_only_what_is_in_flight() {
    with_two(async |[(server, router), (caller, _)]| {
        let listener = server.listener(&router);
        spawn_local(listener.clone().run());
        for round in 0..200 {
            let calls = caller.call_each([Rank(0); 4], Ping);
            // A newer connection ends the link's, which then has to send its calls again.
            let reset = async {
                if round % 30 == 0 {
                    send(&caller, round / 15 + 2, &[]).await;
                }
            };
            tokio::join!(calls, reset).0.unwrap();
            assert!(listener.caller(Rank(1), 1).replies.borrow().len() <= 8);
        }
    });
}

#[test]
fn a_read_goes_to_the_replica_once_the_primary_has_been_silent_for_the_deadline() {
    with_two(async |[_silent, (caller, _router)]| {
        assert_eq!(caller.call(Partition(1), Count(vec![])).await, Ok((1, false)));
        assert_eq!(caller.call(Partition(0), Count(vec![])).await, Ok((0, true)));
        assert!((DEADLINE / 2..=DEADLINE).contains(&caller.started().elapsed()));
        assert!(caller.check(Rank(0)).is_err() && caller.call(Partition(0), Ping).await.is_err());
    });
}
