//! The keeper: the one process that owns an instance's share of a machine.
//!
//! It claims the footprint, supervises the daemons, and removes both at the end, whatever has
//! become of its launcher. Until the launcher releases it, the end of its [`Order`]s means that the
//! launcher has died and the instance must end.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mayfly_daemon::activity::log;
use mayfly_daemon::control::Client;
use mayfly_daemon::process::{Change, Config, FuseMount, Supervisor};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::footprint::{self, Footprint};
use crate::instance::Instance;
use crate::job_watch::JobWatch;
use crate::monitor::metrics;
use crate::network::{self, Reach};
use crate::orders::{Order, Report, WISH_SOCKET, Wish};
use crate::plan::{Layout, Plan};
use crate::signals::{Received, Signals};
use crate::{lifecycle, program, slurm, storage};

/// `srun` passes on a line in one piece only if it is under a kilobyte.
const REASON_CHARS_MAX: usize = 700;
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const KILL_PATIENCE: Duration = Duration::from_secs(20);
const WISH_PATIENCE: Duration = Duration::from_secs(5);
const LAST_WORD_PATIENCE: Duration = Duration::from_millis(200);
const JOB_CHECK_INTERVAL: Duration = Duration::from_secs(1);

enum Event {
    Order(Order),
    LauncherGone,
    Signal(Received),
    Daemon(u16, Change),
    Wish(Wish, UnixStream),
    Left(Result<()>),
    /// This machine's one daemon has stopped answering.
    Hung,
}

struct Keeper {
    plan: Plan,
    events: Receiver<Event>,
    sender: Sender<Event>,
    daemons: Vec<Supervisor>,
    /// Those who wait for the end.
    wishers: Vec<UnixStream>,
    leaving: bool,
}

/// Runs the keeper that a launcher has started this process for.
pub(crate) fn keep() -> Result<()> {
    leave_launcher()?;
    let signals = Signals::take_over()?;
    program::become_background(c"mayfly-keeper");
    let (sender, events) = channel();
    let first = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let Ok(Order::Prepare(plan)) = serde_json::from_str(&first) else {
        bail!("this subcommand is for mayfly itself, of the same version; see `mayfly daemon`");
    };
    hear_launcher(sender.clone());
    hear_signals(signals, sender.clone());

    let mut footprint = match Footprint::claim(&plan) {
        Ok(footprint) => footprint,
        Err(error) => return report_failure(&plan, &error),
    };
    let (daemons, wishers) = Default::default();
    let mut keeper = Keeper { plan: *plan, events, sender, daemons, wishers, leaving: false };
    let started = keeper.start(&mut footprint);
    let served = match &started {
        Ok(instance) => keeper.serve(instance),
        Err(_) => Ok(()),
    };
    keeper.stop_daemons();
    if let Err(error) = served.and(footprint.remove()) {
        for mut wisher in &keeper.wishers {
            let _ = writeln!(wisher, "{error:#}");
        }
    }
    // The kernel closes these, so that nobody who waits for the end goes on before this process has.
    std::mem::forget(keeper.wishers);
    started.map(drop).or_else(|error| report_failure(&keeper.plan, &error))
}

/// Gives up the launcher's process group, folder and descriptors: a pipe held here would block it.
fn leave_launcher() -> Result<()> {
    // Not its session: Linux schedules those as groups, and a daemon that yields would keep the
    // processor from a program in another one.
    let _ = nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    std::env::set_current_dir("/")?;
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        let _ = nix::unistd::close(descriptor);
    }
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max)?)
}

fn hear_launcher(sender: Sender<Event>) {
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        for order in lines.map_while(|line| serde_json::from_str(&line).ok()) {
            let _ = sender.send(Event::Order(order));
        }
        let _ = sender.send(Event::LauncherGone);
    });
}

fn hear_signals(signals: Signals, sender: Sender<Event>) {
    thread::spawn(move || {
        loop {
            if let Some(received) = signals.next(Duration::MAX) {
                let _ = sender.send(Event::Signal(received));
            }
        }
    });
}

