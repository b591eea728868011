//! A node: one daemon's storage, server, file system and staging, built from the bottom up.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::{Shared, StreamPool};
use mayfly_base::{Background, ThreadPool};
use mayfly_cluster::ClusterMap;
use mayfly_membership::{Membership, load_known};
use mayfly_protocol::shared_cache::SharedCache;
use mayfly_protocol::{Ino, Rank, VERSION, layout};
use mayfly_rpc::transport::Transport;
use mayfly_rpc::{Router, Rpc};
use mayfly_server::api::Commit;
use mayfly_server::client::Ops;
use mayfly_server::{Dependencies, Server};
use mayfly_staging::{InstancePaths, Staging};
use mayfly_storage::chunks::{ChunkStore, Limits};
use mayfly_storage::device::Device;
use mayfly_storage::metadata::{Identity, MetadataStore};
use mayfly_vfs::Vfs;

pub(crate) struct Settings {
    pub(crate) rank: Rank,
    /// The first map.
    pub(crate) map: ClusterMap,
    /// Where others find this node if it takes the place of a lost one.
    pub(crate) addresses: Vec<String>,
    pub(crate) secret: [u8; 32],
    /// See [`layout`].
    pub(crate) node_dir: PathBuf,
    pub(crate) paths: InstancePaths,
    pub(crate) capacity_bytes: u64,
    pub(crate) memory_bytes: u64,
    /// How many descriptors on backing files are kept for their next use.
    pub(crate) open_files: usize,
    /// The longest that a call waits for a silent daemon.
    pub(crate) deadline: Duration,
    /// Nothing may then reach a destination that has not been asked for again.
    pub(crate) is_rescue: bool,
    pub(crate) clock: LogicalClock,
    /// This node's own scratch.
    pub(crate) devices: Vec<Rc<dyn Device>>,
    /// The one that also has all that is not file data, and where the records could move.
    pub(crate) home: usize,
    pub(crate) standby: Option<PathBuf>,
    pub(crate) transport: Rc<dyn Transport>,
    pub(crate) workers: ThreadPool,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) router: Rc<Router>,
    pub(crate) dependencies: Dependencies,
    membership: Rc<Membership>,
    pub(crate) server: Rc<Server>,
    pub(crate) vfs: Rc<Vfs>,
    pub(crate) staging: Rc<Staging>,
}

impl Node {
    /// Starts a daemon on this thread, or resumes the one that was killed here. It serves nothing
    /// until the caller awaits, so that may still add handlers.
    pub(crate) fn start(settings: Settings) -> Result<Node> {
        let (home, is_rescue) = (settings.devices[settings.home].clone(), settings.is_rescue);
        let scratch = home.dir().to_owned();
        let shared = open_shared_cache(&settings.node_dir)
            .with_context(|| format!("cannot use {}", settings.node_dir.display()))?;
        ensure!(
            shared.version.load(SeqCst) == 0 || MetadataStore::exists(&scratch),
            "node {} has lost its data in {}, and does not rejoin without it",
            settings.rank,
            scratch.display()
        );
        let node = Node::load(settings, &shared)
            .with_context(|| format!("cannot use {}", scratch.display()))?;
        let Dependencies { rpc, metadata, chunks, .. } = &node.dependencies;
        metadata.begin_serving(home);
        shared.set_backing_dir(chunks.files.path().as_os_str().as_bytes());
        if chunks.drives.all.len() > 1 && shared.version.load(SeqCst) == 0 {
            for (name, drive) in shared.device_names.iter().zip(&chunks.drives.all) {
                name.set(drive.path().file_name().unwrap_or_default().as_bytes());
            }
        }
        shared.block_sums.set_required(chunks.drives.has_disk());
        shared.deadline_ms.store(rpc.deadline().as_millis().try_into().unwrap_or(u32::MAX), SeqCst);
        shared.version.store(VERSION, SeqCst);
        rpc.listen(&node.router);
        tokio::task::spawn_local(node.clone().run());
        if is_rescue {
            // A close would have committed these writes, so their writers died with the file open.
            for (key, _) in metadata.all::<Commit>()? {
                node.vfs.open_writers.abandon(Ino(key.major), rpc.clock().tick());
            }
        }
        Ok(node)
    }

    fn load(settings: Settings, shared: &Shared<SharedCache>) -> Result<Node> {
        let Settings {
            rank,
            map,
            addresses,
            secret,
            paths,
            capacity_bytes,
            memory_bytes,
            open_files,
            deadline,
            clock,
            devices,
            home,
            standby,
            transport,
            workers,
            is_rescue,
            ..
        } = settings;
        let (scratch, background, router) =
            (devices[home].dir().to_owned(), Background::default(), Router::new());
        let metadata =
            Rc::new(MetadataStore::with_standby(&scratch, standby.as_deref(), memory_bytes)?);
        let Identity { store_id, incarnation } = Identity::renew(&metadata)?;
        let limits = Limits {
            rank,
            placement: map.placement(),
            capacity_bytes,
            copies: map.copies(),
            open_files,
        };
        let chunks = Rc::new(ChunkStore::open(devices, &metadata, limits)?);

        let buffers = Some(StreamPool::new(shared.clone()));
        let config = mayfly_rpc::Config {
            rank,
            store_id,
            incarnation,
            deadline,
            memory_bytes,
            clock,
            buffers,
            transport,
            workers,
            journal: metadata.journal().clone(),
        };
        let rpc = Rpc::new(config, load_known(&metadata, map, is_rescue)?, &router);
        let (ops, membership) =
            (Rc::new(Ops::new(&rpc)), Membership::load(&router, &rpc, &metadata, addresses));
        let dependencies = Dependencies { rpc, metadata, chunks, ops, background, memory_bytes };

        let server = Server::load(&router, &dependencies, &membership.proposer)?;
        // A rescue has another secret.
        let run_id = xxhash_rust::xxh3::xxh3_64(&secret) as u32;
        let vfs = Vfs::load(&router, &dependencies, shared.clone(), run_id)?;
        let settings = mayfly_staging::Settings { scratch, secret, store_id, is_rescue };
        let staging =
            Rc::new(Staging::load(&router, &dependencies, &vfs, server.change_signal(), settings)?);
        staging.set_paths(paths);
        Ok(Node { router, dependencies, membership, server, vfs, staging })
    }

    async fn run(self) {
        let serve = async {
            self.server.recover(&self.router).await;
            let round = || self.server.run_background_tasks() | self.vfs.run_background_tasks();
            self.dependencies.background.run(round).await;
        };
        let keep_up = async {
            loop {
                self.dependencies.rpc.roster().readmitted().await;
                self.staging.catch_up().await;
            }
        };
        futures::join!(serve, self.membership.run(self.staging.catch_up()), keep_up);
    }

    /// Tells clients that the instance is gone for good.
    pub(crate) fn close(&self) {
        self.vfs.shared_cache().closed.store(1, SeqCst);
        self.vfs.shared_cache().withdraw_all();
    }
}

fn open_shared_cache(node_dir: &Path) -> std::io::Result<Shared<SharedCache>> {
    let path = node_dir.join(layout::SHARED_CACHE_FILE);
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
