//! What the hooks have done with the rights of the job's user.
//!
//! Root starts this binary again, which becomes the user before it reads a word of the comment or
//! touches a path. Its exit status and its output are all that root takes back.

use std::ffi::{CString, OsString};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{NodeState, NodeStatus, Note, Request};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

use super::site::Site;
use super::{comment, job, result};
use crate::instance::Instance;
use crate::keeper::Wish;
use crate::launch::{Launch, Membership};
use crate::network::Reach;
use crate::options::{Access, StartOptions};
use crate::plan::{JobEnd, Layout, Places, Plan};
use crate::program::{self, status};
use crate::signals::{Received, Signals};
use crate::{footprint, lifecycle, units};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ANSWER_BYTES_MAX: u64 = 1 << 20;
/// How long a keeper that would not leave gets to drop everything.
pub(super) const DISCARD_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
    /// Needed to find the user's other groups.
    pub(super) name: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// Starts this node's daemon, and on the first node stages in. Answers with a notice, if any.
    Start(Box<Start>),
    /// Succeeds if the job's instance is known to be of no more use.
    AskIfOver { job_id: u32 },
    /// Has the keeper leave, or with no `patience` discard, and empties the `folders`. Answers with
    /// what stage-out has missed.
    End { job_id: Option<u32>, folders: Vec<PathBuf>, patience: Option<Duration> },
}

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

impl Errand {
    /// Runs the errand as `user`, and returns its answer. It is killed after `patience`.
    pub(super) fn run_as(&self, user: &User, patience: Duration) -> Result<String> {
        let mut command = program::myself("slurm");
        command.arg("errand").env_clear().env("PATH", PATH).current_dir("/");
        if let Ok(Some(entry)) = unistd::User::from_uid(Uid::from_raw(user.uid)) {
            command.env("HOME", entry.dir);
        }
        let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = pipes.spawn().context("cannot start a process for the user")?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        input.write_all(&serde_json::to_vec(&(user, self))?)?;
        drop(input);

        let (sender, answers) = channel();
        std::thread::spawn(move || {
            let mut answer = Vec::new();
            let _ = output.take(ANSWER_BYTES_MAX).read_to_end(&mut answer);
            sender.send(String::from_utf8_lossy(&answer).trim().to_owned())
        });
        let Ok(answer) = answers.recv_timeout(patience) else {
            // It may be stuck on a file system for good, so it is not waited for.
            child.kill()?;
            bail!("there was no result after {}", units::duration(patience));
        };
        let ended = child.wait()?;
        ensure!(ended.success() || !answer.is_empty(), "the user's process ended with {ended}");
        if ended.success() { Ok(answer) } else { bail!(answer) }
    }
}

/// The other end of [`Errand::run_as`].
pub(super) fn serve() -> Result<u8> {
    let (user, errand): (User, Errand) = serde_json::from_reader(io::stdin())?;
    let answer = user.assume().and_then(|()| match errand {
        Errand::Start(start) => start.run(&user),
        Errand::AskIfOver { job_id } => ask_if_over(job_id),
        Errand::End { job_id, folders, patience } => end(job_id, &folders, patience),
    });
    let exit_status = if answer.is_ok() { status::SUCCESS } else { status::FAILURE };
    program::print(answer.unwrap_or_else(|error| format!("{error:#}")))?;
    Ok(exit_status)
}

impl User {
    /// Becomes this user, for good.
    fn assume(&self) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        match &self.name {
            Some(name) => unistd::initgroups(&CString::new(name.as_str())?, gid),
            None => unistd::setgroups(&[gid]),
        }
        .and_then(|()| unistd::setresgid(gid, gid, gid))
        .and_then(|()| unistd::setresuid(uid, uid, uid))
        .with_context(|| format!("cannot become user {uid}; slurmd must run as root"))
    }
}

impl Start {
    fn run(&self, user: &User) -> Result<String> {
        let end = JobEnd {
            job_id: self.job_id,
            result_file: result::place(Path::new(&self.working_directory), self.job_id),
            stage_out_deadline: self.site.stage_out_deadline,
        };
        let started = self.start(user, &end);
        if self.rank == 0 {
            result::write_start(&end, started.as_ref().err());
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
            options.capacity = Some(asked.min(crate::storage::default_capacity(&self.scratch)?));
        }
        Ok(options)
    }

    fn plan(&self, options: &StartOptions, end: &JobEnd) -> Result<Plan> {
        let folder = job::instance_folder(self.job_id);
        let places =
            Places { mount: folder.with_file_name("mount"), scratch: self.scratch.clone(), folder };
        let reach = match self.hosts.len() {
            1 => Reach::Loopback,
            _ => Reach::through(self.site.interface.as_deref())?,
        };
        let host = self.hosts[usize::from(self.rank)].clone();
        let layout =
            Layout::Member { rank: self.rank, host, reach, ports: self.site.ports_of(self.job_id) };
        let (name, base) = (format!("job-{}", self.job_id), Path::new(&self.working_directory));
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

fn ask_if_over(job_id: u32) -> Result<String> {
    let instance = Instance::at(&job::instance_folder(job_id))?.filter(Instance::is_kept);
    if let Some(instance) = instance.filter(|instance| instance.note(Note::Over).is_none()) {
        let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
        let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
        ensure!(nodes.len() > 1 && up <= 1, "its other nodes are still there");
    }
    Ok(String::new())
}

fn end(job_id: Option<u32>, folders: &[PathBuf], patience: Option<Duration>) -> Result<String> {
    let mut answer = String::new();
    // The user may have taken their own rights away.
    for folder in folders {
        let _ = std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o711));
    }
    let folder = job_id.map(job::instance_folder);
    if let Some(instance) = folder.and_then(|folder| Instance::at(&folder).ok().flatten()) {
        if !instance.is_kept() {
            result::write_loss(&instance, "the daemons were killed before stage-out");
        }
        if let Some(patience) = patience {
            let left = instance.end_here(Wish::Leave, patience);
            answer = left.unwrap_or_else(|error| format!("stage-out was given up: {error:#}"));
        }
        instance.end_here(Wish::Discard, DISCARD_PATIENCE)?;
    }
    for folder in folders {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            std::fs::remove_file(entry.path())
                .or_else(|_| footprint::remove_tree(&entry.path()))?;
        }
    }
    Ok(answer)
}