fn hear_wishes(listener: UnixListener, sender: Sender<Event>) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = stream.set_read_timeout(Some(WISH_PATIENCE));
            let line = BufReader::new(&stream).lines().next().and_then(Result::ok);
            if let Some(wish) = line.and_then(|line| serde_json::from_str(&line).ok()) {
                let _ = sender.send(Event::Wish(wish, stream));
            }
        }
    });
}

/// In a Slurm job, a hung daemon would make the users of its FUSE mount unkillable, for which
/// Slurm drains the node.
fn watch_for_hang(node_folder: PathBuf, patience: Duration, sender: Sender<Event>) {
    thread::spawn(move || {
        loop {
            thread::sleep(patience / 8);
            let asked = Instant::now();
            let greeted = Client::dial(&node_folder).map(|stream| Client::greet(stream, patience));
            if matches!(greeted, Ok(Err(_))) && asked.elapsed() >= patience {
                let _ = sender.send(Event::Hung);
            }
        }
    });
}

fn report(report: &Report) -> Result<()> {
    Ok(program::print(serde_json::to_string(report)? + "\n")?)
}

fn report_failure(plan: &Plan, error: &anyhow::Error) -> Result<()> {
    let reason: String = format!("{error:#}").chars().take(REASON_CHARS_MAX).collect();
    report(&Report::Failed(match plan.layout {
        Layout::Local | Layout::Login { .. } => reason,
        _ => format!("on {}: {reason}", host_of(plan)),
    }))
}

fn host_of(plan: &Plan) -> String {
    match &plan.layout {
        Layout::Member { host, .. } => host.clone(),
        Layout::Step { .. } => slurm::environment::node_name().unwrap_or_else(network::host_name),
        Layout::Local | Layout::Login { .. } => network::host_name(),
    }
}

impl Keeper {
    fn start(&mut self, footprint: &mut Footprint) -> Result<Instance> {
        let plan = self.plan.clone();
        nix::unistd::dup2_stderr(
            File::options().create(true).append(true).open(log::path(&plan.folder))?,
        )?;
        hear_wishes(UnixListener::bind(plan.folder.join(WISH_SOCKET))?, self.sender.clone());
        for dead in footprint::records().iter().filter(|it| !footprint::is_kept(&it.plan.folder)) {
            if let Err(error) = footprint::remove_if_dead(&dead.plan.folder) {
                tracing::warn!("{error:#}");
            }
        }

        let (ranks, reach, ports) = self.share()?;
        let fuse = if ranks.is_empty() { Ok(false) } else { plan.use_fuse()? };
        let scrapes = plan.monitoring.metrics.filter(|_| !ranks.is_empty());
        let scrapes = scrapes.map(metrics::listen).transpose()?;
        footprint.furnish(&ranks, fuse == Ok(true))?;
        let mut listeners = Vec::new();
        for &rank in &ranks {
            let listener = reach.listen(&ports)?;
            report(&Report::Listening { rank, addresses: self.addresses(&listener)? })?;
            listeners.push(listener);
        }
        let (secret, peers) = self.await_event(|event| match event {
            Event::Order(Order::Serve { secret, peers }) => Some(Ok((secret, peers))),
            _ => None,
        })?;

        for (node, listener) in footprint.record.nodes.iter().zip(listeners) {
            let config = Config {
                rank: node.rank,
                host: host_of(&plan),
                peers: peers.clone(),
                secret,
                scratch: node.scratch.clone(),
                node_folder: node.folder.clone(),
                capacity_bytes: match plan.capacity_bytes {
                    Some(bytes) => bytes,
                    None => storage::default_capacity(&plan.scratch)? / ranks.len() as u64,
                },
                memory_bytes: plan.memory_bytes,
                copies: plan.copies,
                deadline: plan.deadline,
                fuse: (fuse == Ok(true)).then(|| FuseMount {
                    path: node.mount.clone(),
                    allow_other: plan.allow_other,
                    required: plan.needs_fuse(),
                }),
                paths: plan.instance_paths(),
            };
            self.supervise(config, listener)?;
        }
        let without_fuse = self.await_daemons()?.or(fuse.clone().err());
        if without_fuse.is_some() {
            footprint.seal_mount()?;
        }
        let in_job = plan.job.is_some() || matches!(plan.layout, Layout::Step { .. });
        if in_job && fuse == Ok(true) {
            watch_for_hang(plan.node_folder(ranks[0]), plan.deadline * 2, self.sender.clone());
        }
        let instance = Instance::at(&plan.folder)?.context("the instance's record is gone")?;
        scrapes.iter().try_for_each(|listener| metrics::serve(listener, &instance))?;
        report(&Report::Ready { without_fuse })?;
        Ok(instance)
    }

