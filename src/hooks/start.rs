//! The start of a job's instance on one node, with the rights of its user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::comment;
use super::site::Site;
use super::user::User;
use crate::launch::{Launch, Membership};
use crate::network::Reach;
use crate::options::{Access, StartOptions};
use crate::plan::{JobEnd, Layout, Places, Plan};
use crate::signals::{Received, Signals};
use crate::slurm::folders::instance_folder;
use crate::{instance, job_result, lifecycle, storage, units};

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) job_id: u32,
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
            result_file: job_result::place(Path::new(&self.working_directory), self.job_id),
            stage_out_deadline: self.site.stage_out_deadline,
        };
        let started = self.start(user, &end);
        if self.rank == 0 {
            job_result::write_start(&end, started.as_ref().err());
        }
        started
    }

    fn start(&self, user: &User, end: &JobEnd) -> Result<String> {
        let signals = Signals::take_over()?;
        let options = self.options(user).context("the job's --comment is wrong")?;
        let plan = self.plan(&options, end)?;
        let (launch, trouble) = match Launch::start(&plan, self.membership(), &signals) {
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
        let (instance, notice) = (launch.instance.clone(), launch.fuse_notice());
        // From here on the daemon stays until the epilog, whose barrier counts on it.
        launch.release()?;

        let check = &mut || signals.check(Received::asks_to_end);
        lifecycle::join(&instance, trouble, |rank| self.hosts[usize::from(rank)].clone(), check)?;
        // The other prologs end now. If the job is cancelled, their epilogs stop the stage-in.
        if self.rank == 0 {
            let (since, deadline) = (Instant::now(), self.site.stage_in_deadline);
            lifecycle::open_for_all(&instance, &mut || {
                let limit = units::duration(deadline);
                ensure!(
                    since.elapsed() < deadline,
                    "over this site's limit of {limit}; try --dataset"
                );
                check()
            })?;
        }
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
            options.capacity = Some(asked.min(storage::default_capacity(&self.scratch)?));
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
        let plan = Plan::new(&name, options, base, places, (layout, self.hosts.len() as u16))?;
        Ok(Plan { barrier_deadline: self.site.barrier_deadline, job: Some(end.clone()), ..plan })
    }

    fn membership(&self) -> Membership {
        let (ports, suffix) = (self.site.ports_of(self.job_id), &self.site.host_suffix);
        let candidates =
            |host: &String| ports.iter().map(|port| format!("{host}{suffix}:{port}")).collect();
        Membership { secret: self.secret, peers: Some(self.hosts.iter().map(candidates).collect()) }
    }
}
