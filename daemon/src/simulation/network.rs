//! A network in memory that behaves as TCP does: ordered bytes, which arrive late, wait out a
//! partition, or are lost with their connection.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use fastrand::Rng;
use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use mayfly_rpc::transport::{Arrival, Connection, Lane, LaneLimits, Transport};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, Sleep, sleep};

const BULK_BYTES_MIN: usize = 64 << 10;

pub(crate) struct Network {
    random: RefCell<Rng>,
    delay_ms_max: u64,
    /// A writer waits while this much is on its way.
    window_bytes: usize,
    lane_bytes_min: usize,
    listeners: RefCell<BTreeMap<Rank, mpsc::UnboundedSender<(Kind, Connection)>>>,
    pipes: RefCell<Vec<Weak<Pipe>>>,
    /// Pairs of sender and receiver between which nothing moves, and for how many reasons.
    blocked: RefCell<BTreeMap<(Rank, Rank), u32>>,
    /// So many of the next writes get a bit flipped.
    pub(super) flips: Cell<u32>,
    /// The same, for writes so long that they must be file data.
    pub(super) flips_in_bulk: Cell<u32>,
    /// Without lanes.
    pub(super) connections: Cell<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Control,
    Lane,
}

/// One direction of a connection.
struct Pipe {
    from: Rank,
    to: Rank,
    segments: RefCell<VecDeque<(Instant, Bytes)>>,
    queued_bytes: Cell<usize>,
    closed: Cell<bool>,
    /// Nothing arrives before this.
    stalled_until: Cell<Instant>,
    waiters: RefCell<[Option<Waker>; 2]>,
}

impl Pipe {
    fn wait<T>(&self, end: usize, context: &Context) -> Poll<T> {
        self.waiters.borrow_mut()[end] = Some(context.waker().clone());
        Poll::Pending
    }

    fn wake(&self) {
        self.waiters.take().into_iter().flatten().for_each(Waker::wake);
    }

    fn close(&self) {
        self.closed.set(true);
        self.wake();
    }
}

impl Network {
    pub(super) fn new(
        random: Rng,
        delay_ms_max: u64,
        window_bytes: usize,
        lane_bytes_min: usize,
    ) -> Rc<Network> {
        Rc::new(Network {
            random: RefCell::new(random),
            delay_ms_max,
            window_bytes,
            lane_bytes_min,
            listeners: RefCell::default(),
            pipes: RefCell::default(),
            blocked: RefCell::default(),
            flips: Cell::new(0),
            flips_in_bulk: Cell::new(0),
            connections: Cell::new(0),
        })
    }

    /// Takes over the address of `rank`.
    pub(super) fn listen(self: &Rc<Self>, rank: Rank) -> Rc<dyn Transport> {
        let (sender, arrivals) = mpsc::unbounded_channel();
        self.listeners.borrow_mut().insert(rank, sender);
        Rc::new(Port { network: self.clone(), rank, arrivals: Mutex::new(arrivals) })
    }

    pub(super) fn block(&self, from: Rank, to: Rank) {
        *self.blocked.borrow_mut().entry((from, to)).or_default() += 1;
    }

    pub(super) fn unblock(&self, from: Rank, to: Rank) {
        self.blocked.borrow_mut().entry((from, to)).and_modify(|reasons| *reasons -= 1);
        self.pipes().iter().for_each(|pipe| pipe.wake());
    }

    /// Ends some of the connections of `rank`. Of the bytes on their way, the first few arrive.
    pub(crate) fn reset(&self, rank: Rank) {
        let mut random = self.random.borrow_mut();
        for pipe in self.pipes().iter().filter(|pipe| pipe.from == rank || pipe.to == rank) {
            if random.bool() {
                let mut segments = pipe.segments.borrow_mut();
                let kept = random.usize(..=segments.len());
                segments.truncate(kept);
                pipe.close();
            }
        }
    }

    /// Ends the connections between two nodes, and loses what is on its way from the first.
    pub(super) fn drop_all(&self, from: Rank, to: Rank) {
        for pipe in self.pipes().iter().filter(|pipe| (pipe.from, pipe.to) == (from, to)) {
            pipe.segments.take();
            pipe.close();
        }
    }

    /// Holds up what the present connections carry from one node to another, as TCP's pauses
    /// between retransmissions do. It arrives even if its sender has hung up or died meanwhile.
    pub(super) fn stall(&self, from: Rank, to: Rank, duration: Duration) {
        for pipe in self.pipes().iter().filter(|pipe| (pipe.from, pipe.to) == (from, to)) {
            pipe.stalled_until.update(|until| until.max(Instant::now() + duration));
        }
    }

    fn pipes(&self) -> Vec<Rc<Pipe>> {
        let mut pipes = self.pipes.borrow_mut();
        pipes.retain(|pipe| pipe.strong_count() > 0);
        pipes.iter().filter_map(Weak::upgrade).collect()
    }

    fn is_blocked(&self, from: Rank, to: Rank) -> bool {
        self.blocked.borrow().get(&(from, to)).is_some_and(|reasons| *reasons > 0)
    }

