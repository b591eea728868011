//! A running instance, as a command on one of its machines sees it.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use mayfly_daemon::control::{
    Client, NodeState, NodeStatus, Note, Request, Watcher, remove_unsaved_mark, unsaved_mark,
};
use mayfly_protocol::layout::{IN_PLACE_VARIABLE, MOUNT_VARIABLE, NODE_DIR_VARIABLE};
use serde::de::DeserializeOwned;

use super::kept::{Description, Search, Share};
use super::record::{self, LocalNode, Record};
use super::role::Role;
use super::spec::Spec;
use super::{container, in_place, names};
use crate::host::dirs::is_locked;
use crate::host::shim::{PRELOAD_VARIABLE, preload_with, surrounding_node};
use crate::host::storage;
use crate::slurm::environment::job_id;
use crate::slurm::{job_dirs, step};

/// How long a daemon gets to say hello before the next one on this machine is tried.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a killed daemon may take to listen again.
const RESTART_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a keeper may take to put back a directory that has been cleared.
pub(crate) const RESTORE_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
#[derive(Clone)]
pub(crate) struct Instance {
    record: Record,
}

impl Instance {
    pub(crate) fn at(dir: &Path) -> Result<Option<Instance>> {
        Ok(Record::read(dir)?.map(|record| Instance { record }))
    }

    /// The instance called `name`, or else the surrounding one, the job's, or the default one.
    ///
    /// It may be dead, which only `down` can deal with.
    pub(crate) fn find_dead_or_alive(name: Option<&str>) -> Result<Instance> {
        let surrounding = surrounding_node().and_then(|node| Some(node.parent()?.to_owned()));
        let of_job = job_id().map(job_dirs::instance_dir);
        let sought = name.map_or_else(names::default_name, str::to_owned);
        if let (None, Some(dir)) = (name, &surrounding) {
            return Instance::await_return(dir).with_context(|| {
                format!("the surrounding instance ({}) is gone; give a --name", dir.display())
            });
        }
        for dir in [surrounding, of_job, Some(names::dir_of(&sought))].iter().flatten() {
            if let Some(instance) = Instance::at(dir)?.filter(|it| it.spec().name == sought) {
                return Ok(instance);
            }
        }
        let search = Search::new(None);
        let shares = search.shares([]).into_iter().filter(|share| share.name == sought);
        match shares.map(|share| share.in_use).max() {
            Some(true) => return Instance::await_return(&names::dir_of(&sought)),
            Some(false) => {
                bail!("{sought} has ended unsaved; see `mayfly list` and `mayfly rescue`")
            }
            None => {}
        }
        let records = record::records(&storage::runtime_dir());
        let others: Vec<_> = records.into_iter().map(|it| it.spec.name).collect();
        let advice = match others.is_empty() {
            true => "start one with `mayfly up`".to_owned(),
            false => format!("give --name with one of: {}", others.join(", ")),
        };
        bail!("you have no instance named {sought} on this machine; {advice}")
    }

