//! The spec of an instance: the user's options with every default and path filled in.
//!
//! All machines of an instance get the same spec. Paths are therefore the same everywhere, and one
//! environment attaches each task of an `srun` to its own node.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::process;
use mayfly_protocol::layout::SHIM_FILE;
use mayfly_staging::{InstancePaths, Location};
use serde::{Deserialize, Serialize};

use super::names;
use super::role::Role;
use super::shared_mount::SharedMount;
use super::transfers::Transfers;
use crate::host::{files, shim, storage};
use crate::slurm::environment;
use crate::slurm::job_dirs::state_dir;
use crate::slurm::job_result::Attempt;
use crate::ui::logging;
use crate::ui::options::{
    Access, BARRIER_DEADLINE_DEFAULT, DEADLINE_DEFAULT, Encrypt, KEEP_FOR_DEFAULT, LaunchOptions,
    MEMORY_DEFAULT_BYTES, MonitoringOptions, StartOptions,
};

/// What a Unix socket's path leaves for the instance directory.
const DIR_BYTES_MAX: usize = 90;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(crate) nodes: u16,
    /// Holds the record, the log and the node directories.
    pub(crate) dir: PathBuf,
    /// Holds each node's scratch.
    pub(crate) scratch: PathBuf,
    /// On each further device, what holds the nodes' directories for file data.
    pub(crate) further_scratch: Vec<PathBuf>,
    pub(crate) mount: PathBuf,
    pub(crate) shared_mount: SharedMount,
    /// Where the shim is written, if programs are to load it.
    pub(crate) shim: Option<PathBuf>,
    pub(crate) access: Access,
    pub(crate) allow_other: bool,
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) memory_bytes: u64,
    pub(crate) copies: u8,
    pub(crate) threads: Option<u16>,
    /// What each node may read from folders in a second.
    pub(crate) source_rate_bytes: Option<u64>,
    pub(crate) encrypt: Encrypt,
    pub(crate) deadline: Duration,
    /// How long nodes wait for each other, at the start and at the end.
    pub(crate) barrier_deadline: Duration,
    pub(crate) transfers: Transfers,
    /// With absolute paths.
    pub(crate) monitoring: MonitoringOptions,
    pub(crate) began: SystemTime,
    /// Set if the Slurm prolog has made this instance.
    pub(crate) job: Option<HookJob>,
    pub(crate) retention: Retention,
    /// For a rescue: the kept results that the daemons run on, in the order of their ranks.
    pub(crate) rescued: Vec<RescuedShare>,
    /// For a rescue: where the job lay, by which the links that it has made are read.
    pub(crate) rescued_paths: Option<InstancePaths>,
}

/// What becomes of the data if the instance ends before it is saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Retention {
    pub(crate) keep_for: Duration,
    pub(crate) route: Route,
    pub(crate) job_id: Option<u32>,
    /// The Slurm job's output, as far as the launcher knows it.
    pub(crate) output: Option<PathBuf>,
}

/// How an instance was started, which is how a rescue reaches its nodes. Kept results store this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Route {
    #[default]
    Local,
    Slurm {
        node_list: String,
        interface: Option<String>,
    },
    Daemon {
        peers: Vec<(String, u16)>,
        interface: Option<String>,
        secret_file: OsString,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RescuedShare {
    pub(crate) rank: u16,
    pub(crate) host: String,
    pub(crate) scratch: PathBuf,
}

/// The Slurm job of an instance that the prolog has started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HookJob {
    pub(crate) attempt: Attempt,
    pub(crate) stage_out_deadline: Duration,
}

/// The directories that an instance gets unless its options say otherwise.
pub(crate) struct DefaultPaths {
    pub(crate) dir: PathBuf,
    /// At least one.
    pub(crate) scratch: Vec<PathBuf>,
    pub(crate) mount: PathBuf,
}

impl DefaultPaths {
    /// The places of an instance that its user starts. `base` is the working directory.
    pub(crate) fn of_user(name: &str, options: &StartOptions, base: &Path) -> Result<DefaultPaths> {
        let scratch = match &options.scratch[..] {
            [] => vec![storage::default_scratch()?],
            named => named.iter().map(|scratch| storage::resolve(&base.join(scratch))).collect(),
        };
        let temporary = storage::temporary_dirs().next().unwrap_or_else(|| scratch[0].clone());
        Ok(DefaultPaths {
            dir: names::dir_of(name),
            scratch,
            mount: temporary.join(names::label(name) + "+mount"),
        })
    }
}

