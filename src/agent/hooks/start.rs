//! The start of a job's instance on one node, with the rights of its user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_daemon::process::reclaimable_bytes;
use serde::{Deserialize, Serialize};

use crate::agent::launcher::Launch;
use crate::agent::membership::Membership;
use crate::agent::protocol::Order;
use crate::host::network::ListenScope;
use crate::host::signals::Signals;
use crate::host::storage;
use crate::host::user::User;
use crate::instance::{DefaultPaths, HookJob, Role, Route, Spec, names};
use crate::slurm::comment;
use crate::slurm::job_dirs::{instance_dir, reclaim_socket};
use crate::slurm::job_result::Attempt;
use crate::slurm::site::Site;
use crate::ui::options::{Access, StartOptions};

/// What is left of the site's deadline, at the least, for the last try of a stage-out.
const LAST_TRY_MIN: Duration = Duration::from_secs(2);
const RECLAIMER_TIMEOUT: Duration = Duration::from_secs(2);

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
    pub(super) secret: [u8; 32],
}

impl JobStart {
    pub(super) fn run(&self, user: &User) -> Result<Option<String>> {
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

    fn start(&self, user: &User, job: &HookJob) -> Result<Option<String>> {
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
        Ok(notice)
    }

    fn options(&self, user: &User) -> Result<StartOptions> {
        let (job_id, home) = (self.job_id.to_string(), std::env::var("HOME").ok());
        let known = [
            ("SLURM_JOB_ID", Some(&job_id)),
            ("USER", user.name.as_ref()),
            ("HOME", home.as_ref()),
        ];
        let variables: Vec<_> =
            known.iter().filter_map(|(name, value)| Some((*name, (*value)?.as_str()))).collect();
        let mut options = comment::parse(&self.comment, &variables, self.hosts.len() as u16)?;
        self.site.limit(&mut options)?;
        if let (Some(asked), None) = (options.capacity, self.site.capacity_bytes) {
            let kept_on =
                |device| reclaimable_bytes(&reclaim_socket(self.job_id), device, RECLAIMER_TIMEOUT);
            let kept_bytes: Vec<_> = (0..self.scratch.len()).map(kept_on).collect();
            options.capacity =
                Some(asked.min(storage::default_capacity(&self.scratch, &kept_bytes)?));
        }
        Ok(options)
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
        let candidates =
            |host: &String| ports.iter().map(|port| format!("{host}{suffix}:{port}")).collect();
        Membership { secret: self.secret, peers: Some(self.hosts.iter().map(candidates).collect()) }
    }
}
