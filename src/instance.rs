//! A running instance, as a command on one of its machines sees it.

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use mayfly_daemon::control::{Client, NodeStatus, Note, Request, Watcher};
use mayfly_protocol::layout::{MOUNT_VARIABLE, NODE_FOLDER_VARIABLE};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::footprint::{self, LocalNode, Record};
use crate::orders::{WISH_SOCKET, Wish};
use crate::plan::{self, Layout, Plan};
use crate::shim::{PRELOAD_VARIABLE, preload_with, surrounding_node};
use crate::slurm::environment::job_id;
use crate::slurm::{folders, step};

/// How long a daemon gets to say hello before the next one on this machine is tried.
const GREETING_PATIENCE: Duration = Duration::from_secs(2);
/// How long a killed daemon may take to listen again.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long a keeper may take to empty a full scratch.
pub(crate) const REMOVAL_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Instance {
    record: Record,
}

/// The name of an instance whose user has given none.
pub(crate) fn default_name() -> String {
    job_id().map_or("default".to_owned(), name_of_job)
}

pub(crate) fn name_of_job(job_id: u32) -> String {
    format!("job-{job_id}")
}

impl Instance {
    pub(crate) fn at(folder: &Path) -> Result<Option<Instance>> {
        Ok(Record::read(folder)?.map(|record| Instance { record }))
    }

    /// The instance called `name`, or else the surrounding one, the job's, or the default one.
    ///
    /// It may be dead, which only `down` can deal with.
    pub(crate) fn find_dead_or_alive(name: Option<&str>) -> Result<Instance> {
        let surrounding = surrounding_node().and_then(|node| Some(node.parent()?.to_owned()));
        let of_job = job_id().map(folders::instance_folder);
        let sought = name.map_or_else(default_name, str::to_owned);
        if let (None, Some(folder)) = (name, &surrounding) {
            return Instance::at(folder)?.with_context(|| {
                format!("the surrounding instance ({}) is gone; give a --name", folder.display())
            });
        }
        for folder in [surrounding, of_job, Some(plan::folder_of(&sought))].iter().flatten() {
            if let Some(instance) = Instance::at(folder)?.filter(|it| it.plan().name == sought) {
                return Ok(instance);
            }
        }
        let others: Vec<_> = footprint::records().into_iter().map(|it| it.plan.name).collect();
        let advice = match others.is_empty() {
            true => "start one with `mayfly up`".to_owned(),
            false => format!("give --name with one of: {}", others.join(", ")),
        };
        bail!("you have no instance named {sought} on this machine; {advice}")
    }

    /// Like [`Instance::find_dead_or_alive`], but it must be running.
    pub(crate) fn find(name: Option<&str>) -> Result<Instance> {
        let instance = Instance::find_dead_or_alive(name)?;
        let name = &instance.plan().name;
        anyhow::ensure!(
            instance.is_kept(),
            "the instance {name} was killed; remove what is left with `mayfly down --name {name}`"
        );
        Ok(instance)
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.record.plan
    }

    pub(crate) fn local_nodes(&self) -> &[LocalNode] {
        &self.record.nodes
    }

    pub(crate) fn is_kept(&self) -> bool {
        footprint::is_kept(&self.plan().folder)
    }

    /// The text of a note, if it has reached this machine.
    pub(crate) fn note(&self, note: Note) -> Option<String> {
        self.local_nodes().iter().find_map(|node| note.read(&node.folder))
    }

    /// Leaves a note on every node that can be reached.
    pub(crate) fn announce(&self, note: Note, text: String) -> Result<()> {
        self.ask(&Request::Announce { note, text })
    }

    /// The variables that attach a program to a node: by default the surrounding or the first one.
    pub(crate) fn environment(&self, rank: Option<u16>) -> Result<Vec<(&'static str, OsString)>> {
        let plan = self.plan();
        let nodes = self.local_nodes();
        let node = match rank {
            None => self.nodes_by_preference().into_iter().next(),
            Some(rank) if rank >= plan.nodes => {
                bail!("there is no node {rank}: {} has nodes 0 to {}", plan.name, plan.nodes - 1)
            }
            Some(rank) => Some(nodes.iter().find(|node| node.rank == rank).with_context(|| {
                format!("node {rank} is on another machine; run this command there")
            })?),
        };
        let (mount, folder) = match node {
            Some(node) => (node.mount.clone(), node.folder.clone()),
            None => (plan.mount.clone(), plan.node_folder(0)),
        };
        let mut variables =
            vec![(MOUNT_VARIABLE, mount.into()), (NODE_FOLDER_VARIABLE, folder.into())];
        if plan.shim.is_some() || env::var_os(PRELOAD_VARIABLE).is_some() {
            variables.push((PRELOAD_VARIABLE, preload_with(plan.shim.as_deref())));
        }
        Ok(variables)
    }