    /// Gives a keeper the time to put `dir` back, if it has been cleared.
    fn await_return(dir: &Path) -> Result<Instance> {
        let since = Instant::now();
        loop {
            if let Some(instance) = Instance::at(dir)? {
                return Ok(instance);
            }
            anyhow::ensure!(since.elapsed() < RESTORE_TIMEOUT, "{} is missing", dir.display());
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Like [`Instance::find_dead_or_alive`], but it must be running.
    pub(crate) fn find(name: Option<&str>) -> Result<Instance> {
        let instance = Instance::find_dead_or_alive(name)?;
        let name = &instance.spec().name;
        anyhow::ensure!(
            instance.is_alive(),
            "the instance {name} was killed; stage out and remove what is left with `mayfly down \
             --name {name}`"
        );
        Ok(instance)
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.record.spec
    }

    pub(crate) fn local_nodes(&self) -> &[LocalNode] {
        &self.record.nodes
    }

    pub(crate) fn has_keeper(&self) -> bool {
        let mut scratches = self.local_nodes().iter().map(|node| &node.scratch);
        // The directory may have been cleared a moment ago.
        is_locked(&self.spec().dir) || scratches.any(|scratch| is_locked(scratch))
    }

    /// Whether it runs on this machine. Daemons can outlive their keeper.
    pub(crate) fn is_alive(&self) -> bool {
        self.has_keeper() || self.record.is_served()
    }

    /// This machine's shares that hold results which are not known to be saved.
    pub(crate) fn unsaved_shares(&self) -> Vec<Share> {
        let spec = self.spec();
        let scratches =
            self.local_nodes().iter().flat_map(|node| [node.scratch.clone(), node.home()]);
        let mut shares = Search::new([spec.scratch.as_path()]).shares(scratches);
        shares.retain(|share| share.description().is_ok_and(|it| it.began == spec.began));
        shares
    }

    /// What to tell a user if it ends unsaved.
    pub(crate) fn advice(&self) -> String {
        Description::of(self.spec(), 0).advice(&self.spec().scratch)
    }

    /// The text of a note, if it has reached this machine.
    pub(crate) fn note(&self, note: Note) -> Option<String> {
        self.local_nodes().iter().find_map(|node| note.read(&node.dir))
    }

    /// Whether stage-in is known to be complete, so that there may be something to stage out.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.spec().role, Role::Login { .. })
            || self.note(Note::Ready).is_some()
            || self.local_nodes().iter().any(|node| unsaved_mark(&node.home()).is_some())
    }

    /// Leaves a note on every node that can be reached, and returns the ranks of the others.
    pub(crate) fn announce(&self, note: Note, text: String) -> Result<Vec<u16>> {
        self.ask(&Request::Announce { note, text })
    }

    /// The variables that attach a program to a node: by default the surrounding or the first one.
    pub(crate) fn attachment(&self, rank: Option<u16>) -> Result<Vec<(String, OsString)>> {
        let spec = self.spec();
        let nodes = self.local_nodes();
        let node = match rank {
            None => self.nodes_by_preference().into_iter().next(),
            Some(rank) if rank >= spec.nodes => {
                bail!("there is no node {rank}: {} has nodes 0 to {}", spec.name, spec.nodes - 1)
            }
            Some(rank) => Some(nodes.iter().find(|node| node.rank == rank).with_context(|| {
                format!("node {rank} is on another machine; run this command there")
            })?),
        };
        let (mount, dir) = match node {
            Some(node) => (node.mount.clone(), node.dir.clone()),
            None => (spec.mount.clone(), spec.node_dir(0)),
        };
        let mut variables = vec![(MOUNT_VARIABLE, mount.into()), (NODE_DIR_VARIABLE, dir.into())];
        let in_place = in_place::variable(spec.transfers.in_place());
        // An empty one ends the views of a surrounding instance.
        if !in_place.is_empty() || env::var_os(IN_PLACE_VARIABLE).is_some() {
            variables.push((IN_PLACE_VARIABLE, in_place));
        }
        if spec.shim.is_some() || env::var_os(PRELOAD_VARIABLE).is_some() {
            variables.push((PRELOAD_VARIABLE, preload_with(spec.shim.as_deref())));
        }
        Ok(variables.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// The same, and those that attach an Apptainer container which the program starts.
    pub(crate) fn environment(&self, rank: Option<u16>) -> Result<Vec<(String, OsString)>> {
        let mut variables = self.attachment(rank)?;
        variables.extend(container::for_apptainer(self.spec(), &variables));
        Ok(variables)
    }

    fn nodes_by_preference(&self) -> Vec<&LocalNode> {
        let surrounding = surrounding_node();
        let mut nodes: Vec<_> = self.local_nodes().iter().collect();
        nodes.sort_by_key(|node| Some(&node.dir) != surrounding.as_ref());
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
        self.connect()?.0.request(request, self.spec().deadline, watcher)
    }

    /// Describes every node. The daemon that is asked times the others, and this times that one.
    pub(crate) fn status(&self) -> Result<Vec<NodeStatus>> {
        let (client, greeting) = self.connect()?;
        let mut nodes: Vec<NodeStatus> =
            client.request(&Request::Status, self.spec().deadline, &mut ())?;
        if let Some((rank, took)) = greeting
            && let Some(node) = nodes.get_mut(usize::from(rank))
        {
            node.slow |= took > NodeStatus::SLOW;
        }
        Ok(nodes)
    }

    /// Also says which of this machine's nodes has answered, and how soon.
    fn connect(&self) -> Result<(Client, Option<(u16, Duration)>)> {
        let spec = self.spec();
        if let Role::Login { job_id } = spec.role {
            let share = spec.rescued.first();
            let dir = spec.node_dir(share.map_or(0, |share| share.rank));
            let host = share.map(|share| share.host.as_str());
            return Ok((step::connect_through_step(job_id, host, &dir)?, None));
        }
        let nodes = self.nodes_by_preference();
        let timeout = if nodes.len() > 1 { GREETING_TIMEOUT } else { spec.deadline };
        let since = Instant::now();
        loop {
            let mut failure = anyhow!("it has none");
            for node in &nodes {
                let dialled = Instant::now();
                let stream = Client::dial(&node.dir).map_err(anyhow::Error::from);
                match stream.and_then(|stream| Client::greet(stream, timeout)) {
                    Ok(client) => return Ok((client, Some((node.rank, dialled.elapsed())))),
                    Err(error) => failure = error,
                }
            }
            if since.elapsed() > RESTART_TIMEOUT || !self.is_alive() {
                let log = mayfly_daemon::activity::log::path(&spec.dir);
                let (name, log) = (&spec.name, log.display());
                bail!("no daemon of {name} answers on this machine ({failure}); see {log}");
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Says that this machine's scratch holds nothing that is still needed.
    pub(crate) fn mark_saved(&self) {
        self.local_nodes().iter().for_each(|node| remove_unsaved_mark(&node.home()));
    }
}

/// The ranks of the nodes that do not answer.
pub(crate) fn down_ranks(nodes: &[NodeStatus]) -> Vec<u16> {
    nodes.iter().filter(|node| node.state == NodeState::Down).map(|node| node.rank).collect()
}
