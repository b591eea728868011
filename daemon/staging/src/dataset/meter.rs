//! How much one daemon has read from sources, and at what speed.

use std::cell::Cell;
use std::time::Duration;

use mayfly_base::Counter;
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct SourceMeter {
    pub files: Counter,
    pub bytes: Counter,
    /// The time during which at least one read was under way.
    pub busy: Cell<Duration>,
    /// How many are under way, and up to when they are counted in `busy`.
    spell: Cell<Option<(usize, Instant)>>,
}

pub(super) struct Reading<'a>(&'a SourceMeter);

impl SourceMeter {
    pub(super) fn begin(&self) -> Reading<'_> {
        let (count, since) = self.spell.get().unwrap_or((0, Instant::now()));
        self.spell.set(Some((count + 1, since)));
        Reading(self)
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let Some((count, since)) = self.0.spell.take() else { return };
        self.0.busy.update(|busy| busy + since.elapsed());
        self.0.spell.set((count > 1).then(|| (count - 1, Instant::now())));
    }
}
