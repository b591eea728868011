//! A node: the parts of one daemon, and how they start.
//!
//! Everything runs on one thread, so state is consistent between any two `await`s, and a
//! `RefCell` is never borrowed across one. The parts add their own methods to [`Node`], in their
//! own modules, and keep their state private.

use std::fs::File;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, bail};
use mayfly_protocol::board::Board;
use mayfly_protocol::{Rank, VERSION, layout};
use tokio::sync::{Notify, SetOnce};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::activity::Recorder;
use crate::cache::Cache;
use crate::control::Control;
use crate::counters::Counters;
use crate::dataset::Datasets;
use crate::home::{Home, Identity};
use crate::images::Images;
use crate::peer::{self, Peers, Transport};
use crate::placement::Placement;
use crate::raw::{Shared, StreamPool};
use crate::room::Room;
use crate::staging::{self, Staging};
use crate::store::Store;

/// How often unfinished business is looked at, while there is any.
const CHORE_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) rank: Rank,
    pub(crate) nodes: u16,
    pub(crate) secret: [u8; 32],
    /// This node's own folder for images and records.
    pub(crate) scratch: PathBuf,
    /// See [`layout`].
    pub(crate) node_folder: PathBuf,
    pub(crate) capacity_bytes: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) copies: u8,
    /// The longest that a call waits for a silent daemon.
    pub(crate) deadline: Duration,
}

#[derive(Clone)]
pub(crate) struct Node(Rc<Parts>);

pub(crate) struct Parts {
    pub(crate) settings: Settings,
    pub(crate) placement: Placement,
    pub(crate) identity: Identity,
    pub(crate) started: Instant,
    pub(crate) store: Store,
    pub(crate) images: Images,
    pub(crate) room: Room,
    pub(crate) peers: Peers,
    pub(crate) home: Home,
    pub(crate) cache: Cache,
    pub(crate) staging: Staging,
    pub(crate) datasets: Datasets,
    pub(crate) counters: Counters,
    pub(crate) recorder: Recorder,
    pub(crate) control: Control,
    pub(crate) stream_pool: StreamPool,
    board: Shared<Board>,
    recovered: SetOnce<()>,
    chores: Notify,
}

impl Deref for Node {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Node {
    /// Starts a daemon in the current `LocalSet`, or resumes the one that was killed here.
    pub(crate) fn start(settings: Settings, transport: Rc<dyn Transport>) -> anyhow::Result<Node> {
        let board = open_board(&settings)
            .with_context(|| format!("cannot use {}", settings.node_folder.display()))?;
        let scratch = settings.scratch.display().to_string();
        if board.version.load(SeqCst) != 0 && !Store::exists(&settings.scratch) {
            bail!(
                "node {} has lost its data in {scratch}, and does not rejoin without it",
                settings.rank
            );
        }
        let node = Node::assemble(settings, transport, board)
            .with_context(|| format!("cannot use {scratch}"))?;
        node.board().version.store(VERSION, SeqCst);
        spawn_local(peer::serve(node.clone()));
        spawn_local(node.clone().run());
        spawn_local(node.clone().follow_activity());
        Ok(node)
    }

    fn assemble(
        settings: Settings,
        transport: Rc<dyn Transport>,
        board: Shared<Board>,
    ) -> anyhow::Result<Node> {
        let store = Store::open(&settings.scratch, settings.memory_bytes)?;
        let node = Node(Rc::new(Parts {
            placement: Placement::new(settings.nodes),
            identity: Identity::renew(&store)?,
            started: Instant::now(),
            store,
            images: Images::open_folders(&settings.scratch)?,
            room: Room::default(),
            peers: Peers::new(transport),
            home: Home::default(),
            cache: Cache::default(),
            staging: Staging::new(&settings),
            datasets: Datasets::default(),
            counters: Counters::default(),
            recorder: Recorder::default(),
            control: Control::default(),
            stream_pool: StreamPool::new(board.clone()),
            board,
            recovered: SetOnce::new(),
            chores: Notify::new(),
            settings,
        }));
        let board = node.board();
        board.image_folder.set(node.images.path().as_os_str().as_bytes());
        board
            .deadline_ms
            .store(node.settings.deadline.as_millis().try_into().unwrap_or(u32::MAX), SeqCst);
        board.set_lease(node.rank(), u64::MAX);
        node.load_home()?;
        if node.identity.is_restart() {
            board.withdraw_all();
            node.load_cache()?;
            staging::resume(&node)?;
        }
        Ok(node)
    }

    async fn run(self) {
        if self.identity.is_restart() {
            self.rejoin().await;
            tracing::info!("node {} has recovered", self.rank());
        }
        _ = self.recovered.set(());
        self.recheck_orphans();
        loop {
            if self.do_home_chores() | self.do_cache_chores() {
                sleep(CHORE_INTERVAL).await;
            } else {
                self.chores.notified().await;
                sleep(CHORE_INTERVAL).await;
            }
        }
    }

    /// Says that there is unfinished business.
    pub(crate) fn schedule_chores(&self) {
        self.chores.notify_one();
    }

    /// Waits until a restarted daemon knows again who has cached or opened what.
    pub(crate) async fn recovered(&self) {
        if !self.recovered.initialized() {
            self.recovered.wait().await;
        }
    }

    pub(crate) fn rank(&self) -> Rank {
        self.settings.rank
    }

    pub(crate) fn board(&self) -> &Shared<Board> {
        &self.board
    }

    /// Tells clients that the instance is gone for good.
    pub(crate) fn close(&self) {
        self.board.closed.store(1, SeqCst);
        self.board.withdraw_all();
    }
}

fn open_board(settings: &Settings) -> std::io::Result<Shared<Board>> {
    let path = settings.node_folder.join(layout::BOARD_FILE);
    Shared::map(
        &File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)?,
    )
}
