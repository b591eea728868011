//! A cluster of production daemons on one thread, with a paused clock and scratch in memory.
//!
//! Each daemon has its own set of tasks. To kill it is to drop them all between two polls.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Once;
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use mayfly_base::Counter;
use mayfly_base::clock::LogicalClock;
use mayfly_cluster::{ClusterMap, Epoch};
use mayfly_protocol::{Ino, Rank};
use mayfly_staging::InstancePaths;
use mayfly_storage::chunks::Extent;
use mayfly_vfs::Origin;
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::Instant;

use super::device::Disk;
use super::network::Network;
use crate::node::{Node, Settings};

pub(super) const DEADLINE: Duration = Duration::from_secs(30);
const SECRET: [u8; 32] = [7; 32];

thread_local! {
    /// A panic in a daemon's task ends only that task, and must not go unnoticed.
    static PANICKED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    pub(super) seed: u64,
    pub(super) nodes: u16,
    pub(super) copies: u8,
    pub(super) capacity_bytes: u64,
    pub(super) memory_bytes: u64,
    pub(super) delay_ms_max: u64,
    pub(super) devices: usize,
    pub(super) disk_delay_ms_max: u64,
    /// The kernel finds a file by its name with no wait for the disk.
    pub(super) caches_names: bool,
    /// What a connection takes before its writer has to wait.
    pub(super) window_bytes: usize,
    pub(super) lane_bytes_min: usize,
    /// For the whole cluster, which has the descriptors of one process.
    pub(super) open_files: usize,
    /// Every file stays on its writer's node, as below a drain.
    pub(super) is_drained: bool,
}

impl Setup {
    pub(super) fn ample(nodes: u16, copies: u8) -> Setup {
        let (capacity_bytes, memory_bytes) = (1 << 30, 256 << 20);
        Setup {
            seed: 0,
            nodes,
            copies,
            capacity_bytes,
            memory_bytes,
            delay_ms_max: 8,
            devices: 1,
            disk_delay_ms_max: 2,
            caches_names: true,
            window_bytes: 300 << 10,
            lane_bytes_min: 64 << 10,
            open_files: 512,
            is_drained: false,
        }
    }
}

struct Daemon {
    tasks: Rc<LocalSet>,
    node: Node,
}

/// What a node keeps over the death of its daemon.
#[derive(Default)]
struct Host {
    daemon: RefCell<Option<Daemon>>,
    lost: Cell<bool>,
    /// Counts the nodes that have had the rank, and have been lost.
    losses: Counter,
    /// It has been lost, or been silent for long. Its programs may fail from then on.
    has_left: Cell<bool>,
    pauses: Rc<Pauses>,
    /// Writes that lie in the programs' shared memory, in order.
    posted: Rc<RefCell<BTreeMap<u64, (Ino, Extent)>>>,
}

/// A daemon's tasks are not polled while any pause lasts.
#[derive(Default)]
struct Pauses {
    count: Counter,
    daemon: Cell<Option<Waker>>,
}

struct History {
    began: Instant,
    lines: RefCell<Vec<String>>,
    /// Of the newest map that has been noted.
    epoch: Cell<Epoch>,
}

impl History {
    fn note(&self, event: impl std::fmt::Display) {
        self.lines.borrow_mut().push(format!("{:>9.3?} {event}", self.began.elapsed()));
    }

    fn note_map(&self, old: &ClusterMap, new: &ClusterMap) {
        if new.epoch() > self.epoch.get() {
            let moved =
                new.placement().partitions().filter(|it| old.copies_of(*it) != new.copies_of(*it));
            let moved = Vec::from_iter(
                moved.map(|it| (it.0, new.primary(it).0, new.replica(it).map(|it| it.0))),
            );
            let out = Vec::from_iter(new.ranks().filter(|rank| new.is_out(*rank)));
            self.note(format!(
                "MAP {}: out {out:?}, voters {:?}, {moved:?}",
                new.epoch().0,
                new.voter_sets()
            ));
            self.epoch.set(new.epoch());
        }
    }
}

pub(super) struct Cluster {
    pub(super) setup: Setup,
    pub(super) network: Rc<Network>,
    pub(super) disks: Vec<Rc<Disk>>,
    pub(super) serials: Counter,
    random: RefCell<Rng>,
    hosts: Vec<Host>,
    changed: Notify,
    history: Rc<History>,
    dir: TempDir,
}