    /// The ranks that this keeper runs, and where they may listen.
    fn share(&self) -> Result<(Vec<u16>, Reach, Vec<u16>)> {
        Ok(match &self.plan.layout {
            Layout::Local => ((0..self.plan.nodes).collect(), Reach::Loopback, vec![0]),
            Layout::Login { .. } => (Vec::new(), Reach::Loopback, vec![0]),
            Layout::Step { .. } if self.plan.nodes == 1 => (vec![0], Reach::Loopback, vec![0]),
            Layout::Step { interface } => {
                (vec![slurm::environment::rank()?], Reach::through(interface.as_deref())?, vec![0])
            }
            Layout::Member { rank, reach, ports, .. } => {
                (vec![*rank], reach.clone(), ports.clone())
            }
        })
    }

    /// What the other nodes should try in order to reach `listener`.
    fn addresses(&self, listener: &TcpListener) -> Result<Vec<String>> {
        let address = listener.local_addr()?;
        if !address.ip().is_unspecified() {
            return Ok(vec![address.to_string()]);
        }
        let mut hosts = vec![host_of(&self.plan), network::host_name()];
        hosts.dedup();
        Ok(hosts.iter().map(|host| format!("{host}:{}", address.port())).collect())
    }

    fn supervise(&mut self, config: Config, listener: TcpListener) -> io::Result<()> {
        let (rank, sender) = (config.rank, self.sender.clone());
        let tell = move |change| drop(sender.send(Event::Daemon(rank, change)));
        self.daemons.push(Supervisor::start(config, listener, || program::myself("serve"), tell)?);
        Ok(())
    }

    /// Waits until every daemon is ready, and returns why one has no FUSE mount, if so.
    fn await_daemons(&mut self) -> Result<Option<String>> {
        let mut reason = None;
        for _ in 0..self.daemons.len() {
            reason = reason.or(self.await_event(|event| match event {
                Event::Daemon(_, Change::Ready { without_fuse }) => Some(Ok(without_fuse)),
                Event::Daemon(rank, Change::Lost(reason)) => {
                    Some(Err(anyhow::anyhow!("node {rank} did not start: {reason}")))
                }
                _ => None,
            })?);
        }
        Ok(reason)
    }

    /// During the start, waits for the event that `pick` wants. Any order to end ends the start.
    fn await_event<T>(&mut self, pick: impl Fn(Event) -> Option<Result<T>>) -> Result<T> {
        loop {
            match self.events.recv()? {
                Event::LauncherGone | Event::Order(Order::Discard) => {
                    bail!("the start was given up")
                }
                Event::Signal(received) if received.asks_to_end() => {
                    bail!("got {}", received.signal)
                }
                Event::Wish(_, wisher) => {
                    self.wishers.push(wisher);
                    bail!("the instance was removed while it started");
                }
                event => {
                    if let Some(picked) = pick(event) {
                        return picked;
                    }
                }
            }
        }
    }

