//! The serving process: puts the node, its fronts and its control socket together, and runs them.
//!
//! It exits with 0 only when it was told to stop. Signals that ask a job to end are ignored: Slurm
//! sends them to every process, just when the daemons are needed for stage-out.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_base::clock::{LogicalClock, now_ns};
use mayfly_base::{ThreadPool, disk_wait, process_table};
use mayfly_cluster::ClusterMap;
use mayfly_protocol::Rank;
use mayfly_rpc::transport::{Tcp, TcpSettings};
use mayfly_storage::device::{Device, LocalDevice};
use mayfly_storage::metadata::MetadataStore;
use nix::sys::prctl::set_thp_disable;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::devices::all_devices;
use super::home;
use super::lifeline::{Config, Greeting, PULSE_INTERVAL, RELEASED_MARK, SCRATCH_MARK};
use super::reclaim::KeptResults;
use crate::activity::Recorder;
use crate::control::{self, BypassWatch, Control, Site};
use crate::node::{Node, Settings};
use crate::{client, fuse};

const OPEN_BACKING_FILES: usize = 128;
/// With more, the deciding thread is the limit.
const DEFAULT_THREADS_MAX: usize = 16;
/// A disk's threads mostly wait, and it needs a queue to reach its rate.
const DISK_THREADS_MIN: usize = 8;
/// How long a daemon that ends with results in its scratch tries to commit the last writes.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(2);
const IGNORED_SIGNALS: [Signal; 5] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

/// Runs the daemon that a [`Supervisor`](super::Supervisor) has started this process for.
pub fn serve() -> Result<()> {
    abort_on_panic();

    // For its heap and stacks, they would make an idle daemon several times its size.
    _ = set_thp_disable(true);
    SigSet::from_iter(IGNORED_SIGNALS).thread_set_mask()?;
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max)?;

    let (listener, lifeline) = take_inheritance()?;
    let mut line = String::new();
    let mut reader = BufReader::new(&lifeline);
    reader.read_line(&mut line)?;
    let config: Config = serde_json::from_str(&line).context("not started by a supervisor")?;
    if !reader.buffer().is_empty() {
        // The order to stop has come already.
        return Ok(());
    }

    // Held until the process ends. Others take it only for an instant, to look.
    let mark = File::open(config.scratch.join(SCRATCH_MARK)).context("the scratch is gone")?;
    let _ = mark.lock();
    std::mem::forget(mark);

    // The daemons of one machine share a log. The highest level keeps the rank at every setting.
    let _span = tracing::error_span!("node", rank = config.rank).entered();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build_local(Default::default())?;
    let ended = runtime.block_on(run(&config, listener, lifeline));
    // Dropping it would wait for threads that may be stuck on a source or a destination.
    std::mem::forget(runtime);
    ended
}

/// A task that died alone would leave its callers waiting. A daemon that dies is restarted.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Moves the two sockets off the standard descriptors, where a child would inherit them.
fn take_inheritance() -> io::Result<(TcpListener, UnixStream)> {
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    let lifeline = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    nix::unistd::dup2_stdin(&null)?;
    nix::unistd::dup2_stdout(&null)?;
    Ok((listener.into(), lifeline.into()))
}

async fn run(config: &Config, listener: TcpListener, mut lifeline: UnixStream) -> Result<()> {
    let started = start(config, listener);
    let greeting = match &started {
        Ok(serving) => Greeting::Ready { without_fuse: serving.without_fuse.clone() },
        Err(error) => Greeting::Failed(format!("{error:#}")),
    };
    writeln!(lifeline, "{}", serde_json::to_string(&greeting)?)?;
    let Serving { node, control, mount, .. } = started?;
    tracing::info!(pid = std::process::id(), "serving");

    lifeline.set_nonblocking(true)?;
    vouch_while_held_up(config, &node, lifeline.try_clone()?)?;
    let mut lifeline = tokio::net::UnixStream::from_std(lifeline)?;
    let (orders, pulses) = lifeline.split();
    tokio::select! {
        () = await_dismissal(config, orders) => {}
        () = control.told_to_stop() => {}
        () = pulse(config, &node, pulses) => bail!("{} is gone", config.scratch.display()),
    }
    if control::unsaved_mark(&config.scratch).is_some() {
        let _ = tokio::time::timeout(COMMIT_TIMEOUT, node.vfs.writer.commit_all()).await;
    }
    node.close();
    drop(mount);
    Ok(())
}

/// Returns when the supervisor says to stop, or is gone and nobody else could end this daemon.
async fn await_dismissal(config: &Config, mut orders: impl AsyncRead + Unpin) {
    let start_time =
        |pid| process_table::start_time(pid).filter(|_| !process_table::is_zombie(pid));
    let launcher = config.launcher.map(|pid| (pid, start_time(pid)));
    let (Err(_), Some((pid, started))) = (orders.read_u8().await, launcher) else { return };
    tracing::warn!("the keeper has been killed");
    let is_attended = || {
        config.node_dir.join(RELEASED_MARK).exists()
            || config.node_dir.exists() && started.is_some() && start_time(pid) == started
    };
    while is_attended() && control::unsaved_mark(&config.scratch).is_some() {
        tokio::time::sleep(PULSE_INTERVAL).await;
    }
}

struct Serving {
    node: Node,
    control: Rc<Control>,
    mount: Option<fuse::Mount>,
    without_fuse: Option<String>,
}

