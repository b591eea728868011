//! The launcher's side of a start: it tells the keepers the plan, and where the others listen.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::instance::{Instance, REMOVAL_PATIENCE};
use crate::orders::{Order, Report};
use crate::plan::{Layout, Plan};
use crate::signals::{Received, Signals};
use crate::{program, shim, slurm, units};

const TICK: Duration = Duration::from_millis(100);
/// Far more than a start takes, unless a node hangs or Slurm will not run the step.
const START_PATIENCE: Duration = Duration::from_secs(120);

/// What lets the daemons of an instance find and trust each other.
pub(crate) struct Membership {
    pub(crate) secret: [u8; 32],
    /// For each rank, its possible addresses; or nothing, if the keepers are to report them.
    pub(crate) peers: Option<Vec<Vec<String>>>,
}

impl Membership {
    pub(crate) fn fresh() -> Result<Membership> {
        Ok(Membership { secret: random_bytes()?, peers: None })
    }
}

pub(crate) fn random_bytes<const COUNT: usize>() -> Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no randomness: {error}"))?;
    Ok(bytes)
}

/// A started instance, which ends with this process unless it is released.
pub(crate) struct Launch {
    pub(crate) instance: Instance,
    /// Why `--access auto` has had to do without FUSE.
    without_fuse: Option<String>,
    crews: Vec<Crew>,
}

impl Launch {
    /// Returns when every daemon that this launcher starts is ready. A failure leaves nothing.
    pub(crate) fn start(plan: &Plan, membership: Membership, signals: &Signals) -> Result<Launch> {
        let mut crews = Vec::new();
        match start_crews(plan, membership, signals, &mut crews) {
            Ok((instance, without_fuse)) => Ok(Launch { instance, without_fuse, crews }),
            Err(error) => {
                crews.into_iter().for_each(Crew::discard);
                Err(error)
            }
        }
    }

    /// What the user should be told, once, if `--access auto` has had to do without FUSE.
    pub(crate) fn fuse_notice(&self) -> Option<String> {
        let why = self.without_fuse.as_ref()?;
        Some(format!("using the preload shim alone, since FUSE is not available: {why}"))
    }

    /// Ends what this launcher has started, and leaves any other nodes alone.
    pub(crate) fn dismiss(self) {
        self.crews.into_iter().for_each(Crew::discard);
    }

    /// Lets the instance outlive this process.
    pub(crate) fn release(mut self) -> Result<()> {
        self.crews.iter_mut().try_for_each(|crew| crew.order(&Order::Release))
    }

    /// Removes the instance, and returns when its processes have ended.
    pub(crate) fn discard(self) -> Result<()> {
        let discarded = self.instance.discard();
        self.dismiss();
        discarded
    }
}

fn start_crews(
    plan: &Plan,
    membership: Membership,
    signals: &Signals,
    crews: &mut Vec<Crew>,
) -> Result<(Instance, Option<String>)> {
    match plan.layout {
        Layout::Step { .. } => {
            crews.push(Crew::of_step(plan)?);
            if let Some(job_id) = slurm::environment::job_held_from_outside() {
                crews.push(Crew::here(&Plan { layout: Layout::Login { job_id }, ..plan.clone() })?);
            }
        }
        _ => crews.push(Crew::here(plan)?),
    }

    let mut peers = membership.peers.unwrap_or_else(|| vec![Vec::new(); plan.nodes.into()]);
    while peers.iter().any(Vec::is_empty) {
        if let Report::Listening { rank, addresses } = crews[0].next_report(signals)? {
            *peers.get_mut(usize::from(rank)).context("Slurm started too many tasks")? = addresses;
        }
    }
    let serve = Order::Serve { secret: membership.secret, peers };
    let mut reason = None;
    for crew in crews {
        // If a keeper has failed, its report says more than the broken pipe would.
        let _ = crew.order(&serve);
        let mut ready = 0;
        while ready < crew.keepers {
            if let Report::Ready { without_fuse } = crew.next_report(signals)? {
                reason = reason.or(without_fuse);
                ready += 1;
            }
        }
    }
    let instance = Instance::at(&plan.folder)?.with_context(|| {
        format!("the daemons are up, but {} is not here", plan.folder.display())
    })?;
    Ok((instance, reason))
}

/// The keepers behind one pair of pipes: one on this machine, or one on each node of a step.
struct Crew {
    process: Child,
    orders: ChildStdin,
    lines: Receiver<String>,
    keepers: u16,
    started: Instant,
    /// What was said that is no report: the complaints of `srun` or of the loader.
    chatter: Vec<String>,
}

impl Crew {
    fn here(plan: &Plan) -> Result<Crew> {
        let mut command = program::myself("keep");
        let (reader, writer) = std::io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        let process = shim::detach(&mut command).stdin(Stdio::piped()).spawn();
        Crew::new(process.context("cannot start the keeper")?, reader, 1, plan)
    }

    fn of_step(plan: &Plan) -> Result<Crew> {
        let (process, output) = slurm::step::start_keepers(plan.nodes)?;
        Crew::new(process, output, plan.nodes, plan)
    }

    fn new(
        mut process: Child,
        output: impl Read + Send + 'static,
        keepers: u16,
        plan: &Plan,
    ) -> Result<Crew> {
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines
                .map(|line| String::from_utf8_lossy(&line).into_owned())
                .all(|line| sender.send(line).is_ok())
        });
        let orders = process.stdin.take().context("the keeper has no input")?;
        let mut crew =
            Crew { process, orders, lines, keepers, started: Instant::now(), chatter: Vec::new() };
        let _ = crew.order(&Order::Prepare(Box::new(plan.clone())));
        Ok(crew)
    }

    fn order(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        self.orders.write_all(line.as_bytes()).context("the instance has ended")
    }

    fn next_report(&mut self, signals: &Signals) -> Result<Report> {
        loop {
            signals.check(Received::asks_to_end)?;
            let what = match self.lines.recv_timeout(TICK) {
                Ok(line) => match serde_json::from_str(&line) {
                    Ok(Report::Failed(reason)) => bail!(reason),
                    Ok(report) => return Ok(report),
                    Err(_) => {
                        self.chatter.push(line);
                        continue;
                    }
                },
                Err(RecvTimeoutError::Timeout) if self.started.elapsed() < START_PATIENCE => {
                    continue;
                }
                Err(RecvTimeoutError::Timeout) => {
                    format!("were not ready after {}", units::duration(START_PATIENCE))
                }
                Err(RecvTimeoutError::Disconnected) => "did not start".to_owned(),
            };
            let chatter: String = self.chatter.iter().map(|line| format!("\n  {line}")).collect();
            bail!("the daemons {what}{chatter}");
        }
    }

    /// Has the keepers remove everything, and waits for their output to end.
    fn discard(mut self) {
        let _ = self.order(&Order::Discard);
        drop(self.orders);
        let until = Instant::now() + REMOVAL_PATIENCE;
        while self.lines.recv_timeout(until.saturating_duration_since(Instant::now())).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
