//! The keeper: the one process that owns an instance's share of a machine.
//!
//! It claims the footprint, supervises the daemons, and removes both at the end, but for unsaved
//! results, whatever has become of its launcher. Until the launcher releases it, the end of its [`Order`]s means that the
//! launcher has died and the instance must end.

mod serve;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mayfly_daemon::activity::log;
use mayfly_daemon::control::{Client, unsaved_mark};
use mayfly_daemon::process::{Change, Config, FuseMount, Supervisor, reclaimable_bytes};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::footprint::{self, Footprint};
use crate::instance::Instance;
use crate::kept::room;
use crate::kept::search::Search;
use crate::monitor::metrics;
use crate::network::{self, Reach};
use crate::orders::{Order, Report, WISH_SOCKET, Wish};
use crate::plan::{Layout, Plan, Route};
use crate::signals::{Received, Signals};
use crate::{job_result, job_watch, program, slurm, storage};

/// `srun` passes on a line in one piece only if it is under a kilobyte.
const REASON_CHARS_MAX: usize = 700;
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const KILL_PATIENCE: Duration = Duration::from_secs(20);
const WISH_PATIENCE: Duration = Duration::from_secs(5);
/// In the instance folder: where the keeper hears its daemons ask for the room of kept results.
const ROOM_SOCKET: &str = "room";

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
    launcher: Pid,
    released: bool,
    /// The barrier and the stage-in of a job of the hooks.
    opening: Option<JoinHandle<()>>,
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
    let (daemons, wishers, leaving, released, opening) = Default::default();
    let (plan, launcher) = (*plan, nix::unistd::getppid());
    let mut keeper =
        Keeper { plan, launcher, events, sender, daemons, wishers, leaving, released, opening };
    let started = keeper.start(&mut footprint);
    let served = match &started {
        Ok(instance) => keeper.serve(instance, &mut footprint),
        Err(_) => Ok(()),
    };
    keeper.stop_daemons();
    let is_unsaved = footprint.record.nodes.iter().any(|it| unsaved_mark(&it.scratch).is_some());
    if started.is_ok() && !keeper.released && !is_unsaved {
        let _ = report(&Report::Discarded);
    }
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

fn hear_wishes(listener: UnixListener, folder: PathBuf, sender: Sender<Event>) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = stream.set_read_timeout(Some(WISH_PATIENCE));
            let line =
                BufReader::new(&stream).lines().next().and_then(Result::ok).unwrap_or_default();
            if let Ok(wish) = serde_json::from_str(&line) {
                let _ = sender.send(Event::Wish(wish, stream));
            } else if let Ok(script) = serde_json::from_str(&line) {
                let folder = folder.clone();
                thread::spawn(move || job_watch::note_output(&folder, script));
            }
        }
    });
}

/// Removes this user's kept results when the daemons need their room in `scratch`.
fn hear_requests_for_room(listener: UnixListener, scratch: PathBuf) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let Some(wanted_bytes) = room::read_request(&stream) else { continue };
            room::grant(&stream, (&scratch, wanted_bytes), room::own_results(&scratch), |share| {
                share.remove()?;
                tracing::warn!("removed the kept results of {}, to make room", share.name);
                job_result::write_removal(share, "a later job needed the room");
                Ok(())
            });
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
        Layout::Step { .. } => slurm::environment::this_node(),
        Layout::Local | Layout::Login { .. } => network::host_name(),
    }
}

impl Keeper {
    fn start(&mut self, footprint: &mut Footprint) -> Result<Instance> {
        let plan = self.plan.clone();
        nix::unistd::dup2_stderr(
            File::options().create(true).append(true).open(log::path(&plan.folder))?,
        )?;
        let wishes = UnixListener::bind(plan.folder.join(WISH_SOCKET))?;
        hear_wishes(wishes, plan.folder.clone(), self.sender.clone());
        let (ranks, reach) = self.share()?;
        let rescued = plan.rescued.iter().filter(|share| ranks.contains(&share.rank));
        footprint.adopt(rescued.map(|share| (share.rank, share.scratch.clone())).collect())?;
        footprint::sweep(&Search::new(Some(&plan.scratch)));
        // Under the hooks root answers, for every user's results.
        let room_socket = match &plan.job {
            Some(job) => slurm::folders::room_socket(job.job_id),
            None => plan.folder.join(ROOM_SOCKET),
        };
        if plan.job.is_none() && !plan.is_rescue() {
            hear_requests_for_room(UnixListener::bind(&room_socket)?, plan.scratch.clone());
        }
        let kept_bytes = reclaimable_bytes(&room_socket, WISH_PATIENCE);

        let fuse = if ranks.is_empty() { Ok(false) } else { plan.use_fuse()? };
        let scrapes = plan.monitoring.metrics.filter(|_| !ranks.is_empty());
        let scrapes = scrapes.map(metrics::listen).transpose()?;
        if !plan.is_rescue() {
            footprint.furnish(&ranks, fuse == Ok(true))?;
        }
        let mut listeners = Vec::new();
        for &rank in &ranks {
            let listener = reach.listen(&self.ports(rank))?;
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
                    None => {
                        storage::default_capacity(&plan.scratch, kept_bytes)? / ranks.len() as u64
                    }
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
                // Slurm ends a node's part of a step with its task, which is this process.
                launcher: (!matches!(plan.layout, Layout::Step { .. }) && !plan.is_rescue())
                    .then_some(self.launcher.as_raw()),
                is_rescue: plan.is_rescue(),
                room_socket: room_socket.clone(),
                reclaimable_bytes: kept_bytes,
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
        footprint.tend()?;
        report(&Report::Ready { without_fuse })?;
        Ok(instance)
    }

    /// The ranks that this keeper runs, and where they may listen.
    fn share(&self) -> Result<(Vec<u16>, Reach)> {
        let plan = &self.plan;
        let here = slurm::environment::this_node();
        let ranks = match &plan.layout {
            Layout::Login { .. } => Vec::new(),
            _ if plan.is_rescue() => {
                plan.rescued.iter().filter(|it| it.host == here).map(|it| it.rank).collect()
            }
            Layout::Local => (0..plan.nodes).collect(),
            Layout::Step { .. } => vec![slurm::environment::rank()?],
            Layout::Member { rank, .. } => vec![*rank],
        };
        let reach = match &plan.layout {
            Layout::Step { interface } if plan.nodes > 1 => Reach::through(interface.as_deref())?,
            Layout::Member { reach, .. } => reach.clone(),
            _ => Reach::Loopback,
        };
        Ok((ranks, reach))
    }

    /// The ports that a rank may listen on. Port 0 is any.
    fn ports(&self, rank: u16) -> Vec<u16> {
        match (&self.plan.keeping.route, &self.plan.layout) {
            (Route::Daemon { peers, .. }, _) => vec![peers[usize::from(rank)].1],
            (_, Layout::Member { ports, .. }) => ports.clone(),
            _ => vec![0],
        }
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
                Event::LauncherGone | Event::Order(Order::End(_)) => {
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
        // A stage-in that has been cut short has yet to say so in the job's result.
        let since = Instant::now();
        while self.opening.iter().any(|it| !it.is_finished()) && since.elapsed() < KILL_PATIENCE {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
