//! Pins: ranges of an image that programs read without asking, through a mapping or otherwise.
//!
//! A pinned range is never evicted. After another node's commit it is refilled in place, before
//! that commit returns. Pins are journalled, and end when nobody has the image open.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_protocol::limits::{BLOCK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::message::PinUse;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::Instant;

use super::file::File;
use super::mapping::Mapping;
use crate::blocks::Ranges;
use crate::error::{Result, ensure};
use crate::home::Tenant;
use crate::node::Node;
use crate::peer::Call;
use crate::store::{Batch, Record, Table};

const FETCHES_IN_FLIGHT: usize = 8;
/// Mappings are also scanned unasked, at about this rate: a small one a few times a second.
const SCANNED_BYTES_PER_SECOND: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Pins {
    pub(super) ranges: Ranges,
    pub(super) mapping: Option<Mapping>,
    /// The edition and size at which all of the ranges were present.
    filled: Option<(u64, u64)>,
    /// When the wait for the next unasked scan began.
    scanned: Option<Instant>,
}

#[derive(Archive, Serialize, Deserialize)]
struct SavedPins {
    ranges: Ranges,
    writable: Option<Ranges>,
}

impl Record for SavedPins {
    const TABLE: Table = Table::Pins;
}

impl Node {
    /// Keeps a range of the image present and current; see `Request::Pin`.
    pub(crate) async fn pin(
        &self,
        ino: Ino,
        offset: u64,
        length: u64,
        usage: PinUse,
    ) -> Result<()> {
        let file = self.current(ino).await?;
        ensure(file.attr().kind() == Kind::File, Errno::ENODEV)?;
        self.images.end_loan(ino);
        let end = offset.saturating_add(length).min(FILE_BYTES_MAX).next_multiple_of(BLOCK_BYTES);
        let range = offset.min(end) / BLOCK_BYTES * BLOCK_BYTES..end;
        let (before, after) = {
            let mut state = file.state_mut();
            let pins = state.pins.get_or_insert_default();
            let before = pins.ranges.clone();
            pins.ranges.add(range.clone());
            pins.filled.take_if(|_| pins.ranges != before);
            (before, pins.ranges.clone())
        };
        self.mark_busy(ino);
        // From here on writers wait for their bytes to show; these are the ones that did not.
        self.publish(&file);
        self.take_posted_writes();
        let pinned = async {
            self.flush(&file, false).await?;
            file.state().check_not_lost(&range)?;
            self.fill_pins(&file, FETCHES_IN_FLIGHT).await?;
            if usage != PinUse::Read {
                self.begin_mapping(&file, range, usage).await?;
            }
            if before == after { Ok(()) } else { self.save_pins(&file) }
        };
        pinned.await.inspect_err(|_| {
            // What a twin has come to cover must stay in the image.
            if self.images.twin(ino).is_some() {
                return;
            }
            if let Some(pins) = file.state_mut().pins.as_mut().filter(|pins| pins.ranges == after) {
                pins.ranges = before.clone();
            }
        })
    }

    pub(super) fn save_pins(&self, file: &File) -> Result<()> {
        let saved = file.state().pins.as_ref().map(|pins| SavedPins {
            ranges: pins.ranges.clone(),
            writable: pins.mapping.as_ref().map(|mapping| mapping.ranges.clone()),
        });
        self.store.commit(Batch::default().set(
            crate::store::Side::Own,
            file.ino.0,
            0,
            saved.as_ref(),
        ))
    }

    pub(super) fn load_pins(&self) -> Result<()> {
        for (key, SavedPins { ranges, writable }) in self.store.all()? {
            let file = self.file_or_new(Ino(key.major));
            file.state_mut().pins = Some(Box::new(Pins {
                ranges,
                mapping: writable.map(Mapping::resume),
                ..Pins::default()
            }));
            self.mark_busy(file.ino);
        }
        Ok(())
    }

    pub(super) fn is_pinned(&self, file: &File) -> bool {
        file.state().pins.is_some()
    }

    /// Brings this node's mappings of a file up to date, if it has any.
    pub(crate) async fn refresh_view(&self, ino: Ino) -> Result<()> {
        match self.file(ino) {
            Some(file) => self.refresh_pins(&file).await,
            None => Ok(()),
        }
    }

