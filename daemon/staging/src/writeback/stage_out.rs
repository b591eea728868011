//! Stage-out: one write-back, made when it is asked for.

use anyhow::Context;
use mayfly_base::KeyedLock;
use std::path::Path;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::attempt::Mode;
use super::leader::WriteBacks;
use super::manifest::Manifest;
use crate::job::{REPORT_INTERVAL, beside};
use crate::location::{Location, Options};
use crate::mount::follow_symlinks;
use crate::report::{Outcome, Progress, printable};

pub(crate) struct StageOut {
    write_backs: WriteBacks,
    /// By [`Route::tag`]. A stage-out that was cancelled may still be clearing up.
    locks: KeyedLock<u64>,
}

impl StageOut {
    pub(crate) fn new(write_backs: WriteBacks) -> StageOut {
        StageOut { write_backs, locks: KeyedLock::default() }
    }

    pub(crate) async fn run(
        &self,
        path: &[u8],
        location: &Location,
        options: &Options,
        progress: impl Fn(&Progress),
    ) -> anyhow::Result<Outcome> {
        follow_symlinks(&self.write_backs.mount, path)
            .await
            .with_context(|| format!("cannot find {} in the mount", printable(path)))?;
        let route = (self.write_backs.route(path, location, options, false, None).await)
            .with_context(|| format!("cannot write to the destination {location}"))?;
        let lock = self.locks.lock(route.tag(self.write_backs.settings.store_id)).await;
        let mut manifest = None;
        if let Some(path) = options.manifest.as_ref().map(Path::new) {
            let begun = Manifest::begin(path).await;
            manifest = Some(
                begun.with_context(|| format!("cannot write the manifest {}", path.display()))?,
            );
        }
        let mut write_back = Box::new(self.write_backs.open(route));
        let stats = write_back.stats.clone();
        write_back.manifest = manifest;
        let ((_wanted, cancelled), timeout) = (oneshot::channel::<()>(), options.timeout);
        // In a task of its own, so that it can clear up after its caller has gone.
        let work = spawn_local(async move {
            let outcome = tokio::select! {
                outcome = Box::pin(write_back.settle(Mode::Last, timeout)) => Some(outcome),
                _ = cancelled => None,
            };
            if outcome.is_none() {
                Box::pin(write_back.give_up(false)).await;
            }
            write_back.close().await;
            drop(lock);
            outcome.unwrap_or_default()
        });
        let report = async {
            loop {
                sleep(REPORT_INTERVAL).await;
                progress(&stats.progress.get());
            }
        };
        Ok(beside(work, report).await?)
    }
}
