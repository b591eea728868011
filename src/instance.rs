//! A running instance, as a command on one of its machines sees it.

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use mayfly_daemon::control::{
    Client, NodeStatus, Note, Request, Watcher, remove_unsaved_mark, unsaved_mark,
};
use mayfly_daemon::process::is_served;
use mayfly_protocol::layout::{MOUNT_VARIABLE, NODE_DIR_VARIABLE};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::folders::is_locked;
use crate::footprint::{self, LocalNode, Record};
use crate::kept::Share;
use crate::kept::description::Description;
use crate::kept::search::Search;
use crate::orders::{WISH_SOCKET, Wish};
use crate::plan::{self, Layout, Plan};
use crate::shim::{PRELOAD_VARIABLE, preload_with, surrounding_node};
use crate::slurm::environment::job_id;
use crate::slurm::{folders, step};
use crate::storage;

/// How long a daemon gets to say hello before the next one on this machine is tried.
const GREETING_PATIENCE: Duration = Duration::from_secs(2);
/// How long a killed daemon may take to listen again.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
/// How long a keeper may take to put back a folder that has been cleared.
pub(crate) const RESTORE_PATIENCE: Duration = Duration::from_secs(3);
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
            return Instance::await_return(folder).with_context(|| {
                format!("the surrounding instance ({}) is gone; give a --name", folder.display())
            });
        }
        for folder in [surrounding, of_job, Some(plan::folder_of(&sought))].iter().flatten() {
            if let Some(instance) = Instance::at(folder)?.filter(|it| it.plan().name == sought) {
                return Ok(instance);
            }
        }
        let search = Search::new(None);
        let shares = search.shares([]).into_iter().filter(|share| share.name == sought);
        match shares.map(|share| share.in_use).max() {
            Some(true) => return Instance::await_return(&plan::folder_of(&sought)),
            Some(false) => {
                bail!("{sought} has ended unsaved; see `mayfly list` and `mayfly rescue`")
            }
            None => {}
        }
        let records = footprint::records(&storage::runtime_folder());
        let others: Vec<_> = records.into_iter().map(|it| it.plan.name).collect();
        let advice = match others.is_empty() {
            true => "start one with `mayfly up`".to_owned(),
            false => format!("give --name with one of: {}", others.join(", ")),
        };
        bail!("you have no instance named {sought} on this machine; {advice}")
    }

    /// Gives a keeper the time to put `folder` back, if it has been cleared.
    fn await_return(folder: &Path) -> Result<Instance> {
        let since = Instant::now();
        loop {
            if let Some(instance) = Instance::at(folder)? {
                return Ok(instance);
            }
            anyhow::ensure!(since.elapsed() < RESTORE_PATIENCE, "{} is missing", folder.display());
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Like [`Instance::find_dead_or_alive`], but it must be running.
    pub(crate) fn find(name: Option<&str>) -> Result<Instance> {
        let instance = Instance::find_dead_or_alive(name)?;
        let name = &instance.plan().name;
        anyhow::ensure!(
            instance.is_alive(),
            "the instance {name} was killed; stage out and remove what is left with `mayfly down \
             --name {name}`"
        );
        Ok(instance)
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.record.plan
    }

    pub(crate) fn local_nodes(&self) -> &[LocalNode] {
        &self.record.nodes
    }

    pub(crate) fn has_keeper(&self) -> bool {
        let mut scratches = self.local_nodes().iter().map(|node| &node.scratch);
        // The folder may have been cleared a moment ago.
        is_locked(&self.plan().folder) || scratches.any(|scratch| is_locked(scratch))
    }

    /// Whether it runs on this machine. Daemons can outlive their keeper.
    pub(crate) fn is_alive(&self) -> bool {
        self.has_keeper() || self.record.is_served()
    }

    /// This machine's shares that hold results which are not known to be saved.
    pub(crate) fn unsaved_shares(&self) -> Vec<Share> {
        let plan = self.plan();
        let scratches = self.local_nodes().iter().map(|node| node.scratch.clone());
        let mut shares = Search::new(Some(&plan.scratch)).shares(scratches);
        shares.retain(|share| share.description().is_ok_and(|it| it.began == plan.began));
        shares
    }

    /// What to tell a user if it ends unsaved.
    pub(crate) fn advice(&self) -> String {
        Description::of(self.plan(), 0).advice(&self.plan().scratch)
    }

    /// The text of a note, if it has reached this machine.
    pub(crate) fn note(&self, note: Note) -> Option<String> {
        self.local_nodes().iter().find_map(|node| note.read(&node.folder))
    }

    /// Whether stage-in is known to be complete, so that there may be something to stage out.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.plan().layout, Layout::Login { .. })
            || self.note(Note::Ready).is_some()
            || self.local_nodes().iter().any(|node| unsaved_mark(&node.scratch).is_some())
    }

    /// Leaves a note on every node that can be reached, and returns the ranks of the others.
    pub(crate) fn announce(&self, note: Note, text: String) -> Result<Vec<u16>> {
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
            vec![(MOUNT_VARIABLE, mount.into()), (NODE_DIR_VARIABLE, folder.into())];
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
            let share = plan.rescued.first();
            let folder = plan.node_folder(share.map_or(0, |share| share.rank));
            let host = share.map(|share| share.host.as_str());
            return Ok((step::connect_from_afar(job_id, host, &folder)?, None));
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
            if since.elapsed() > RESTART_PATIENCE || !self.is_alive() {
                let log = mayfly_daemon::activity::log::path(&plan.folder);
                let (name, log) = (&plan.name, log.display());
                bail!("no daemon of {name} answers on this machine ({failure}); see {log}");
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Removes the instance from every machine, without staging anything out.
    pub(crate) fn discard(&self) -> Result<()> {
        self.end_everywhere(Wish::Discard)
    }

    /// Ends the instance on every machine, and leaves what is unsaved in scratch.
    pub(crate) fn stop(&self) -> Result<()> {
        self.end_everywhere(Wish::Stop)
    }

    fn end_everywhere(&self, wish: Wish) -> Result<()> {
        if self.is_alive() && !matches!(self.plan().layout, Layout::Local) {
            // A keeper that this does not reach ends with its job.
            let discard = wish == Wish::Discard;
            let _ = self.ask::<()>(&Request::Stop { spared: Vec::new(), discard });
        }
        self.end_here(wish, REMOVAL_PATIENCE).map(drop)
    }

    /// Says that this machine's scratch holds nothing that is still needed.
    pub(crate) fn mark_saved(&self) {
        self.local_nodes().iter().for_each(|node| remove_unsaved_mark(&node.scratch));
    }

    /// Has this machine's keeper end its share, and returns what the keeper had to say.
    pub(crate) fn end_here(&self, wish: Wish, patience: Duration) -> Result<String> {
        let folder = &self.plan().folder;
        let since = Instant::now();
        if wish == Wish::Discard {
            self.mark_saved();
        }
        let mut answer = None;
        loop {
            // A keeper that is putting its folder back cannot be reached at the first try.
            if answer.is_none() {
                answer = self.tell_keeper(wish, patience)?;
            }
            if !self.has_keeper() {
                self.stop_orphans();
            }
            if !self.is_alive() && footprint::remove_if_dead(folder)? {
                return Ok(answer.unwrap_or_default());
            }
            if since.elapsed() > patience {
                bail!("{} is still there after {} s", folder.display(), patience.as_secs());
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Returns what the keeper says before it ends, or nothing if it does not listen.
    fn tell_keeper(&self, wish: Wish, patience: Duration) -> Result<Option<String>> {
        let Ok(mut keeper) = UnixStream::connect(self.plan().folder.join(WISH_SOCKET)) else {
            return Ok(None);
        };
        // If it has been stopped, it would hear nothing.
        let pid = getsockopt(&keeper, sockopt::PeerCredentials)?.pid();
        if pid > 0 {
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
        keeper.set_read_timeout(Some(patience))?;
        let _ = keeper.write_all((serde_json::to_string(&wish)? + "\n").as_bytes());
        Ok(Some(BufReader::new(keeper).lines().map_while(Result::ok).map(|it| it + "\n").collect()))
    }

    /// Ends the daemons that have outlived their keeper, by force if they do not listen.
    fn stop_orphans(&self) {
        let alone = Request::Stop { spared: (0..self.plan().nodes).collect(), discard: false };
        for node in self.local_nodes().iter().filter(|node| is_served(&node.scratch)) {
            let Ok(stream) = Client::dial(&node.folder) else { continue };
            let pid = getsockopt(&stream, sockopt::PeerCredentials).map_or(0, |it| it.pid());
            let _ = Client::greet(stream, GREETING_PATIENCE)
                .and_then(|client| client.request::<()>(&alone, GREETING_PATIENCE, &mut ()));
            let asked = Instant::now();
            while is_served(&node.scratch) && asked.elapsed() < RESTART_PATIENCE {
                std::thread::sleep(RETRY_PAUSE);
            }
            if pid > 0 && is_served(&node.scratch) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
    }
}
