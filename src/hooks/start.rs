//! The start of a job's instance on one node, with the rights of its user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_daemon::process::reclaimable_bytes;
use serde::{Deserialize, Serialize};

use super::comment;
use super::site::Site;
use super::user::User;
use crate::launch::{Launch, Membership};
use crate::network::Reach;
use crate::options::{Access, StartOptions};
use crate::orders::Order;
use crate::plan::{JobEnd, Layout, Places, Plan, Route};
use crate::signals::Signals;
use crate::slurm::folders::{instance_folder, room_socket};
use crate::{instance, job_result, storage};

/// What is left of the site's deadline, at the least, for the last try of a stage-out.
const LAST_TRY_MIN: Duration = Duration::from_secs(2);
const ROOM_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) job_id: u32,
    pub(super) attempt: u32,
    pub(super) node_list: String,
    pub(super) comment: Vec<u8>,
    pub(super) working_directory: OsString,
    pub(super) hosts: Vec<String>,
    pub(super) rank: u16,
    pub(super) site: Site,
    pub(super) scratch: PathBuf,
    pub(super) secret: [u8; 32],
}

impl Start {
    pub(super) fn run(&self, user: &User) -> Result<String> {
        let end = JobEnd {
            job_id: self.job_id,
            attempt: self.attempt,
            result_file: job_result::place(Path::new(&self.working_directory), self.job_id),
            stage_out_deadline: self.site.stage_out_deadline,
        };
        if self.rank == 0 {
            job_result::write_start(&end);
        }
        self.start(user, &end).inspect_err(|error| {
            if self.rank == 0 {
                job_result::write_failed_start(&end, error);
            }
        })
    }

    fn start(&self, user: &User, end: &JobEnd) -> Result<String> {
        let signals = Signals::take_over()?;
        let options = self.options(user).context("the job's --comment is wrong")?;
        let plan = self.plan(&options, end)?;
        let (mut launch, trouble) = match Launch::start(&plan, self.membership(), &signals) {
            Ok(launch) => (launch, None),
            // Only a daemon can tell the first node, whose task prints the reason. So try a plain one.
            Err(error) => {
                let plain = StartOptions {
                    mount: None,
                    access: Access::Preload,
                    allow_other: false,
                    staging: Default::default(),
                    ..options
                };
                match Launch::start(&self.plan(&plain, end)?, self.membership(), &signals) {
                    Ok(launch) => (launch, Some(format!("{error:#}"))),
                    Err(_) => return Err(error),
                }
            }
        };
        let notice = launch.fuse_notice();
        let (hosts, stage_in_deadline) = (self.hosts.clone(), self.site.stage_in_deadline);
        launch.open(&Order::Open { hosts, trouble, stage_in_deadline })?;
        // From here on the daemon stays until the epilog, whose barrier counts on it.
        launch.release()?;
        Ok(notice.unwrap_or_default())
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
            let kept_bytes = reclaimable_bytes(&room_socket(self.job_id), ROOM_PATIENCE);
            options.capacity =
                Some(asked.min(storage::default_capacity(&self.scratch, kept_bytes)?));
        }
        Ok(options)
    }

    fn plan(&self, options: &StartOptions, end: &JobEnd) -> Result<Plan> {
        let folder = instance_folder(self.job_id);
        let places =
            Places { mount: folder.with_file_name("mount"), scratch: self.scratch.clone(), folder };
        let reach = match self.hosts.len() {
            1 => Reach::Loopback,
            _ => Reach::through(self.site.interface.as_deref())?,
        };
        let host = self.hosts[usize::from(self.rank)].clone();
        let layout =
            Layout::Member { rank: self.rank, host, reach, ports: self.site.ports_of(self.job_id) };
        let (name, base) = (instance::name_of_job(self.job_id), Path::new(&self.working_directory));
        let mut plan = Plan::new(&name, options, base, places, (layout, self.hosts.len() as u16))?;
        let (node_list, interface) = (self.node_list.clone(), self.site.interface.clone());
        plan.keeping.route = Route::Slurm { node_list, interface };
        plan.keeping.job_id = Some(self.job_id);
        // A copy that gives up by itself says why, and one that is cut off cannot.
        let deadline = self.site.stage_out_deadline;
        plan.transfers.set_patience(deadline.saturating_sub(LAST_TRY_MIN.max(deadline / 10)));
        // Slurm's default, until the batch script shows where its output really goes.
        let output = base.join(format!("slurm-{}.out", self.job_id));
        plan.keeping.output = output.to_str().map(Into::into);
        Ok(Plan { barrier_deadline: self.site.barrier_deadline, job: Some(end.clone()), ..plan })
    }

    fn membership(&self) -> Membership {
        let (ports, suffix) = (self.site.ports_of(self.job_id), &self.site.host_suffix);
        let candidates =
            |host: &String| ports.iter().map(|port| format!("{host}{suffix}:{port}")).collect();
        Membership { secret: self.secret, peers: Some(self.hosts.iter().map(candidates).collect()) }
    }
}