    fn nodes_by_preference(&self) -> Vec<&LocalNode> {
        let surrounding = surrounding_node();
        let mut nodes: Vec<_> = self.local_nodes().iter().collect();
        nodes.sort_by_key(|node| Some(&node.folder) != surrounding.as_ref());
        nodes
    }

    /// Asks a living daemon on this machine.
    pub(crate) fn ask<Reply: DeserializeOwned>(&self, request: &Request) -> Result<Reply> {
        self.follow(request, &mut ())
    }

    /// Asks a living daemon on this machine, and follows its progress.
    pub(crate) fn follow<Reply: DeserializeOwned>(
        &self,
        request: &Request,
        watcher: &mut dyn Watcher,
    ) -> Result<Reply> {
        self.connect()?.0.request(request, self.plan().deadline, watcher)
    }

    /// Describes every node. The daemon that is asked times the others, and this times that one.
    pub(crate) fn status(&self) -> Result<Vec<NodeStatus>> {
        let (client, greeting) = self.connect()?;
        let mut nodes: Vec<NodeStatus> =
            client.request(&Request::Status, self.plan().deadline, &mut ())?;
        if let Some((rank, took)) = greeting
            && let Some(node) = nodes.get_mut(usize::from(rank))
        {
            node.slow |= took > NodeStatus::SLOW;
        }
        Ok(nodes)
    }

    /// Also says which of this machine's nodes has answered, and how soon.
    fn connect(&self) -> Result<(Client, Option<(u16, Duration)>)> {
        let plan = self.plan();
        if let Layout::Login { job_id } = plan.layout {
            return Ok((step::connect_from_afar(job_id, &plan.node_folder(0))?, None));
        }
        let nodes = self.nodes_by_preference();
        let patience = if nodes.len() > 1 { GREETING_PATIENCE } else { plan.deadline };
        let since = Instant::now();
        loop {
            let mut failure = anyhow!("it has none");
            for node in &nodes {
                let dialled = Instant::now();
                let stream = Client::dial(&node.folder).map_err(anyhow::Error::from);
                match stream.and_then(|stream| Client::greet(stream, patience)) {
                    Ok(client) => return Ok((client, Some((node.rank, dialled.elapsed())))),
                    Err(error) => failure = error,
                }
            }
            if since.elapsed() > RESTART_PATIENCE || !self.is_kept() {
                let log = mayfly_daemon::activity::log::path(&plan.folder);
                let (name, log) = (&plan.name, log.display());
                bail!("no daemon of {name} answers on this machine ({failure}); see {log}");
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Removes the instance from every machine, without staging anything out.
    pub(crate) fn discard(&self) -> Result<()> {
        if self.is_kept() && !matches!(self.plan().layout, Layout::Local) {
            // A keeper that this does not reach ends with its job.
            let _ = self.ask::<()>(&Request::Stop { spared: Vec::new() });
        }
        self.end_here(Wish::Discard, REMOVAL_PATIENCE).map(drop)
    }

    /// Has this machine's keeper end its share, and returns what the keeper had to say.
    pub(crate) fn end_here(&self, wish: Wish, patience: Duration) -> Result<String> {
        let folder = &self.plan().folder;
        let since = Instant::now();
        let mut answer = String::new();
        if let Ok(mut keeper) = UnixStream::connect(folder.join(WISH_SOCKET)) {
            // If it has been stopped, it would hear nothing.
            let pid = getsockopt(&keeper, sockopt::PeerCredentials)?.pid();
            if pid > 0 {
                let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
            }
            keeper.set_read_timeout(Some(patience))?;
            if keeper.write_all((serde_json::to_string(&wish)? + "\n").as_bytes()).is_ok() {
                answer
                    .extend(BufReader::new(keeper).lines().map_while(Result::ok).map(|l| l + "\n"));
            }
        }
        while !footprint::remove_if_dead(folder)? {
            if since.elapsed() > patience {
                bail!("{} is still there after {} s", folder.display(), patience.as_secs());
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Ok(answer)
    }
}