    /// Mostly short, so that one slow message is overtaken by whole exchanges.
    fn delay(&self) -> Duration {
        let mut random = self.random.borrow_mut();
        let longest = if random.u8(..8) == 0 { self.delay_ms_max } else { self.delay_ms_max / 8 };
        Duration::from_millis(random.u64(..=longest))
    }

    async fn dial(self: Rc<Self>, from: Rank, to: Rank, kind: Kind) -> io::Result<Connection> {
        while self.is_blocked(from, to) || self.is_blocked(to, from) {
            sleep(Duration::from_millis(200)).await;
        }
        let ((writer, their_reader), (their_writer, reader)) =
            (self.pipe(from, to), self.pipe(to, from));
        let theirs = Connection { reader: their_reader, writer: their_writer };
        let listener = self.listeners.borrow().get(&to).cloned();
        listener
            .and_then(|listener| listener.send((kind, theirs)).ok())
            .ok_or(io::ErrorKind::ConnectionRefused)?;
        self.connections.update(|count| count + u64::from(kind == Kind::Control));
        Ok(Connection { reader, writer })
    }

    fn pipe(self: &Rc<Self>, from: Rank, to: Rank) -> (Box<Writer>, Box<Reader>) {
        let pipe = Rc::new(Pipe {
            from,
            to,
            segments: RefCell::default(),
            queued_bytes: Cell::new(0),
            closed: Cell::new(false),
            stalled_until: Cell::new(Instant::now()),
            waiters: RefCell::default(),
        });
        self.pipes.borrow_mut().push(Rc::downgrade(&pipe));
        let timer = Box::pin(sleep(Duration::ZERO));
        (
            Box::new(Writer { network: self.clone(), pipe: pipe.clone() }),
            Box::new(Reader { network: self.clone(), pipe, timer }),
        )
    }
}

struct Port {
    network: Rc<Network>,
    rank: Rank,
    arrivals: Mutex<mpsc::UnboundedReceiver<(Kind, Connection)>>,
}

impl Transport for Port {
    fn candidates(&self, _rank: Rank) -> usize {
        1
    }

    fn connect(&self, rank: Rank, _candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(self.network.clone().dial(self.rank, rank, Kind::Control))
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async {
            let arrival = self.arrivals.lock().await.recv().await;
            Ok(match arrival.ok_or(io::ErrorKind::AddrInUse)? {
                (Kind::Control, connection) => Arrival::Control(Box::pin(async { Ok(connection) })),
                (Kind::Lane, connection) => Arrival::Lane(lane(async { Ok(connection) })),
            })
        })
    }

    fn lane_limits(&self) -> LaneLimits {
        LaneLimits { count: 3, bytes_min: self.network.lane_bytes_min }
    }

    fn open_lane(&self, rank: Rank, _candidate: usize) -> Lane {
        lane(self.network.clone().dial(self.rank, rank, Kind::Lane))
    }
}

fn lane(connect: impl Future<Output = io::Result<Connection>> + 'static) -> Lane {
    let (lane, work) = Lane::new(async { connect.await.map(|it| (it.reader, it.writer)) });
    tokio::task::spawn_local(work);
    lane
}

struct Reader {
    network: Rc<Network>,
    pipe: Rc<Pipe>,
    timer: Pin<Box<Sleep>>,
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Reader { network, pipe, timer } = self.get_mut();
        if network.is_blocked(pipe.from, pipe.to) {
            return pipe.wait(0, context);
        }
        let mut segments = pipe.segments.borrow_mut();
        let Some((due, bytes)) = segments.front_mut() else {
            return if pipe.closed.get() { Poll::Ready(Ok(())) } else { pipe.wait(0, context) };
        };
        let due = pipe.stalled_until.get().max(*due);
        if due > Instant::now() {
            timer.as_mut().reset(due);
            ready!(timer.as_mut().poll(context));
        }
        let length = bytes.len().min(buffer.remaining());
        buffer.put_slice(&bytes[..length]);
        bytes.advance(length);
        segments.pop_front_if(|(_, bytes)| bytes.is_empty());
        pipe.queued_bytes.update(|queued| queued - length);
        pipe.wake();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.pipe.close();
    }
}

struct Writer {
    network: Rc<Network>,
    pipe: Rc<Pipe>,
}

impl AsyncWrite for Writer {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Writer { network, pipe } = &*self;
        if pipe.closed.get() && !network.is_blocked(pipe.to, pipe.from) {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let length = bytes.len().min(network.window_bytes - pipe.queued_bytes.get());
        if length == 0 || pipe.closed.get() {
            return pipe.wait(1, context);
        }
        let mut bytes = bytes[..length].to_vec();
        let in_bulk = length > BULK_BYTES_MIN && network.flips_in_bulk.get() > 0;
        let flips = if in_bulk { &network.flips_in_bulk } else { &network.flips };
        if let Some(left) = flips.get().checked_sub(1) {
            flips.set(left);
            let mut random = network.random.borrow_mut();
            bytes[random.usize(..length)] ^= 1 << random.u8(..8);
        }
        pipe.segments.borrow_mut().push_back((Instant::now() + network.delay(), bytes.into()));
        pipe.queued_bytes.update(|queued| queued + length);

        pipe.wake();
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.pipe.close();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.pipe.close();
    }
}