fn start(config: &Config, listener: TcpListener) -> Result<Serving> {
    let (scratch, node_dir) = (&config.scratch, &config.node_dir);
    // An empty store would pass for a job that has written nothing.
    ensure!(
        !config.is_rescue || MetadataStore::exists(scratch),
        "the journal in {} is gone",
        scratch.display()
    );
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = config.threads.map_or(cores.min(DEFAULT_THREADS_MAX), usize::from);
    config.source_rate_bytes.into_iter().for_each(mayfly_staging::limit_source_rate);
    let network = TcpSettings {
        peers: config.peers.clone(),
        secret: config.secret,
        threads,
        encrypts_lanes: config.encrypts_data,
        deadline: config.deadline,
    };
    let dirs = all_devices(scratch);
    let home = dirs.iter().position(|dir| dir == scratch).context("its devices are mixed up")?;
    let open = |dir: &Path| {
        LocalDevice::open(dir, threads.max(DISK_THREADS_MIN))
            .map(|it| Rc::new(it) as Rc<dyn Device>)
    };
    let node = Node::start(Settings {
        rank: Rank(config.rank),
        map: ClusterMap::first(u16::try_from(config.peers.len())?, config.copies),
        addresses: config.peers[usize::from(config.rank)].clone(),
        secret: config.secret,
        node_dir: node_dir.clone(),
        paths: config.paths.clone(),
        capacity_bytes: config.capacity_bytes,
        memory_bytes: config.memory_bytes,
        open_files: OPEN_BACKING_FILES,
        deadline: config.deadline,
        is_rescue: config.is_rescue,
        clock: LogicalClock::starting_at(now_ns() as u64),
        devices: dirs.iter().map(|dir| open(dir)).collect::<io::Result<_>>()?,
        home,
        standby: home::choose_standby(scratch, &dirs[home + 1..]),
        transport: Rc::new(Tcp::new(listener, network)?),
        workers: ThreadPool::new("mayfly-work", threads)?,
    })?;
    let Node { router, dependencies, vfs, .. } = &node;
    home::leave_when_it_fails(&node, scratch);
    for (index, drive) in dependencies.chunks.drives.all.iter().enumerate() {
        let bytes = config.reclaimable_bytes.get(index).copied().unwrap_or(0);
        let (socket, timeout) = (config.reclaim_socket.clone(), config.deadline);
        drive.set_reclaimer(KeptResults::new((socket, index), bytes, timeout));
    }

    let recorder = Rc::new(Recorder::new(vfs));
    let recovered = {
        let router = router.clone();
        async move { router.opened().await }
    };
    client::serve(vfs, dependencies, &recorder, node_dir, recovered)
        .context("cannot listen for programs")?;
    let mount_point = match &config.fuse {
        Some(wanted) => {
            fuse::withdraw(&wanted.path, node_dir);
            Some(&wanted.path)
        }
        None => config.paths.mounts.first().filter(|_| !config.is_rescue),
    };
    let bypass = mount_point.and_then(|path| BypassWatch::begin(path, node_dir));
    let site = Site {
        host: config.host.clone(),
        scratch: scratch.clone(),
        node_dir: node_dir.clone(),
        bypass,
    };
    let control = Control::start(&node, &recorder, site);
    control::listen(control.clone(), node_dir).context("cannot listen for the mayfly command")?;

    let (mut mount, mut without_fuse) = (None, None);
    if let Some(wanted) = &config.fuse {
        match fuse::mount(vfs, dependencies, &recorder, node_dir, &wanted.path, wanted.allow_other)
        {
            Ok(mounted) => mount = Some(mounted),
            Err(error) if wanted.required => return Err(error),
            Err(error) => without_fuse = Some(format!("{error:#}")),
        }
    }
    Ok(Serving { node, control, mount, without_fuse })
}

/// Starts a thread that keeps clients and the supervisor waiting while the disk holds this one up.
fn vouch_while_held_up(config: &Config, node: &Node, mut lifeline: UnixStream) -> io::Result<()> {
    let (shared, interval) =
        (node.vfs.shared_cache().clone(), PULSE_INTERVAL.min(config.deadline / 4));
    let vouch = move || {
        loop {
            std::thread::sleep(interval);
            if disk_wait::is_under_way() {
                shared.doorbell.pulse.fetch_add(1, SeqCst);
                _ = lifeline.write(b".");
            }
        }
    };
    std::thread::Builder::new().name("mayfly-pulse".into()).spawn(vouch).map(drop)
}

/// The deciding thread's one timer while it is idle. Returns once the scratch is lost.
async fn pulse(config: &Config, node: &Node, mut lifeline: impl AsyncWrite + Unpin) {
    let (metadata, mark) = (&node.dependencies.metadata, config.scratch.join(SCRATCH_MARK));
    let look = || {
        let mark = mark.clone();
        Box::pin(metadata.on_device(move || File::open(mark).map(drop)))
    };
    let mut looked = look();
    loop {
        if config.fuse.is_some() {
            // If the supervisor is gone, reading the lifeline tells.
            let _ = lifeline.write_u8(b'.').await;
        }
        let next = tokio::time::Instant::now() + PULSE_INTERVAL;
        match tokio::time::timeout_at(next, &mut looked).await {
            Err(_) => continue,
            Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => return,
            Ok(Err(_)) => metadata.probe(),
            Ok(Ok(())) => home::check(node, &config.scratch),
        }
        looked = look();
        tokio::time::sleep_until(next).await;
    }
}