    /// Brings the pinned ranges up to date, in order, so that the image never grows by a gap.
    pub(super) async fn refresh_pins(&self, file: &Rc<File>) -> Result<()> {
        self.fill_pins(file, 1).await
    }

    async fn fill_pins(&self, file: &Rc<File>, fetches_in_flight: usize) -> Result<()> {
        while self.is_pinned(file) {
            self.current(file.ino).await?;
            let progress = || (file.state().blocks.edition, file.state().shipped_size());
            let before = progress();
            let unfilled = file
                .state()
                .pins
                .as_ref()
                .filter(|pins| pins.filled != Some(before))
                .map(|pins| pins.ranges.clone());
            let Some(ranges) = unfilled else { break };
            let lacking = |part: &Range<u64>| !self.missing(file, part).is_empty();
            let parts = stream::iter(ranges.clone().parts(before.1).filter(lacking));
            parts
                .map(|part| self.fill(file, part))
                .buffer_unordered(fetches_in_flight)
                .try_collect::<()>()
                .await?;
            let now = progress();
            if !ranges.clone().parts(now.1).any(|part| lacking(&part)) {
                self.fit_image(file)?;
                if let Some(pins) =
                    file.state_mut().pins.as_mut().filter(|pins| pins.ranges == ranges)
                {
                    pins.filled = Some(now);
                }
                self.publish(file);
                break;
            }
        }
        Ok(())
    }

    /// Ends pins that nobody uses, and refreshes those whose committer did not see to it.
    pub(super) async fn tend_pins(&self, file: &Rc<File>) -> Result<()> {
        self.check_mapping(file).await?;
        self.check_twin(file).await?;
        if self.is_mapped_for_writing(file.ino) && take_due_scan(file) {
            self.scan_mapping(file).await?;
        }
        if Rc::strong_count(file) <= 2 {
            self.drop_pins_if_closed(file);
        }
        if file.state().fresh { Ok(()) } else { self.refresh_pins(file).await }
    }

    pub(super) fn drop_pins_if_closed(&self, file: &File) {
        if self.is_pinned(file) && !self.is_mapped_for_writing(file.ino) && !self.is_open(file) {
            self.drop_pins(file);
        }
    }

    pub(super) fn drop_pins(&self, file: &File) {
        if file.state_mut().pins.take().is_some() {
            // A record that stays is dropped after the next restart.
            _ = self.save_pins(file);
            self.publish(file);
        }
    }

    /// After a change of the data: refreshes the nodes that show it without asking, this one too.
    pub(crate) async fn refresh_exposed(&self, file: &Rc<File>, exposed: Vec<Rank>) {
        let others = exposed.into_iter().filter(|rank| *rank != self.rank());
        join_all(others.map(|rank| self.call_holder(rank, Refresh { ino: file.ino }))).await;
        _ = self.refresh_pins(file).await;
        if std::mem::take(&mut file.state_mut().writes.behind_page_cache) {
            self.invalidate_page_cache(file.ino).await;
        }
    }
}

/// How long changes to so many mapped bytes may wait for a commit before they are looked for.
pub(crate) fn scan_interval(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SCANNED_BYTES_PER_SECOND as f64)
}

fn take_due_scan(file: &File) -> bool {
    let mut state = file.state_mut();
    let size = state.shipped_size();
    let Some(pins) = &mut state.pins else { return false };
    let bytes = pins.ranges.within(0..size).iter().map(|part| part.end - part.start).sum();
    let waited = pins.scanned.get_or_insert_with(Instant::now).elapsed();
    pins.scanned.take_if(|_| waited >= scan_interval(bytes)).is_some()
}

/// From a committer to a node whose mappings or page cache still show the old bytes.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Refresh {
    ino: Ino,
}

impl Call for Refresh {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        if let Some(file) = node.file(self.ino) {
            node.drop_pins_if_closed(&file);
            if let Err(error) = node.refresh_pins(&file).await {
                tracing::warn!(
                    "a mapping of inode {} cannot be brought up to date: {error}",
                    self.ino
                );
            }
        }
        node.invalidate_page_cache(self.ino).await;
        Ok(())
    }
}