impl Spec {
    /// Relative paths in `options` start at `base`.
    pub(crate) fn new(
        name: &str,
        options: &StartOptions,
        base: &Path,
        defaults: DefaultPaths,
        (role, nodes): (Role, u16),
    ) -> Result<Spec> {
        let mount = storage::resolve(&base.join(options.mount.as_ref().unwrap_or(&defaults.mount)));
        ensure!(
            u16::from(options.copies) <= nodes,
            "--copies {} needs as many nodes, and there is only {nodes}",
            options.copies
        );
        ensure!(
            !(options.allow_other && options.access == Access::Preload),
            "--allow-other needs FUSE, since the shim serves only you; leave out --access preload"
        );
        logging::level()?;
        let mut monitoring = options.monitoring.clone();
        for file in monitoring.report.iter_mut().chain(&mut monitoring.log) {
            *file = files::place(&base.join(&file), &mount)?;
        }
        let mut spec = Spec {
            name: name.to_owned(),
            role,
            nodes,
            shim: None,
            transfers: Transfers::new(&options.staging, base, &mount)?,
            monitoring,
            began: SystemTime::now(),
            dir: defaults.dir,
            scratch: defaults.scratch[0].clone(),
            further_scratch: defaults.scratch[1..].to_vec(),
            shared_mount: SharedMount::survey(&mount, options.mount.is_none()),
            mount,
            access: options.access,
            allow_other: options.allow_other,
            capacity_bytes: options.capacity,
            memory_bytes: options.memory.unwrap_or(MEMORY_DEFAULT_BYTES),
            copies: options.copies,
            threads: options.threads,
            source_rate_bytes: None,
            encrypt: options.encrypt.unwrap_or_default(),
            deadline: options.deadline.unwrap_or(DEADLINE_DEFAULT),
            barrier_deadline: BARRIER_DEADLINE_DEFAULT,
            job: None,
            retention: Retention {
                keep_for: options.keep_for.unwrap_or(KEEP_FOR_DEFAULT),
                ..Retention::default()
            },
            rescued: Vec::new(),
            rescued_paths: None,
        };
        spec.check_paths()?;
        spec.shim = spec.place_shim()?;
        spec.check_in_place()?;
        Ok(spec)
    }

    /// For `run` and `up`: on this machine, or on every node of the surrounding Slurm job.
    pub(crate) fn for_user(name: &str, options: &LaunchOptions) -> Result<Spec> {
        let base = storage::working_directory()?;
        let defaults = DefaultPaths::of_user(name, &options.start, &base)?;
        let mut spec = Spec::new(name, &options.start, &base, defaults, Role::for_user(options)?)?;
        if let Some((job_id, node_list)) = environment::job_id().zip(environment::node_list()) {
            spec.retention.job_id = Some(job_id);
            spec.retention.route = Route::Slurm { node_list, interface: options.interface.clone() };
            spec.retention.output = crate::host::process::stderr_path("self");
        }
        Ok(spec)
    }

    /// One for each device.
    pub(crate) fn scratches(&self) -> Vec<PathBuf> {
        [self.scratch.clone()].into_iter().chain(self.further_scratch.iter().cloned()).collect()
    }

    fn check_paths(&self) -> Result<()> {
        let all = self.scratches();
        for (index, path) in all.iter().enumerate() {
            ensure!(!all[..index].contains(path), "{} is named twice as scratch", path.display());
        }
        let scratches = || all.iter().map(|path| ("scratch", path));
        for (what, path) in scratches().chain([("mount", &self.mount)]) {
            let printable = path.to_str().is_some_and(|text| !text.contains(char::is_control));
            ensure!(printable, "the {what} path {path:?} is not printable UTF-8; choose another");
        }
        ensure!(
            self.dir.as_os_str().len() <= DIR_BYTES_MAX,
            "{} is too long a path for sockets; shorten --name or MAYFLY_RUNTIME_DIR",
            self.dir.display()
        );
        for (what, path) in scratches().chain([("the instance's folder", &self.dir)]) {
            ensure!(
                !path.starts_with(&self.mount),
                "the mount {} would hide {what} ({}); choose another --mount",
                self.mount.display(),
                path.display()
            );
        }
        Ok(())
    }

    fn check_in_place(&self) -> Result<()> {
        for real in self.transfers.in_place() {
            let shown = real.display();
            ensure!(
                self.shim.is_some(),
                "only the shim can serve {shown} in place; leave out --access fuse, or give a PATH after it"
            );
            let own = [
                ("the mount", "--mount", &self.mount),
                ("the instance's folder", "MAYFLY_RUNTIME_DIR", &self.dir),
            ];
            let scratches = self.scratches();
            let scratches = scratches.iter().map(|path| ("scratch", "--scratch", path));
            let shim = self.shim.iter().map(|path| ("the shim", "--scratch", path));
            for (what, option, path) in own.into_iter().chain(scratches).chain(shim) {
                ensure!(
                    !path.starts_with(real),
                    "{shown} cannot be served in place, since {what} ({}) lies in it; move that with {option}",
                    path.display()
                );
            }
        }
        Ok(())
    }

