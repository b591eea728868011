//! The plan of an instance: the user's options with every default and path filled in.
//!
//! All machines of an instance get the same plan. Paths are therefore the same everywhere, and one
//! environment attaches each task of an `srun` to its own node.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::process;
use mayfly_daemon::staging::{InstancePaths, Location};
use mayfly_protocol::layout::SHIM_FILE;
use serde::{Deserialize, Serialize};

use crate::network::Reach;
use crate::options::{Access, MonitoringOptions, StartOptions};
use crate::slurm::folders::state_folder;
use crate::transfers::Transfers;
use crate::{logging, output, shim, storage};

pub(crate) const MEMORY_DEFAULT_BYTES: u64 = 512 << 20;
pub(crate) const DEADLINE_DEFAULT: Duration = Duration::from_secs(20);
pub(crate) const BARRIER_DEADLINE_DEFAULT: Duration = Duration::from_secs(60);
pub(crate) const KEEP_FOR_DEFAULT: Duration = Duration::from_secs(24 * 3600);
/// What a Unix socket's path leaves for the instance folder.
const FOLDER_BYTES_MAX: usize = 90;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) name: String,
    pub(crate) layout: Layout,
    pub(crate) nodes: u16,
    /// Holds the record, the log and the node folders.
    pub(crate) folder: PathBuf,
    /// Holds each node's scratch.
    pub(crate) scratch: PathBuf,
    pub(crate) mount: PathBuf,
    /// Where the shim is written, if programs are to load it.
    pub(crate) shim: Option<PathBuf>,
    pub(crate) access: Access,
    pub(crate) allow_other: bool,
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) memory_bytes: u64,
    pub(crate) copies: u8,
    pub(crate) deadline: Duration,
    /// How long nodes wait for each other, at the start and at the end.
    pub(crate) barrier_deadline: Duration,
    pub(crate) transfers: Transfers,
    /// With absolute paths.
    pub(crate) monitoring: MonitoringOptions,
    pub(crate) began: SystemTime,
    /// Set if the Slurm prolog has made this instance.
    pub(crate) job: Option<JobEnd>,
    #[serde(default)]
    pub(crate) keeping: Keeping,
    /// For a rescue: the kept results that the daemons run on, in the order of their ranks.
    #[serde(default)]
    pub(crate) rescued: Vec<RescuedShare>,
    /// For a rescue: where the job lay, by which the links that it has made are read.
    #[serde(default)]
    pub(crate) rescued_paths: Option<InstancePaths>,
}

/// What becomes of the data if the instance ends before it is saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Keeping {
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

/// Which daemons a keeper runs, and how it is reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// All of them, on loopback.
    Local,
    /// One, as a task of a Slurm step.
    Step { interface: Option<String> },
    /// None: this machine holds a Slurm allocation without being in it.
    Login { job_id: u32 },
    /// One, whose launcher knows the other nodes.
    Member { rank: u16, host: String, reach: Reach, ports: Vec<u16> },
}

/// How an instance from the prolog ends, with nobody watching.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobEnd {
    pub(crate) job_id: u32,
    pub(crate) result_file: PathBuf,
    pub(crate) stage_out_deadline: Duration,
    /// How often the job has been requeued.
    #[serde(default)]
    pub(crate) attempt: u32,
}

/// The folders that an instance gets unless its options say otherwise.
pub(crate) struct Places {
    pub(crate) folder: PathBuf,
    pub(crate) scratch: PathBuf,
    pub(crate) mount: PathBuf,
}

impl Places {
    /// The places of an instance that its user starts. `base` is the working directory.
    pub(crate) fn of_user(name: &str, options: &StartOptions, base: &Path) -> Result<Places> {
        let scratch = match &options.scratch {
            Some(scratch) => storage::resolve(&base.join(scratch)),
            None => storage::default_scratch()?,
        };
        let temporary = storage::temporary_folders().next().unwrap_or_else(|| scratch.clone());
        Ok(Places {
            folder: folder_of(name),
            scratch,
            mount: temporary.join(label(name) + "+mount"),
        })
    }
}

/// How the names of all that belongs to this user's instances begin.
pub(crate) fn label_prefix() -> String {
    format!("mayfly-{}-", nix::unistd::geteuid())
}

fn label(name: &str) -> String {
    label_prefix() + name
}

