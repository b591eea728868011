//! A launcher's pipes to its keepers: to one on this machine, or through `srun` to one on each
//! node.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::protocol::{KeeperReport, Order, ShutdownRequest};
use super::stop::REMOVAL_TIMEOUT;
use crate::host::signals::{Received, Signals};
use crate::host::{process, shim};
use crate::instance::Spec;
use crate::slurm::step;
use crate::ui::units;

const TICK: Duration = Duration::from_millis(100);
/// Far more than a start takes, unless a node hangs or Slurm will not run the step.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The keepers behind one pair of pipes: one on this machine, or one on each node of a step.
pub(super) struct KeeperGroup {
    process: Child,
    orders: ChildStdin,
    pub(super) lines: Receiver<String>,
    pub(super) keepers: u16,
    started: Instant,
    /// What was said that is no report: the error messages of `srun` or of the loader.
    other_output: Vec<String>,
}

impl KeeperGroup {
    pub(super) fn here(spec: &Spec) -> Result<KeeperGroup> {
        let mut command = process::myself("keep");
        let (reader, writer) = std::io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        let process = shim::detach(&mut command).stdin(Stdio::piped()).spawn();
        KeeperGroup::new(process.context("cannot start the keeper")?, reader, 1, spec)
    }

    pub(super) fn of_step(spec: &Spec) -> Result<KeeperGroup> {
        let mut hosts: Vec<_> = spec.rescued.iter().map(|share| share.host.as_str()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let keepers = if spec.is_rescue() { hosts.len() as u16 } else { spec.nodes };
        let (process, output) = step::start_keepers(keepers, &hosts)?;
        KeeperGroup::new(process, output, keepers, spec)
    }

    fn new(
        mut process: Child,
        output: impl Read + Send + 'static,
        keepers: u16,
        spec: &Spec,
    ) -> Result<KeeperGroup> {
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines
                .map(|line| String::from_utf8_lossy(&line).into_owned())
                .all(|line| sender.send(line).is_ok())
        });
        let orders = process.stdin.take().context("the keeper has no input")?;
        let mut group = KeeperGroup {
            process,
            orders,
            lines,
            keepers,
            started: Instant::now(),
            other_output: Vec::new(),
        };
        let _ = group.order(&Order::Prepare(Box::new(spec.clone())));
        Ok(group)
    }

    pub(super) fn order(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        self.orders.write_all(line.as_bytes()).context("the instance has ended")
    }

    pub(super) fn next_report(&mut self, signals: &Signals) -> Result<KeeperReport> {
        loop {
            signals.check(Received::asks_to_end)?;
            let what = match self.lines.recv_timeout(TICK) {
                Ok(line) => match serde_json::from_str(&line) {
                    Ok(KeeperReport::Failed(reason)) => bail!(reason),
                    Ok(report) => return Ok(report),
                    Err(_) => {
                        self.other_output.push(line);
                        continue;
                    }
                },
                Err(RecvTimeoutError::Timeout) if self.started.elapsed() < START_TIMEOUT => {
                    continue;
                }
                Err(RecvTimeoutError::Timeout) => {
                    format!("were not ready after {}", units::duration(START_TIMEOUT))
                }
                Err(RecvTimeoutError::Disconnected) => "did not start".to_owned(),
            };
            let other_output: String =
                self.other_output.iter().map(|line| format!("\n  {line}")).collect();
            bail!("the daemons {what}{other_output}");
        }
    }

    /// Has the keepers end, and waits until their output has.
    pub(super) fn end(mut self, request: ShutdownRequest) {
        let _ = self.order(&Order::End(request));
        drop(self.orders);
        let until = Instant::now() + REMOVAL_TIMEOUT;
        while self.lines.recv_timeout(until.saturating_duration_since(Instant::now())).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
