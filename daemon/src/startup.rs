//! How a node starts, or picks up after a kill, and the chores that it does from then on.

use crate::calls;
use crate::home::Commit;
use crate::node::{Node, Settings};
use crate::peer::{self, Transport};
use crate::raw::Shared;
use crate::staging::{self};
use crate::store::Store;
use anyhow::{Context, bail};
use mayfly_protocol::shared_cache::SharedCache;
use mayfly_protocol::{Ino, VERSION, layout};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::task::spawn_local;
use tokio::time::sleep;

/// How often unfinished business is looked at, while there is any.
const CHORE_INTERVAL: Duration = Duration::from_millis(400);

impl Node {
    /// Starts a daemon on this thread, or resumes the one that was killed here.
    pub(crate) fn start(settings: Settings, transport: Rc<dyn Transport>) -> anyhow::Result<Node> {
        let node = Node::start_without_drains(settings, transport)?;
        if node.identity.is_restart() {
            staging::of(&node).drains.resume().context("cannot resume the drains")?;
        }
        Ok(node)
    }

    /// For a rescue, in which nothing may reach a destination that has not been asked for again.
    pub(crate) fn start_for_rescue(
        settings: Settings,
        transport: Rc<dyn Transport>,
    ) -> anyhow::Result<Node> {
        let node = Node::start_without_drains(settings, transport)?;
        // A close would have committed these writes, so their writers died with the file open.
        for (key, _) in node.store.all::<Commit>()? {
            node.abandon(Ino(key.major), node.clock.tick());
        }
        Ok(node)
    }

    fn start_without_drains(
        settings: Settings,
        transport: Rc<dyn Transport>,
    ) -> anyhow::Result<Node> {
        let shared_cache = open_shared_cache(&settings)
            .with_context(|| format!("cannot use {}", settings.node_folder.display()))?;
        let scratch = settings.scratch.display().to_string();
        if shared_cache.version.load(SeqCst) != 0 && !Store::exists(&settings.scratch) {
            bail!(
                "node {} has lost its data in {scratch}, and does not rejoin without it",
                settings.rank
            );
        }
        let node = Node::assemble(settings, transport, shared_cache)
            .and_then(|node| node.load().map(|()| node))
            .with_context(|| format!("cannot use {scratch}"))?;
        staging::start(&node);
        node.shared_cache().version.store(VERSION, SeqCst);
        spawn_local(peer::serve(node.clone(), calls::dispatch));
        spawn_local(node.clone().run());
        spawn_local(node.clone().follow_activity());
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

    fn load(&self) -> anyhow::Result<()> {
        let shared_cache = self.shared_cache();
        shared_cache.backing_dir.set(self.images.path().as_os_str().as_bytes());
        shared_cache
            .deadline_ms
            .store(self.settings.deadline.as_millis().try_into().unwrap_or(u32::MAX), SeqCst);
        shared_cache.set_lease(self.rank(), u64::MAX);
        self.load_home()?;
        if self.identity.is_restart() {
            shared_cache.withdraw_all();
            self.load_cache()?;
            self.load_datasets()?;
        }
        Ok(())
    }
}

fn open_shared_cache(settings: &Settings) -> std::io::Result<Shared<SharedCache>> {
    let path = settings.node_folder.join(layout::SHARED_CACHE_FILE);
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