    /// Refuses transfers that could not work, and reports or logs that would go with the instance.
    pub(crate) fn check_transfers(&self) -> Result<()> {
        let paths = self.instance_paths();
        for file in self.monitoring.report.iter().chain(&self.monitoring.log) {
            paths.check_outside(&Location::Path(file.into()))?;
        }
        self.transfers.check(&paths)
    }

    /// Where the instance lies on this machine, and what its paths stand for outside.
    pub(crate) fn instance_paths(&self) -> InstancePaths {
        if let Some(paths) = &self.rescued_paths {
            return paths.clone();
        }
        let mut mounts = vec![self.mount.clone()];
        if matches!(self.role, Role::Local) {
            mounts.extend((1..self.nodes).map(|rank| self.extra_mount(rank)));
        }
        let mut private = vec![self.dir.clone()];
        private.extend(self.shim.as_deref().and_then(Path::parent).map(Path::to_owned));
        match &self.job {
            // The hooks make these for the job, and remove them whole.
            Some(job) => {
                private.extend(self.scratches().into_iter().chain([state_dir(job.attempt.job_id)]))
            }
            // Machines may share a disk.
            None => {
                for scratch in (0..self.nodes).map(|rank| self.node_scratch(rank)) {
                    private.extend(process::further_devices(&scratch));
                    private.push(scratch);
                }
            }
        }
        let (exports, datasets) = (self.transfers.exports(), self.transfers.datasets());
        InstancePaths { mounts, private, exports, datasets }
    }

    /// Finds a place from which the loader accepts the shim.
    fn place_shim(&self) -> Result<Option<PathBuf>> {
        match self.access {
            Access::Fuse => return Ok(None),
            Access::Auto if shim::LIBRARY.is_empty() => return Ok(None),
            _ if shim::LIBRARY.is_empty() => {
                bail!("there is no shim for this processor; use --access fuse")
            }
            _ => {}
        }
        let own = names::label(&self.name) + "+shim";
        let dir = [self.dir.clone(), self.scratch.join(&own)]
            .into_iter()
            .chain(storage::temporary_dirs().map(|dir| dir.join(&own)))
            // LD_PRELOAD has no way to quote its separators.
            .filter(|dir| dir.to_str().is_some_and(|text| !text.contains([' ', ':', '$'])))
            .find(|dir| storage::allows_exec(dir))
            .context("every folder for the shim is mounted noexec; name another with --scratch")?;
        Ok(Some(dir.join(SHIM_FILE)))
    }

    /// Whether this machine's daemons are to mount FUSE: `Ok(Err(why))` if they do without.
    pub(crate) fn use_fuse(&self) -> Result<Result<bool, String>> {
        if self.access == Access::Preload {
            return Ok(Ok(false));
        }
        match process::fuse_available() {
            Ok(()) => Ok(Ok(true)),
            Err(why) if self.needs_fuse() => {
                bail!("cannot mount FUSE: {why}; --access preload works without it")
            }
            Err(why) => Ok(Err(why)),
        }
    }

    pub(crate) fn needs_fuse(&self) -> bool {
        self.access != Access::Auto || self.allow_other || self.shim.is_none()
    }

    pub(crate) fn is_rescue(&self) -> bool {
        !self.rescued.is_empty()
    }

    pub(crate) fn age(&self) -> Duration {
        self.began.elapsed().unwrap_or_default()
    }

    /// The node directory of a daemon on this machine.
    pub(crate) fn node_dir(&self, rank: u16) -> PathBuf {
        match self.role {
            Role::Local => self.dir.join(rank.to_string()),
            _ if self.is_rescue() => self.dir.join(rank.to_string()),
            _ => self.dir.join("node"),
        }
    }

    /// A daemon's own scratch. No two share a directory, even if their machines share a disk.
    pub(crate) fn node_scratch(&self, rank: u16) -> PathBuf {
        self.scratch.join(format!("{}+node{rank}", names::label(&self.name)))
    }

    /// The mount point of a further daemon on this machine: FUSE cannot share one.
    pub(super) fn extra_mount(&self, rank: u16) -> PathBuf {
        self.dir.with_file_name(format!("{}+mount{rank}", names::label(&self.name)))
    }
}
