//! Shows how a transfer is getting on: a bar on a terminal, and a plain line now and then in a log.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use mayfly_daemon::control::Watcher;
use mayfly_staging::{Progress, Totals};

use super::{output, units};

/// A transfer that is over sooner gets no bar.
const BAR_AFTER: Duration = Duration::from_millis(200);
/// A log gets its first line after this long, and each further one after twice the last pause.
const FIRST_LINE_AFTER: Duration = Duration::from_secs(5);
const LINE_PAUSE_MAX: Duration = Duration::from_secs(60);
/// A file costs about as much time as this many bytes; it keeps the estimate sane for small files.
const FILE_WEIGHT_BYTES: u64 = 64 << 10;
const BAR_STYLE: &str = "[{bar:20}] {wide_msg}";

/// Says whether to go on with some long work; an error cancels it.
pub(crate) type CancelCheck<'a> = &'a mut dyn FnMut() -> Result<()>;

pub(crate) struct Meter<'a> {
    title: &'a str,
    check: CancelCheck<'a>,
    started: Instant,
    bar: Option<ProgressBar>,
    next_line_after: Duration,
    latest: Progress,
}

impl<'a> Meter<'a> {
    pub(crate) fn new(title: &'a str, check: CancelCheck<'a>) -> Meter<'a> {
        let bar = Some(ProgressBar::new(1))
            .filter(|bar| std::io::stderr().is_terminal() && !bar.is_hidden());
        let verb = title.split(' ').next().unwrap_or(title);
        if let (Some(bar), Ok(style)) =
            (&bar, ProgressStyle::with_template(&format!("{verb} {BAR_STYLE}")))
        {
            bar.set_style(style.progress_chars("=> "));
        }
        Meter {
            title,
            check,
            started: Instant::now(),
            bar,
            next_line_after: FIRST_LINE_AFTER,
            latest: Progress::default(),
        }
    }

    /// Takes the bar away, and returns how long the transfer took.
    pub(crate) fn finish(self) -> Duration {
        self.started.elapsed()
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

impl Watcher for Meter<'_> {
    fn progress(&mut self, progress: &Progress) {
        self.latest = *progress;
    }

    /// Also redraws, so that a transfer that has stalled is seen to stall.
    fn check(&mut self) -> Result<()> {
        let (progress, elapsed) = (&self.latest, self.started.elapsed());
        if let Some(bar) = self.bar.as_ref().filter(|_| elapsed >= BAR_AFTER) {
            bar.update(|state| {
                state.set_len(work(progress.found).max(1));
                state.set_pos(work(progress.done));
            });
            bar.set_message(describe(progress, elapsed));
        } else if elapsed >= self.next_line_after {
            self.next_line_after = elapsed + elapsed.min(LINE_PAUSE_MAX);
            output::say(format_args!("{}: {}", self.title, describe(progress, elapsed)));
        }
        (self.check)()
    }
}

fn work(totals: Totals) -> u64 {
    totals.bytes.saturating_add(totals.files.saturating_mul(FILE_WEIGHT_BYTES))
}

fn describe(progress: &Progress, elapsed: Duration) -> String {
    let Progress { done, found, surveyed, waits_for_s3 } = *progress;
    let rate = units::size((done.bytes as f64 / elapsed.as_secs_f64().max(0.001)) as u64);
    let to_go = work(found).saturating_sub(work(done)) as f64 / work(done) as f64;
    let left = match Duration::try_from_secs_f64(elapsed.as_secs_f64() * to_go) {
        _ if waits_for_s3 => "waiting for S3 to answer".to_owned(),
        Ok(left) if surveyed => format!("{} left", units::duration(left)),
        _ => "counting".to_owned(),
    };
    let (bytes, all_bytes) = (units::size(done.bytes), units::size(found.bytes));
    format!("{bytes}/{all_bytes}, {rate}/s, {left}, {}/{} files", done.files, found.files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_waits_for_the_survey() {
        let (done, found) =
            (Totals { files: 1, bytes: 1 << 30 }, Totals { files: 4, bytes: 4 << 30 });
        let line = |surveyed| {
            describe(
                &Progress { done, found, surveyed, waits_for_s3: false },
                Duration::from_secs(10),
            )
        };
        assert_eq!(line(true), "1.0 GiB/4.0 GiB, 102.4 MiB/s, 30 s left, 1/4 files");
        assert!(line(false).contains("counting"));
        assert!(describe(&Progress::default(), Duration::ZERO).contains("counting"));
    }
}