/// The folder of this user's instance of that name.
pub(crate) fn folder_of(name: &str) -> PathBuf {
    storage::runtime_folder().join(label(name))
}

impl Plan {
    /// Relative paths in `options` start at `base`.
    pub(crate) fn new(
        name: &str,
        options: &StartOptions,
        base: &Path,
        places: Places,
        (layout, nodes): (Layout, u16),
    ) -> Result<Plan> {
        let mount = storage::resolve(&base.join(options.mount.as_ref().unwrap_or(&places.mount)));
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
            *file = output::place(&base.join(&file), &mount)?;
        }
        let mut plan = Plan {
            name: name.to_owned(),
            layout,
            nodes,
            shim: None,
            transfers: Transfers::new(&options.staging, base, &mount)?,
            monitoring,
            began: SystemTime::now(),
            folder: places.folder,
            scratch: places.scratch,
            mount,
            access: options.access,
            allow_other: options.allow_other,
            capacity_bytes: options.capacity,
            memory_bytes: options.memory.unwrap_or(MEMORY_DEFAULT_BYTES),
            copies: options.copies,
            deadline: options.deadline.unwrap_or(DEADLINE_DEFAULT),
            barrier_deadline: BARRIER_DEADLINE_DEFAULT,
            job: None,
            keeping: Keeping {
                keep_for: options.keep_for.unwrap_or(KEEP_FOR_DEFAULT),
                ..Keeping::default()
            },
            rescued: Vec::new(),
            rescued_paths: None,
        };
        plan.check_paths()?;
        plan.shim = plan.place_shim()?;
        Ok(plan)
    }

    fn check_paths(&self) -> Result<()> {
        for (what, path) in [("mount", &self.mount), ("scratch", &self.scratch)] {
            let printable = path.to_str().is_some_and(|text| !text.contains(char::is_control));
            ensure!(printable, "the {what} path {path:?} is not printable UTF-8; choose another");
        }
        ensure!(
            self.folder.as_os_str().len() <= FOLDER_BYTES_MAX,
            "{} is too long a path for sockets; shorten --name or MAYFLY_RUNTIME_DIR",
            self.folder.display()
        );
        for (what, path) in [("scratch", &self.scratch), ("the instance's folder", &self.folder)] {
            ensure!(
                !path.starts_with(&self.mount),
                "the mount {} would hide {what} ({}); choose another --mount",
                self.mount.display(),
                path.display()
            );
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
        if matches!(self.layout, Layout::Local) {
            mounts.extend((1..self.nodes).map(|rank| self.further_mount(rank)));
        }
        let mut private = vec![self.folder.clone()];
        private.extend(self.shim.as_deref().and_then(Path::parent).map(Path::to_owned));
        match &self.job {
            // The hooks make these for the job, and remove them whole.
            Some(job) => private.extend([state_folder(job.job_id), self.scratch.clone()]),
            // Machines may share a disk.
            None => private.extend((0..self.nodes).map(|rank| self.node_scratch(rank))),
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
        let own = label(&self.name) + "+shim";
        let folder = [self.folder.clone(), self.scratch.join(&own)]
            .into_iter()
            .chain(storage::temporary_folders().map(|folder| folder.join(&own)))
            // LD_PRELOAD has no way to quote its separators.
            .filter(|folder| folder.to_str().is_some_and(|text| !text.contains([' ', ':', '$'])))
            .find(|folder| storage::allows_exec(folder))
            .context("every folder for the shim is mounted noexec; name another with --scratch")?;
        Ok(Some(folder.join(SHIM_FILE)))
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

    /// The node folder of a daemon on this machine.
    pub(crate) fn node_folder(&self, rank: u16) -> PathBuf {
        match self.layout {
            Layout::Local => self.folder.join(rank.to_string()),
            _ if self.is_rescue() => self.folder.join(rank.to_string()),
            _ => self.folder.join("node"),
        }
    }

    /// A daemon's own scratch. No two share a folder, even if their machines share a disk.
    pub(crate) fn node_scratch(&self, rank: u16) -> PathBuf {
        self.scratch.join(format!("{}+node{rank}", label(&self.name)))
    }

    /// The mount point of a further daemon on this machine: FUSE cannot share one.
    pub(crate) fn further_mount(&self, rank: u16) -> PathBuf {
        self.folder.with_file_name(format!("{}+mount{rank}", label(&self.name)))
    }
}