    /// Returns when the instance is to go from this machine, with what went wrong in stage-out.
    fn serve(&mut self, instance: &Instance) -> Result<()> {
        let is_step = matches!(self.plan.layout, Layout::Step { .. });
        let mut released = false;
        // Whether to stay up after a failed stage-out, so that the user can try again.
        let mut may_stay = false;
        let mut job = self.plan.job.as_ref().map(|_| JobWatch::default());
        loop {
            let pause = if job.is_some() { JOB_CHECK_INTERVAL } else { Duration::MAX };
            let Ok(event) = self.events.recv_timeout(pause) else {
                if job.as_mut().is_some_and(|job| job.epilog_is_overdue(instance)) {
                    self.leave(instance, Duration::ZERO);
                }
                continue;
            };
            match event {
                Event::Order(Order::Release) => released = true,
                Event::Order(Order::Discard) | Event::Daemon(_, Change::Stopped)
                    if !self.leaving =>
                {
                    return Ok(());
                }
                Event::Daemon(_, Change::Stopped) => return self.await_last_word(),
                Event::Daemon(rank, Change::Lost(reason)) => {
                    tracing::error!(rank, "down: {reason}")
                }
                Event::Hung => {
                    tracing::error!("the daemon does not answer");
                    self.daemons.iter().for_each(Supervisor::restart);
                }
                Event::LauncherGone if !released => self.leave(instance, Duration::ZERO),
                Event::Wish(wish, wisher) => {
                    self.wishers.push(wisher);
                    may_stay = false;
                    match wish {
                        Wish::Discard => return Ok(()),
                        Wish::Leave => self.leave(instance, Duration::ZERO),
                    }
                }
                Event::Signal(received)
                    if is_step && (received.asks_to_end() || received.is_warning()) =>
                {
                    self.save(instance, received.asks_to_end());
                    if released && received.asks_to_end() {
                        self.leave(instance, slurm::step::grace());
                    }
                }
                Event::Signal(received) if released && received.asks_to_end() => {
                    may_stay = job.is_none();
                    self.leave(instance, Duration::ZERO);
                }
                Event::Left(Err(error)) if may_stay => {
                    tracing::error!("{error:#}; staying up until `mayfly down`");
                    self.leaving = false;
                }
                Event::Left(left) => return left,
                _ => {}
            }
        }
    }

    /// The leader has stopped the daemons. If that was this keeper, its verdict follows at once.
    fn await_last_word(&self) -> Result<()> {
        let mut events = std::iter::from_fn(|| self.events.recv_timeout(LAST_WORD_PATIENCE).ok());
        let left =
            events.find_map(|event| if let Event::Left(left) = event { Some(left) } else { None });
        left.unwrap_or(Ok(()))
    }

    /// Starts to stage out what there is so far, if that falls to this machine.
    fn save(&self, instance: &Instance, may_be_killed: bool) {
        if instance.local_nodes().iter().any(|node| node.rank == 0) {
            let (instance, signalled) = (instance.clone(), Instant::now());
            thread::spawn(move || {
                lifecycle::save_meanwhile(&instance);
                if let Some(last_call) = may_be_killed.then(slurm::step::last_call).flatten() {
                    thread::sleep(last_call.saturating_sub(signalled.elapsed()));
                    lifecycle::end_everywhere(&instance);
                }
            });
        }
    }

    /// Starts to leave, once this machine's programs have ended or `grace` has passed.
    fn leave(&mut self, instance: &Instance, grace: Duration) {
        if !std::mem::replace(&mut self.leaving, true) {
            let (instance, sender) = (instance.clone(), self.sender.clone());
            thread::spawn(move || {
                sender.send(Event::Left(lifecycle::leave(&instance, grace))).is_ok()
            });
        }
    }

    fn stop_daemons(&self) {
        let wait = |patience| {
            let since = Instant::now();
            while !self.daemons.iter().all(Supervisor::has_ended) && since.elapsed() < patience {
                thread::sleep(Duration::from_millis(2));
            }
        };
        self.daemons.iter().for_each(Supervisor::ask_to_stop);
        wait(STOP_PATIENCE);
        self.daemons.iter().for_each(Supervisor::kill);
        wait(KILL_PATIENCE);
    }
}
