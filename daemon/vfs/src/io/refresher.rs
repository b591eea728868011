//! Keeps current what programs see without asking: pinned ranges, and the kernel's pages.

use std::ops::Range;
use std::rc::Rc;

use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_base::Result;
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::{Call, Router, Rpc};
use rkyv::{Archive, Deserialize, Serialize};

use crate::cache::{BlockCache, Cache, CachedInode, Holds};

/// From a committer to a node whose mappings or page cache still show the old bytes.
#[derive(Archive, Serialize, Deserialize)]
struct Refresh(Ino);

impl Call for Refresh {
    type Reply = ();
}

pub(crate) struct Refresher {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) blocks: Rc<BlockCache>,
}

impl Refresher {
    pub(crate) fn serve(self, router: &Router) -> Rc<Refresher> {
        let this = Rc::new(self);
        router.add(&this, async |this, Refresh(ino), _| {
            if let Some(file) = this.cache.get(ino) {
                this.cache.drop_pins_if_closed(&file).await;
                if let Err(error) = this.refresh_pins(&file).await {
                    tracing::warn!(
                        "a mapping of inode {ino} cannot be brought up to date: {error}"
                    );
                }
            }
            this.cache.fronts.invalidate_pages(ino).await;
            Ok(())
        });
        this
    }

    /// After a change of the data: refreshes the nodes that show it without asking, this one too.
    pub(crate) async fn refresh_exposed(&self, file: &CachedInode, exposed: Vec<Rank>) {
        let others = exposed.into_iter().filter(|rank| *rank != self.rpc.rank());
        join_all(others.map(|rank| self.rpc.call_holder(rank, Refresh(file.ino)))).await;
        _ = self.refresh_pins(file).await;
        if std::mem::take(&mut file.state_mut().writes.behind_page_cache) {
            self.cache.fronts.invalidate_pages(file.ino).await;
        }
    }

    /// Brings the pinned ranges up to date, in order, so that the backing file never grows by a gap.
    pub(crate) async fn refresh_pins(&self, file: &CachedInode) -> Result<()> {
        if file.is_pinned() { Box::pin(self.fill_pins(file, 1)).await } else { Ok(()) }
    }

    pub(super) async fn fill_pins(
        &self,
        file: &CachedInode,
        fetches_in_flight: usize,
    ) -> Result<()> {
        while file.is_pinned() {
            self.holds.current(file.ino).await?;
            let progress = || (file.state().blocks.generation, file.state().flushed_size());
            let before = progress();
            let unfilled = file
                .state()
                .pins
                .as_ref()
                .filter(|pins| pins.filled != Some(before))
                .map(|pins| pins.ranges.clone());
            let Some(ranges) = unfilled else { break };
            let is_lacking = |part: &Range<u64>| !self.cache.has_all(file, part);
            // A stub's bytes are kept only under a lease, which its replica cannot give.
            if file.state().inode.stub.is_some() {
                self.rpc.keep_lease(file.ino.partition()).await?;
            }
            let fills = stream::iter(ranges.clone().parts(before.1).filter(is_lacking))
                .map(|part| self.blocks.fill(file, part));
            fills.buffer_unordered(fetches_in_flight).try_collect::<()>().await?;
            let (still, now) = (self.blocks.hold_still(file).await, progress());
            if !ranges.clone().parts(now.1).any(|part| is_lacking(&part)) {
                self.blocks.fit_backing_file(file, &still).await?;
                if progress() != now {
                    continue;
                }
                if let Some(pins) =
                    file.state_mut().pins.as_mut().filter(|pins| pins.ranges == ranges)
                {
                    pins.filled = Some(now);
                }
                self.cache.publish(file);
                break;
            }
        }
        Ok(())
    }
}
