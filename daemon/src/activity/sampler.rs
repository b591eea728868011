//! Takes the samples of the timeline.

use std::rc::Rc;
use std::time::Duration;

use mayfly_staging::Staging;
use mayfly_storage::chunks::ChunkStore;
use tokio::time::Instant;

use super::recorder::Recorder;
use super::timeline::Sample;

pub(crate) struct Sampler {
    pub(crate) recorder: Rc<Recorder>,
    pub(crate) staging: Rc<Staging>,
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) started: Instant,
}

impl Sampler {
    pub(crate) async fn run(self: Rc<Self>) {
        self.recorder.timeline.follow(|| (self.started.elapsed(), self.sample())).await;
    }

    /// The sums at `steps + 1` even moments of the `span` that ends now.
    pub(crate) fn timeline(&self, span: Duration, steps: u32) -> Vec<Sample> {
        let (timeline, now) = (&self.recorder.timeline, self.started.elapsed());
        timeline.push(now, self.sample());
        (0..=steps)
            .map(|step| timeline.at(now.saturating_sub(span / steps * (steps - step))))
            .collect()
    }

    fn sample(&self) -> Sample {
        let (activity, staging) = (self.recorder.activity(), self.staging.status());
        let drained: u64 = staging.drains.iter().map(|drain| drain.drained.bytes).sum();
        let moved = self.recorder.transfers.moved_bytes.get();
        Sample {
            read_bytes: activity.read.bytes as f64,
            written_bytes: activity.written.bytes as f64,
            staged_bytes: (moved + drained + staging.dataset_source_bytes) as f64,
            operations: activity.operations.values().map(|kind| kind.count as f64).sum(),
            waited_seconds: activity.waited_seconds,
            stored_bytes: self.chunks.space.usage().stored_bytes as f64,
        }
    }
}