/// Runs `test` on a fresh cluster. A failure prints what led up to it.
pub(super) fn simulate<T>(setup: Setup, test: impl AsyncFnOnce(&Rc<Cluster>) -> T) -> T {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICKED.set(true);
            report(panic);
        }));
    });
    PANICKED.set(false);
    mayfly_staging::run_blocking_calls_inline();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // tokio draws the order in which a `watch` wakes its receivers, and Raft has many.
    #[cfg(tokio_unstable)]
    runtime.rng_seed(tokio::runtime::RngSeed::from_bytes(&setup.seed.to_le_bytes()));
    let runtime = runtime.enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.unwrap(), async {
        let cluster = Rc::new(Cluster::new(setup));
        cluster.ranks().for_each(|rank| cluster.start(rank));
        let result = test(&cluster).await;
        assert!(!PANICKED.get(), "a daemon has panicked");
        result
    })
}

impl Cluster {
    fn new(setup: Setup) -> Cluster {
        let mut random = Rng::with_seed(setup.seed);
        let dir = tempfile::Builder::new().prefix("mayfly-simulation").tempdir_in("/dev/shm");
        Cluster {
            setup,
            network: Network::new(
                random.fork(),
                setup.delay_ms_max,
                setup.window_bytes,
                setup.lane_bytes_min,
            ),
            disks: (0..setup.nodes)
                .map(|_| Disk::new(random.fork(), setup.disk_delay_ms_max, setup.caches_names))
                .collect(),
            serials: Counter::default(),
            random: RefCell::new(random),
            hosts: (0..setup.nodes).map(|_| Host::default()).collect(),
            changed: Notify::new(),
            history: Rc::new(History {
                began: Instant::now(),
                lines: RefCell::default(),
                epoch: Epoch::FIRST.into(),
            }),
            dir: dir.unwrap(),
        }
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.setup.nodes).map(Rank)
    }

    pub(super) fn living(&self) -> Vec<Rank> {
        self.ranks().filter(|rank| !self.hosts[rank.index()].lost.get()).collect()
    }

    /// A stream of random numbers of the caller's own.
    pub(super) fn random(&self) -> Rng {
        self.random.borrow_mut().fork()
    }

    pub(super) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(super) fn scratch(&self, rank: Rank) -> PathBuf {
        self.dir().join(format!("scratch-{rank}"))
    }

    fn node_dir(&self, rank: Rank) -> PathBuf {
        self.dir().join(format!("run-{rank}"))
    }

    pub(super) fn note(&self, event: impl std::fmt::Display) {
        self.history.note(event);
    }

    pub(super) fn history(&self) -> Vec<String> {
        self.history.lines.borrow().clone()
    }

    /// The daemon, if it runs. A kill is complete only once this is dropped.
    pub(super) fn node(&self, rank: Rank) -> Option<Node> {
        self.hosts[rank.index()].daemon.borrow().as_ref().map(|daemon| daemon.node.clone())
    }

    pub(super) fn settings(&self, rank: Rank) -> Settings {
        let Setup { nodes, copies, capacity_bytes, memory_bytes, .. } = self.setup;
        let (scratch, node_dir) = (self.scratch(rank), self.node_dir(rank));
        [&scratch, &node_dir].into_iter().try_for_each(std::fs::create_dir_all).unwrap();
        Settings {
            workers: Default::default(),
            rank,
            map: ClusterMap::first(nodes, copies),
            addresses: Vec::new(),
            secret: SECRET,
            node_dir,
            paths: InstancePaths::default(),
            capacity_bytes,
            memory_bytes,
            open_files: self.setup.open_files / usize::from(nodes) + 1,
            deadline: DEADLINE,
            is_rescue: false,
            // A simulation must not depend on when it runs.
            clock: LogicalClock::starting_at(0),
            devices: self.disks[rank.index()].mount(&scratch, self.setup.devices),
            home: 0,
            standby: None,
            transport: self.network.listen(rank),
        }
    }

    /// Starts a node's daemon, unless it runs or the node is lost.
    pub(super) fn start(&self, rank: Rank) {
        let host = &self.hosts[rank.index()];
        if host.lost.get() || host.daemon.borrow().is_some() {
            return;
        }
        let tasks = Rc::new(LocalSet::new());
        let (weak, pauses) = (Rc::downgrade(&tasks), host.pauses.clone());
        spawn_local(poll_fn(move |context| match weak.upgrade() {
            Some(_) if pauses.count.get() > 0 => {
                pauses.daemon.set(Some(context.waker().clone()));
                Poll::Pending
            }
            Some(tasks) => pin!(tasks.run_until(pending())).poll(context),
            None => Poll::Ready(()),
        }));
        let entered = tasks.enter();
        let node = Node::start(self.settings(rank)).unwrap();
        drop(entered);
        node.dependencies
            .rpc
            .roster()
            .observe(&self.history, |history, old, new| history.note_map(old, new));
        if self.setup.is_drained {
            node.vfs.names.local_paths.add(Vec::new());
        }
        *host.daemon.borrow_mut() = Some(Daemon { tasks, node });
        let serials: Vec<u64> = host.posted.borrow().keys().copied().collect();
        serials.into_iter().for_each(|serial| host.take_write(serial));
        self.changed.notify_waiters();
    }

    pub(super) fn kill(&self, rank: Rank) {
        self.hosts[rank.index()].daemon.take();
    }

    pub(super) async fn pause(&self, rank: Rank, duration: Duration) {
        let pauses = &self.hosts[rank.index()].pauses;
        pauses.count.add(1);
        tokio::time::sleep(duration).await;
        pauses.count.subtract(1);
        pauses.daemon.take().into_iter().for_each(Waker::wake);
    }

    /// Takes a node away for good, with its scratch and its programs.
    pub(super) fn lose(&self, rank: Rank) {
        let host = &self.hosts[rank.index()];
        self.kill(rank);
        self.leave(rank);
        host.lost.set(true);
        host.losses.add(1);
        host.posted.take();
        [self.scratch(rank), self.node_dir(rank)]
            .into_iter()
            .try_for_each(std::fs::remove_dir_all)
            .unwrap();
        self.changed.notify_waiters();
    }

    /// Starts a node with empty scratch in the place of a lost one.
    pub(super) fn replace(&self, rank: Rank) {
        self.hosts[rank.index()].lost.set(false);
        self.start(rank);
    }

    pub(super) fn leave(&self, rank: Rank) {
        self.hosts[rank.index()].has_left.set(true);
    }

    pub(super) fn has_left(&self, rank: Rank) -> bool {
        self.hosts[rank.index()].has_left.get()
    }

    /// Tells the nodes apart that have a rank in turn. `None` while none has.
    pub(super) fn life(&self, rank: Rank) -> Option<u64> {
        let host = &self.hosts[rank.index()];
        (!host.lost.get()).then(|| host.losses.get())
    }

    /// The newest that a running daemon knows.
    pub(super) fn map(&self) -> Rc<ClusterMap> {
        let maps = self.ranks().filter_map(|rank| Some(self.node(rank)?.dependencies.rpc.map()));
        maps.max_by_key(|map| map.epoch())
            .unwrap_or_else(|| Rc::new(ClusterMap::first(self.setup.nodes, self.setup.copies)))
    }

    /// Posts a write, as the shim does: it outlives a daemon that has not flushed it.
    pub(super) fn post(&self, rank: Rank, ino: Ino, extent: Extent) {
        let (host, serial) = (&self.hosts[rank.index()], self.serials.next());
        host.posted.borrow_mut().insert(serial, (ino, extent));
        host.take_write(serial);
    }

    /// Runs `work` in a daemon, and again in its successor if it is killed. `None`: the node is lost.
    pub(super) async fn run<T: 'static>(
        &self,
        rank: Rank,
        work: impl AsyncFnOnce(&Node) -> T + Clone + 'static,
    ) -> Option<T> {
        let (host, life) = (&self.hosts[rank.index()], self.life(rank)?);
        while self.life(rank) == Some(life) {
            let task = host.daemon.borrow().as_ref().map(|Daemon { tasks, node }| {
                let (node, work) = (node.clone(), work.clone());
                tasks.spawn_local(async move {
                    node.router.opened().await;
                    work(&node).await
                })
            });
            let Some(task) = task else {
                self.changed.notified().await;
                continue;
            };
            match task.await {
                Ok(result) => return Some(result),
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_killed) => {}
            }
        }
        None
    }
}

impl Host {
    fn take_write(&self, serial: u64) {
        let Some(Daemon { tasks, node }) = &*self.daemon.borrow() else { return };
        let (ino, extent) = self.posted.borrow()[&serial].clone();
        let posted = self.posted.clone();
        let free = move || _ = posted.borrow_mut().remove(&serial);
        let _entered = tasks.enter();
        node.vfs.writer.queue(ino, extent, Origin::Client(Box::new(free)));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?}\n{}", self.setup, self.history().join("\n"));
        }
        self.ranks().for_each(|rank| self.kill(rank));
    }
}
