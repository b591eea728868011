//! A node: the parts of one daemon, which every module knows it by.
//!
//! Everything runs on one thread, so state is consistent between any two `await`s, and a
//! `RefCell` is never borrowed across one. The parts add their own methods to [`Node`], in their
//! own modules, and keep their state private.

use std::ops::Deref;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mayfly_protocol::Rank;
use mayfly_protocol::shared_cache::SharedCache;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use crate::activity::Recorder;
use crate::cache::Cache;
use crate::clock::LogicalClock;
use crate::control::Control;
use crate::counters::Counters;
use crate::dataset::Datasets;
use crate::home::Home;
use crate::identity::Identity;
use crate::images::Images;
use crate::peer::{Peers, Transport};
use crate::placement::Placement;
use crate::raw::{Shared, StreamPool};
use crate::room::Room;
use crate::staging::Staging;
use crate::store::Store;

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
    /// How many descriptors on images are kept for their next use.
    pub(crate) open_images_max: usize,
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
    pub(crate) clock: LogicalClock,
    pub(crate) store: Store,
    pub(crate) images: Images,
    pub(crate) room: Room,
    pub(crate) peers: Peers,
    pub(crate) home: Home,
    pub(crate) cache: Cache,
    pub(crate) staging: std::cell::RefCell<std::rc::Weak<Staging>>,
    pub(crate) datasets: Datasets,
    pub(crate) counters: Counters,
    pub(crate) recorder: Recorder,
    pub(crate) control: Control,
    pub(crate) stream_pool: StreamPool,
    shared_cache: Shared<SharedCache>,
    /// Set once a restarted daemon knows again who has cached or opened what.
    pub(crate) recovered: SetOnce<()>,
    pub(crate) chores: Notify,
}

impl Deref for Node {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Node {
    pub(crate) fn assemble(
        settings: Settings,
        transport: Rc<dyn Transport>,
        shared_cache: Shared<SharedCache>,
    ) -> anyhow::Result<Node> {
        let store = Store::open(&settings.scratch, settings.memory_bytes)?;
        let identity = Identity::renew(&store)?;
        let unborn = identity.unborn(settings.rank);
        Ok(Node(Rc::new(Parts {
            placement: Placement::new(settings.nodes),
            identity,
            started: Instant::now(),
            clock: LogicalClock::new(),
            store,
            images: Images::open_folders(&settings.scratch, settings.open_images_max, unborn)?,
            room: Room::default(),
            peers: Peers::new(transport),
            home: Home::default(),
            cache: Cache::default(),
            staging: Default::default(),
            datasets: Datasets::default(),
            counters: Counters::default(),
            recorder: Recorder::default(),
            control: Control::default(),
            stream_pool: StreamPool::new(shared_cache.clone()),
            shared_cache,
            recovered: SetOnce::new(),
            chores: Notify::new(),
            settings,
        })))
    }

    /// Says that there is unfinished business.
    pub(crate) fn schedule_chores(&self) {
        self.chores.notify_one();
    }

    pub(crate) async fn recovered(&self) {
        if !self.recovered.initialized() {
            self.recovered.wait().await;
        }
    }

    pub(crate) fn rank(&self) -> Rank {
        self.settings.rank
    }

    pub(crate) fn shared_cache(&self) -> &Shared<SharedCache> {
        &self.shared_cache
    }

    /// Tells clients that the instance is gone for good.
    pub(crate) fn close(&self) {
        self.shared_cache.closed.store(1, SeqCst);
        self.shared_cache.withdraw_all();
    }
}
