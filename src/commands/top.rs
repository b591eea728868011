//! `mayfly top`. On a terminal it redraws one screen; elsewhere it prints a table after another.

use std::io;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use crate::host::signals::{Received, Signals};
use crate::instance::Instance;
use crate::monitor::overview::Overview;
use crate::monitor::table;
use crate::ui::options::Selection;
use crate::ui::screen::Screen;
use crate::ui::{output, units};

/// The first table comes this soon, and signals and keys are noticed this often.
const FIRST_INTERVAL: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

/// Watch each node's throughput, operations, latency and space, and the progress of staging
#[derive(Args)]
#[command(after_help = "\
P50 and P99 are the daemon's time for an operation. LOCAL is the share of the bytes read that were
on the node already, stored or cached. Press q to leave.

Example:
  mayfly top --name work
  srun --jobid 4711 --overlap -N1 --pty mayfly top")]
pub(super) struct Top {
    #[command(flatten)]
    selection: Selection,

    /// The time between two tables
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::parse_duration)]
    interval: Duration,

    /// Print this many tables, one below the other, and leave
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

impl Top {
    pub(super) fn run(self) -> Result<()> {
        let instance = Instance::find(self.selection.name.as_deref())?;
        let watched = self.watch(&instance);
        if instance.is_alive() {
            return watched;
        }
        output::say(format_args!("{} has ended", instance.spec().name));
        Ok(())
    }

    fn watch(&self, instance: &Instance) -> Result<()> {
        let mut earlier = Overview::of(instance)?;
        let signals = Signals::take_over()?;
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let is_live = self.count.is_none() && io::stdout().is_terminal() && !is_dumb;
        let screen = is_live.then(Screen::enter).transpose()?;
        let mut pause = if is_live { self.interval.min(FIRST_INTERVAL) } else { self.interval };
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            if !wait(pause, &signals, screen.as_ref()) {
                break;
            }
            let now = Overview::of(instance)?;
            if !instance.is_alive() {
                break;
            }
            let text = match &screen {
                Some(screen) => screen.frame(|height| table::rates(&earlier, &now, height)),
                None => table::rates(&earlier, &now, usize::MAX).join("\n") + "\n\n",
            };
            // A reader that has had enough, like `head`, ends this.
            if io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()).is_err()
            {
                break;
            }
            (earlier, pause) = (now, self.interval);
        }
        Ok(())
    }
}

/// Returns whether the user wants another table.
fn wait(pause: Duration, signals: &Signals, screen: Option<&Screen>) -> bool {
    let since = Instant::now();
    while let Some(left) = pause.checked_sub(since.elapsed()) {
        let is_ended = signals.next(left.min(TICK)).is_some_and(Received::asks_to_end);
        if is_ended || screen.is_some_and(Screen::is_dismissed) {
            return false;
        }
    }
    true
}
