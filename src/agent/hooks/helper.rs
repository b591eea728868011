//! The helper process, through which the hooks act with the rights of the job's user.
//!
//! Root starts this binary again, which becomes the user before it reads a word of the comment or
//! touches a path. Its answer, in JSON, is all that root takes back.

use mayfly_staging::Options;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::unistd;
use nix::unistd::Uid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::to_value;

use super::end::STOP_TIMEOUT;
use super::start::JobStart;
use super::{cgroup, end};
use crate::host::user::User;
use crate::host::{process, system_log};
use crate::instance::kept::Search;
use crate::instance::{Entry, inventory};
use crate::slurm::job_dirs::job_ids;
use crate::slurm::job_state::Job;
use crate::ui::{output, units};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ANSWER_BYTES_MAX: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum HelperRequest {
    /// Starts this node's daemon. Answers as [`JobStart::run`] does.
    Start(Box<JobStart>),
    /// Answers with a [`Liveness`](end::Liveness).
    AskIfOver { job_id: u32 },
    /// Has the keeper leave, or with no `timeout` stop at once, and empties the user's directory
    /// under `/run`. Answers with what stage-out has missed.
    End { job_id: u32, timeout: Option<Duration> },
    /// Empties the user's directory in scratch, but for unsaved results unless `removal` gives a
    /// reason. Answers with the bytes of those that stay, if any do.
    Clear { dir: PathBuf, removal: Option<String> },
    /// Answers with the user's lines of `mayfly list`.
    List(Search),
}

impl HelperRequest {
    /// Runs the request as `user`, and returns its answer. It is killed after `timeout`.
    pub(super) fn run_as<Answer: DeserializeOwned>(
        &self,
        user: &User,
        timeout: Duration,
    ) -> Result<Answer> {
        let mut command = process::myself("slurm");
        command.arg("helper").env_clear().env("PATH", PATH).current_dir("/");
        let is_passed_on = |name: &OsStr| {
            name == "SLURM_CONF" || name.to_str().is_some_and(Options::is_proxy_variable)
        };
        command.envs(std::env::vars_os().filter(|(name, _)| is_passed_on(name)));
        if let Ok(Some(entry)) = unistd::User::from_uid(Uid::from_raw(user.uid)) {
            command.env("HOME", entry.dir);
        }
        let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = pipes.spawn().context("cannot start a process for the user")?;
        if let HelperRequest::Start(start) = self
            && let Err(error) = cgroup::admit(start.job_id, child.id())
        {
            system_log::write(&format!("job {} stays in slurmd's cgroup: {error:#}", start.job_id));
        }
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        input.write_all(&serde_json::to_vec(&(user, self))?)?;
        drop(input);

        let (sender, answers) = channel();
        std::thread::spawn(move || {
            let mut answer = Vec::new();
            let _ = output.take(ANSWER_BYTES_MAX).read_to_end(&mut answer);
            sender.send(answer)
        });
        let Ok(answer) = answers.recv_timeout(timeout) else {
            // It may be stuck on a file system for good, so it is not waited for.
            child.kill()?;
            bail!("there was no result after {}", units::duration(timeout));
        };
        let ended = child.wait()?;
        let answer = serde_json::from_slice::<Result<Answer, String>>(&answer).ok();
        answer
            .with_context(|| format!("the user's process ended with {ended}"))?
            .map_err(|it| anyhow!(it))
    }
}

/// The other end of [`HelperRequest::run_as`].
pub(crate) fn serve() -> Result<()> {
    let (user, request): (User, HelperRequest) = serde_json::from_reader(io::stdin())?;
    let answer = user.assume().and_then(|()| {
        Ok(match request {
            HelperRequest::Start(start) => to_value(start.run(&user)?),
            HelperRequest::AskIfOver { job_id } => to_value(end::liveness(job_id)?),
            HelperRequest::End { job_id, timeout } => to_value(end::run(job_id, timeout)?),
            HelperRequest::Clear { dir, removal } => {
                to_value(end::clear(&dir, removal.as_deref())?)
            }
            HelperRequest::List(search) => to_value(inventory::take(&search)),
        }?)
    });
    Ok(output::print(serde_json::to_vec(&answer.map_err(|error| format!("{error:#}")))?)?)
}

/// For root: what each other user who has something on this machine would list.
pub(crate) fn others_inventories(search: &Search) -> Vec<Entry> {
    let jobs = job_ids().into_iter().filter_map(Job::load);
    let mut owners: BTreeMap<_, _> = search.owners().into_iter().collect();
    owners.extend(jobs.map(|job| (job.user.uid, job.user.gid)));
    let list = |(uid, gid)| {
        let user = User { uid, gid, name: None }.with_groups();
        let entries = HelperRequest::List(search.clone()).run_as::<Vec<Entry>>(&user, STOP_TIMEOUT);
        let entries =
            entries.inspect_err(|error| output::say(format_args!("user {uid}: {error:#}")));
        entries.unwrap_or_default()
    };
    owners.into_iter().filter(|(uid, _)| *uid != 0).flat_map(list).collect()
}
