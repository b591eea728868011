//! The start of a job's instance on one node, with the rights of its user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::agent::launcher::Launch;
use crate::agent::membership::Membership;
use crate::agent::protocol::Order;
use crate::host::network::ListenScope;
use crate::host::signals::Signals;
use crate::host::user::User;
use crate::instance::{DefaultPaths, HookJob, Role, Route, Spec, names};
use crate::slurm::config::Config;
use crate::slurm::job_dirs::instance_dir;
use crate::slurm::job_result::Attempt;
use crate::slurm::site::Site;
use crate::slurm::{comment, queue};
use crate::ui::options::{Access, StartOptions};

/// What is left of the site's deadline, at the least, for the last try of a stage-out.
const LAST_TRY_MIN: Duration = Duration::from_secs(2);
/// Variables of a job that its prolog lacks, each with its field in `squeue`.
const ASKED_VARIABLES: [(&str, &str); 5] = [
    ("SLURM_ARRAY_JOB_ID", "ArrayJobID"),
    ("SLURM_ARRAY_TASK_ID", "ArrayTaskID"),
    ("SLURM_JOB_NAME", "Name"),
    ("SLURM_JOB_ACCOUNT", "Account"),
    ("SLURM_JOB_PARTITION", "Partition"),
];

#[derive(Serialize, Deserialize)]
pub(super) struct JobStart {
    pub(super) job_id: u32,
    pub(super) attempt: u32,
    pub(super) node_list: String,
    pub(super) comment: Vec<u8>,
    pub(super) working_directory: OsString,
    pub(super) hosts: Vec<String>,
    pub(super) rank: u16,
    pub(super) site: Site,
    pub(super) scratch: Vec<PathBuf>,
    pub(super) promised_bytes: u64,
    pub(super) secret: [u8; 32],
}

impl JobStart {
    /// Returns a notice, if there is one, and the capacity that the job has taken.
    pub(super) fn run(&self, user: &User) -> Result<(Option<String>, u64)> {
        let job = HookJob {
            attempt: Attempt::new(self.job_id, self.attempt, Path::new(&self.working_directory)),
            stage_out_deadline: self.site.stage_out_deadline,
        };
        if self.rank == 0 {
            job.attempt.write_start();
        }
        self.start(user, &job).inspect_err(|error| {
            if self.rank == 0 {
                job.attempt.write_failed_start(error);
            }
        })
    }

    fn start(&self, user: &User, job: &HookJob) -> Result<(Option<String>, u64)> {
        let signals = Signals::take_over()?;
        let options = self.options(user).context("the job's --comment is wrong")?;
        let spec = self.spec(&options, job)?;
        let (mut launch, start_error) = match Launch::start(&spec, self.membership(), &signals) {
            Ok(launch) => (launch, None),
            // Only a daemon can tell the first node, whose task prints the reason. So try a plain
            // one.
            Err(error) => {
                let plain = StartOptions {
                    mount: None,
                    access: Access::Preload,
                    allow_other: false,
                    staging: Default::default(),
                    ..options
                };
                match Launch::start(&self.spec(&plain, job)?, self.membership(), &signals) {
                    Ok(launch) => (launch, Some(format!("{error:#}"))),
                    Err(_) => return Err(error),
                }
            }
        };
        let notice = launch.fuse_notice();
        let (hosts, stage_in_deadline) = (self.hosts.clone(), self.site.stage_in_deadline);
        launch.open(&Order::Open { hosts, start_error, stage_in_deadline })?;
        // From here on the daemon stays until the epilog, whose barrier counts on it.
        launch.release()?;
        Ok((notice, spec.capacity_bytes.unwrap_or(self.promised_bytes)))
    }

    fn options(&self, user: &User) -> Result<StartOptions> {
        let known = self.variables(user)?;
        let variables = Vec::from_iter(known.iter().map(|(name, value)| (*name, value.as_str())));
        let mut options = comment::parse(&self.comment, &variables, self.hosts.len() as u16)?;
        self.site.limit(&mut options)?;
        options.capacity = Some(options.capacity.unwrap_or(u64::MAX).min(self.promised_bytes));
        Ok(options)
    }

    /// Those that the comment may use. Slurm is asked only for the ones that it names.
    fn variables(&self, user: &User) -> Result<Vec<(&'static str, String)>> {
        let own = [
            ("SLURM_JOB_ID", Some(self.job_id.to_string())),
            ("SLURM_JOB_NUM_NODES", Some(self.hosts.len().to_string())),
            ("SLURM_RESTART_COUNT", Some(self.attempt.to_string())),
            ("USER", user.name.clone()),
            ("HOME", std::env::var("HOME").ok()),
        ];
        let mut known =
            Vec::from_iter(own.into_iter().filter_map(|(name, value)| Some((name, value?))));
        for (name, field) in ASKED_VARIABLES {
            let value = match String::from_utf8_lossy(&self.comment).contains(name) {
                true => String::from_utf8(queue::field(&self.site.squeue, self.job_id, field)?)?,
                false => String::new(),
            };
            known.extend((!matches!(&*value, "N/A" | "(null)")).then_some((name, value)));
        }
        Ok(known)
    }

    fn spec(&self, options: &StartOptions, job: &HookJob) -> Result<Spec> {
        let dir = instance_dir(self.job_id);
        let defaults =
            DefaultPaths { mount: dir.with_file_name("mount"), scratch: self.scratch.clone(), dir };
        let scope = match self.hosts.len() {
            1 => ListenScope::Loopback,
            _ => ListenScope::through(self.site.interface.as_deref())?,
        };
        let host = self.hosts[usize::from(self.rank)].clone();
        let role =
            Role::Member { rank: self.rank, host, scope, ports: self.site.ports_of(self.job_id) };
        let (name, base) = (names::name_of_job(self.job_id), Path::new(&self.working_directory));
        let mut spec = Spec::new(&name, options, base, defaults, (role, self.hosts.len() as u16))?;
        let (node_list, interface) = (self.node_list.clone(), self.site.interface.clone());
        spec.retention.route = Route::Slurm { node_list, interface };
        spec.retention.job_id = Some(self.job_id);
        spec.source_rate_bytes =
            self.site.source_rate_bytes.map(|all| all.div_ceil(self.hosts.len() as u64));
        // A copy that gives up by itself says why, and one that is cut off cannot.
        let deadline = self.site.stage_out_deadline;
        spec.transfers.set_timeout(deadline.saturating_sub(LAST_TRY_MIN.max(deadline / 10)));
        // Slurm's default, until the batch script shows where its output really goes.
        let output = base.join(format!("slurm-{}.out", self.job_id));
        spec.retention.output = output.to_str().map(Into::into);
        Ok(Spec { barrier_deadline: self.site.barrier_deadline, job: Some(job.clone()), ..spec })
    }

    fn membership(&self) -> Membership {
        let (ports, suffix) = (self.site.ports_of(self.job_id), &self.site.host_suffix);
        let addresses = Config::load()
            .filter(|_| suffix.is_empty())
            .map(|it| it.addresses())
            .unwrap_or_default();
        let candidates = |host: &String| {
            let host = addresses.get(host).unwrap_or(host);
            ports.iter().map(|port| format!("{host}{suffix}:{port}")).collect()
        };
        Membership { secret: self.secret, peers: Some(self.hosts.iter().map(candidates).collect()) }
    }
}
