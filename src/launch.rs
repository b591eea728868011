//! The launcher's side of a start: it tells the keepers the plan, and where the others listen.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::instance::{Instance, REMOVAL_PATIENCE, RESTORE_PATIENCE};
use crate::orders::{Order, Report, Wish};
use crate::plan::{Layout, Plan};
use crate::signals::{Received, Signals};
use crate::{program, shim, slurm, units};

const SECRET_BYTES_MIN: usize = 16;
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

    /// For nodes that each have a launcher of their own, and share a file with the secret.
    pub(crate) fn of_peers(peers: &[(String, u16)], secret_file: &Path) -> Result<Membership> {
        let peers = peers.iter().map(|(host, port)| vec![format!("{host}:{port}")]).collect();
        Ok(Membership { secret: read_secret(secret_file)?, peers: Some(peers) })
    }
}

fn read_secret(path: &Path) -> Result<[u8; 32]> {
    let shown = path.display();
    let context = || format!("cannot read the secret {shown}");
    let facts = path.metadata().with_context(context)?;
    ensure!(
        facts.permissions().mode() & 0o077 == 0,
        "others can use the secret {shown}; make a new one with mode 600"
    );
    let secret = std::fs::read(path).with_context(context)?;
    ensure!(
        secret.len() >= SECRET_BYTES_MIN,
        "the secret {shown} is under {SECRET_BYTES_MIN} bytes"
    );
    // An editor on one machine may add a line end that the others lack.
    Ok(Sha256::digest(secret.trim_ascii()).into())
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
                crews.into_iter().for_each(|crew| crew.end(Wish::Stop));
                Err(error)
            }
        }
    }

    /// What the user should be told, once, if `--access auto` has had to do without FUSE.
    pub(crate) fn fuse_notice(&self) -> Option<String> {
        let why = self.without_fuse.as_ref()?;
        Some(format!("using the preload shim alone, since FUSE is not available: {why}"))
    }

    /// Ends what this launcher has started, and leaves any other nodes alone. Unsaved results stay.
    pub(crate) fn dismiss(self) {
        self.crews.into_iter().for_each(|crew| crew.end(Wish::Stop));
    }

    /// Has the keeper of a job of the hooks wait for the other nodes, and stage in.
    pub(crate) fn open(&mut self, order: &Order) -> Result<()> {
        self.crews.iter_mut().try_for_each(|crew| crew.order(order))
    }

    /// Whether some other command has ended the instance on purpose. A missing folder is no proof:
    /// this waits until a keeper has put it back, or has gone.
    pub(crate) fn was_discarded(&self) -> bool {
        let (instance, since) = (&self.instance, Instant::now());
        loop {
            let line = self.crews[0].lines.try_recv();
            if let Ok(line) = &line {
                match serde_json::from_str(line) {
                    Ok(Report::Discarded) => return true,
                    _ => continue,
                }
            }
            let is_alive = instance.is_alive();
            let has_settled = match is_alive {
                true => matches!(Instance::at(&instance.plan().folder), Ok(Some(_))),
                false => line == Err(TryRecvError::Disconnected),
            };
            let patience = if is_alive { START_PATIENCE } else { RESTORE_PATIENCE };
            if has_settled || since.elapsed() > patience {
                return false;
            }
            std::thread::sleep(TICK / 10);
        }
    }

    /// Ends the instance everywhere, and leaves what is unsaved in scratch.
    pub(crate) fn stop(self) -> Result<()> {
        let stopped = self.instance.stop();
        self.dismiss();
        stopped
    }

    /// Lets the instance outlive this process.
    pub(crate) fn release(mut self) -> Result<()> {
        self.crews.iter_mut().try_for_each(|crew| crew.order(&Order::Release))
    }

    /// Removes the instance, and returns when its processes have ended.
    pub(crate) fn discard(self) -> Result<()> {
        let discarded = self.instance.discard();
        self.crews.into_iter().for_each(|crew| crew.end(Wish::Discard));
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
            // A rescue has no daemon on a node that holds none of the results.
            let here = slurm::environment::this_node();
            let is_bystander = plan.is_rescue() && plan.rescued.iter().all(|it| it.host != here);
            let bystander = slurm::environment::job_id().filter(|_| is_bystander);
            if let Some(job_id) = slurm::environment::job_held_from_outside().or(bystander) {
                crews.push(Crew::here(&Plan { layout: Layout::Login { job_id }, ..plan.clone() })?);
            }
        }
        _ => crews.push(Crew::here(plan)?),
    }

    let mut peers = membership.peers.unwrap_or_else(|| vec![Vec::new(); plan.nodes.into()]);
    let starts = |rank| !plan.is_rescue() || plan.rescued.iter().any(|it| it.rank == rank);
    while peers.iter().zip(0..).any(|(addresses, rank)| addresses.is_empty() && starts(rank)) {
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
        let mut hosts: Vec<_> = plan.rescued.iter().map(|share| share.host.as_str()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let keepers = if plan.is_rescue() { hosts.len() as u16 } else { plan.nodes };
        let (process, output) = slurm::step::start_keepers(keepers, &hosts)?;
        Crew::new(process, output, keepers, plan)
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

    /// Has the keepers end, and waits until their output has.
    fn end(mut self, wish: Wish) {
        let _ = self.order(&Order::End(wish));
        drop(self.orders);
        let until = Instant::now() + REMOVAL_PATIENCE;
        while self.lines.recv_timeout(until.saturating_duration_since(Instant::now())).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
