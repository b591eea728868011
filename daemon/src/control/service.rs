//! Puts the control plane's parts together, and hands each request to its part.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use mayfly_base::assemble;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::Rpc;
use mayfly_server::Dependencies;
use mayfly_staging::{Progress, Staging};
use mayfly_vfs::{Caller, Vfs};
use serde_json::{Value, to_value};

use super::barrier::{self, Barrier, Barriers};
use super::bypass::BypassWatch;
use super::messages::Request;
use super::notes::{self, Notes};
use super::status::{self, Reporter};
use super::stop::Shutdown;
use super::transfer::Transfers;
use super::unsaved::{self, UnsavedCounter};
use super::{check, history};
use crate::activity::{Recorder, Sampler};
use crate::node::Node;

/// Where a daemon runs.
pub(crate) struct Site {
    /// The machine's name, for people.
    pub(crate) host: String,
    pub(crate) scratch: PathBuf,
    pub(crate) node_dir: PathBuf,
    pub(crate) bypass: Option<BypassWatch>,
}

pub(crate) struct Control {
    pub(super) rpc: Rc<Rpc>,
    vfs: Rc<Vfs>,
    staging: Rc<Staging>,
    notes: Rc<Notes>,
    reporter: Rc<Reporter>,
    transfers: Rc<Transfers>,
    shutdown: Rc<Shutdown>,
}

impl Control {
    /// Answers the peers' control planes from now on, and follows the node's activity.
    pub(crate) fn start(node: &Node, recorder: &Rc<Recorder>, site: Site) -> Rc<Control> {
        let Node {
            router,
            dependencies: Dependencies { rpc, chunks, .. },
            server,
            vfs,
            staging,
            ..
        } = node;
        let Site { host, scratch, node_dir, bypass } = site;
        let (started, bypass, stirred) = (rpc.started(), Rc::new(bypass), recorder.clone());
        router.observe(move || stirred.stir());
        let sampler = Rc::new(assemble!(Sampler { recorder, staging, chunks, started }));
        tokio::task::spawn_local(sampler.clone().run());

        history::serve(router, rpc, &sampler, node_dir.parent().unwrap_or(&node_dir).to_owned());
        let metadata = &node.dependencies.metadata;
        let notes = assemble!(Notes { rpc, metadata, node_dir, scratch }).serve(router);
        tokio::task::spawn_local(notes.clone().keep_up());
        assemble!(Barriers { rpc, notes; meetings }).serve(router);
        assemble!(UnsavedCounter { vfs, server, scratch }).serve(router);
        let reporter =
            assemble!(Reporter { rpc, chunks, server, staging, recorder, host, scratch, bypass })
                .serve(router);
        let transfers =
            assemble!(Transfers { rpc, staging, recorder; staging_out }).serve(router, vfs);
        let shutdown = assemble!(Shutdown { rpc, transfers, scratch; ordered }).serve(router);
        Rc::new(assemble!(Control { rpc, vfs, staging, notes, reporter, transfers, shutdown }))
    }

    /// Returns when the instance is being removed.
    pub(crate) async fn told_to_stop(&self) {
        self.shutdown.wait().await;
    }

    pub(super) async fn perform(
        &self,
        request: Request,
        latest: &Cell<Option<Progress>>,
    ) -> Result<Value> {
        let (rpc, vfs) = (&self.rpc, &self.vfs);
        Ok(match request {
            Request::Status => to_value(status::collect(rpc).await),
            Request::OwnStatus => to_value(self.reporter.describe()),
            Request::History { age } => to_value(history::collect(rpc, vfs, age).await),
            Request::Logs => to_value(history::collect_logs(rpc).await),
            Request::Check => to_value(check::check(rpc).await),
            Request::Transfer { verb, transfer, options } => {
                let progress = |progress: &Progress| latest.set(Some(*progress));
                to_value(self.transfers.perform(verb, &transfer, &options, progress).await)
            }
            Request::WaitForDrains => to_value(self.staging.wait_for_drains().await),
            Request::IsAbsent { path } => {
                let found = vfs.resolve(&Caller::owner(), Ino::ROOT, &path, false).await;
                to_value(!path.is_empty() && found.is_err_and(|error| error.errno == Errno::ENOENT))
            }
            Request::Gather { barrier: Barrier::Started, timeout, trouble } => {
                to_value(barrier::start(rpc, &self.notes, timeout, trouble).await?)
            }
            Request::Gather { barrier, timeout, trouble } => {
                to_value(barrier::gather(rpc, barrier, timeout, trouble).await?)
            }
            Request::IsAlive { rank } => to_value(barrier::is_alive(rpc, Rank(rank)).await),
            Request::FirstMember => to_value(rpc.map().members().first().map_or(0, |rank| rank.0)),
            Request::IsWholeWithout { ranks } => {
                to_value(rpc.map().is_whole_without(|rank| ranks.contains(&rank.0)))
            }
            Request::Announce { note, text } => to_value(notes::announce(rpc, note, &text).await),
            Request::CountUnsaved { saved, down } => {
                to_value(unsaved::count(rpc, vfs, saved, &down).await)
            }
            Request::Stop { spared, discard } => {
                self.shutdown.stop_all(&spared, discard).await;
                Ok(Value::Null)
            }
        }?)
    }
}
