//! The walk of a source, spread over all daemons.
//!
//! A directory is read by the daemon that owns its name. That one sends each file's name to its
//! owner, in batches, and each subdirectory likewise; outcomes merge on the way back.
//!
//! The walk of a directory can always have one subdirectory and one batch under way, and more only
//! while its daemon has spare permits. So none waits for another's permit, and memory depends on
//! the depth of the tree, not on its size.

use std::collections::BTreeMap;
use std::pin::pin;

use futures::stream::{FuturesUnordered, Stream, StreamExt};
use mayfly_base::Result;
use mayfly_protocol::Rank;
use tokio::sync::Semaphore;

use crate::external::{DirEntry, EntryKind, FileEntry};
use crate::report::Outcome;

const BATCH_NAMES: usize = 64;
/// Subdirectories and batches that a daemon can have under way beyond one for each directory.
const SPARE_DIRS: usize = 16;
const SPARE_BATCHES: usize = 32;

/// What a walk does with the names in one directory.
pub(crate) trait Visitor {
    fn owner(&self, name: &[u8]) -> Rank;

    /// Has `owner` handle names that are not directories.
    async fn visit_files(&self, owner: Rank, files: Vec<FileEntry>) -> Outcome;

    /// Has `owner` walk a subdirectory.
    async fn visit_dir(&self, owner: Rank, name: Vec<u8>) -> Outcome;

    /// The outcome for a name that cannot be visited. The empty name is the directory itself.
    fn failure(&self, name: &[u8], reason: &str) -> Outcome;

    /// Fails once the walk is no longer wanted.
    fn check(&self) -> Result<()>;
}

/// One daemon's spare permits for one kind of walk.
pub(crate) struct Walker {
    spare_dirs: Semaphore,
    spare_batches: Semaphore,
}

impl Walker {
    pub(crate) fn new(nodes: u16) -> Walker {
        Walker {
            spare_dirs: Semaphore::new(SPARE_DIRS),
            spare_batches: Semaphore::new(SPARE_BATCHES + usize::from(nodes)),
        }
    }

    /// Visits everything in one directory.
    pub(crate) async fn walk(
        &self,
        visitor: &impl Visitor,
        pages: impl Stream<Item = Result<Vec<DirEntry>>>,
    ) -> Outcome {
        let (own_dir, own_batch) = (Semaphore::new(1), Semaphore::new(1));
        let (mut work, mut pages) = (InFlight::default(), pin!(pages));
        while work.outcome.error.is_none()
            && let Some(page) = work.until(pages.next()).await
        {
            let mut batches: BTreeMap<Rank, Vec<FileEntry>> = BTreeMap::new();
            let mut directories = Vec::new();
            let page = page.unwrap_or_else(|error| {
                let reason = format!("this folder could not be listed in full: {error}");
                work.outcome.merge(visitor.failure(b"", &reason));
                Vec::new()
            });
            for DirEntry { name, kind, .. } in page {
                match kind {
                    EntryKind::Directory => directories.push(name),
                    EntryKind::File(stat) => {
                        batches.entry(visitor.owner(&name)).or_default().push((name, stat))
                    }
                    EntryKind::Unusable(reason) => {
                        work.outcome.merge(visitor.failure(&name, reason))
                    }
                }
            }
            for (owner, files) in &batches {
                for files in files.chunks(BATCH_NAMES) {
                    let visit = Box::pin(visitor.visit_files(*owner, files.to_vec()));
                    work.start(&own_batch, &self.spare_batches, visit).await;
                }
            }
            for name in directories {
                let visit = Box::pin(visitor.visit_dir(visitor.owner(&name), name));
                work.start(&own_dir, &self.spare_dirs, visit).await;
            }
            if let Err(cancelled) = visitor.check() {
                work.outcome.merge(Outcome::refused(cancelled));
            }
        }
        work.finish().await
    }
}

type Work<'a> = futures::future::LocalBoxFuture<'a, Outcome>;

/// The work that the walk of one directory has under way.
#[derive(Default)]
struct InFlight<'a> {
    running: FuturesUnordered<Work<'a>>,
    outcome: Outcome,
}

impl<'a> InFlight<'a> {
    /// Starts `work` on the directory's own permit or on a spare one, whichever is free first.
    async fn start(&mut self, own: &'a Semaphore, spare: &'a Semaphore, work: Work<'a>) {
        let permit = async {
            tokio::select! {
                biased;
                permit = own.acquire() => permit,
                permit = spare.acquire() => permit,
            }
        };
        let permit = self.until(permit).await;
        if self.outcome.error.is_none() {
            self.running.push(Box::pin(async move {
                let _permit = permit;
                work.await
            }));
        }
    }

    /// Keeps the work going while waiting for something else.
    async fn until<T>(&mut self, event: impl Future<Output = T>) -> T {
        let mut event = pin!(event);
        loop {
            tokio::select! {
                biased;
                Some(outcome) = self.running.next() => self.outcome.merge(outcome),
                result = &mut event => return result,
            }
        }
    }

    async fn finish(mut self) -> Outcome {
        while let Some(outcome) = self.running.next().await {
            self.outcome.merge(outcome);
        }
        self.outcome
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures::stream;

    use super::*;
    use crate::report::Totals;
    use mayfly_base::Error;

    /// Counts each file as copied, a second after it is visited.
    #[derive(Default)]
    struct Slow {
        running: Cell<usize>,
        running_max: Cell<usize>,
    }

    impl Visitor for Slow {
        fn owner(&self, name: &[u8]) -> Rank {
            Rank(u16::from(name[0] % 2))
        }

        async fn visit_files(&self, owner: Rank, files: Vec<FileEntry>) -> Outcome {
            assert!(files.iter().all(|(name, _)| self.owner(name) == owner));
            self.running.update(|count| count + 1);
            self.running_max.update(|max| max.max(self.running.get()));
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.running.update(|count| count - 1);
            Outcome { copied: Totals { files: files.len() as u64, bytes: 0 }, ..Outcome::default() }
        }

        async fn visit_dir(&self, _: Rank, name: Vec<u8>) -> Outcome {
            Outcome::failure(&name, "a directory")
        }

        fn failure(&self, name: &[u8], reason: &str) -> Outcome {
            Outcome::failure(name, reason)
        }

        fn check(&self) -> Result<()> {
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn every_name_is_visited_with_bounded_work_under_way() {
        let file = |number: u32| DirEntry::new(number.to_string().into(), libc::S_IFREG);
        let pages = [
            Ok((0..10_000).map(file).collect()),
            Ok(vec![DirEntry::new(b"sub".into(), libc::S_IFDIR)]),
            Err(Error::io("gone")),
        ];
        let visitor = Slow::default();
        let outcome = Walker::new(2).walk(&visitor, stream::iter(pages)).await;
        assert_eq!(outcome.copied.files, 10_000);
        assert_eq!(visitor.running_max.get(), 1 + SPARE_BATCHES + 2);
        let mut failed = Vec::from_iter(outcome.failed.iter().map(|failure| &failure.path[..]));
        failed.sort();
        assert_eq!(failed, [".", "sub"]);
    }
}
