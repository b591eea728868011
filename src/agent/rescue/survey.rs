//! Finds the shares of kept results: on this machine, and in a Slurm job on each of its nodes.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::agent::protocol::ShutdownRequest;
use crate::agent::stop;
use crate::agent::stop::REMOVAL_TIMEOUT;
use crate::instance::kept::{Description, Search, Share};
use crate::instance::{Instance, Role, cleanup, handle};
use crate::slurm::environment::{allocated_nodes, job_held_from_outside, this_node};
use crate::slurm::step;
use crate::ui::output;

/// The shares of one instance that are within reach: at least one, in the order of their ranks.
pub(crate) struct KeptResults {
    pub(crate) shares: Vec<Share>,
    scratch: Option<PathBuf>,
}

/// What each node is asked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Query {
    /// A name, a job or an id.
    word: String,
    scratch: Option<PathBuf>,
    /// First end the instance in this directory, and keep its data.
    stop: Option<PathBuf>,
    /// Remove what is found, and name only what stays.
    discard: bool,
}

impl Query {
    fn new(word: &str, scratch: Option<PathBuf>) -> Query {
        Query { word: word.to_owned(), scratch, stop: None, discard: false }
    }

    pub(crate) fn answer(&self) -> Result<Vec<Share>> {
        let instance = self.stop.as_deref().map(Instance::at).transpose()?.flatten();
        // A dead one stays as it is: with a `--keep-for` of 0, its removal would take the data.
        if let Some(instance) = instance.filter(Instance::is_alive) {
            stop::here(&instance, ShutdownRequest::Stop, REMOVAL_TIMEOUT)?;
        }
        let search = Search::new(self.scratch.as_deref());
        let mut shares = cleanup::shares(&search);
        shares.retain(|share| share.is_called(&self.word));
        if self.discard {
            shares.retain(|share| share.remove().is_err());
            cleanup::sweep(&search);
        }
        Ok(shares)
    }

    /// Asks the nodes of the surrounding Slurm job, if there are any but this machine.
    fn ask_others(&self) -> Result<Vec<Share>> {
        let has_others = |nodes: &u16| *nodes > 1 || job_held_from_outside().is_some();
        let Some(nodes) = allocated_nodes()?.filter(has_others) else { return Ok(Vec::new()) };
        let query = serde_json::to_string(self)?;
        let (answers, failures) = step::ask_every_node(nodes, &["slurm", "survey", &query])?;
        ensure!(!answers.is_empty(), "the job's nodes do not answer: {failures}");
        if !failures.is_empty() {
            output::say(failures);
        }
        let lists = answers.iter().filter_map(|line| serde_json::from_str::<Vec<Share>>(line).ok());
        Ok(lists.flatten().collect())
    }

    fn ask_everywhere(&self) -> Result<Vec<Share>> {
        let mut shares = self.ask_others()?;
        if !shares.iter().any(|share| share.host == this_node()) {
            shares.extend(self.answer()?);
        }
        Ok(shares)
    }
}

/// The latest results that `word` names. Those that have ended come before those that still run.
pub(crate) fn find(word: &str, scratch: Option<PathBuf>) -> Result<KeptResults> {
    let shares = Query::new(word, scratch.clone()).ask_everywhere()?;
    let age = |share: &&Share| (!share.in_use, share.description().map(|it| it.began).ok());
    let Some(id) = shares.iter().max_by_key(age).map(|share| share.id.clone()) else {
        bail!(
            "no results of {word} are kept here; see `mayfly list` on the job's nodes, with --scratch \
             if the job had that"
        );
    };
    if shares.iter().any(|share| share.id != id && !share.in_use) {
        output::say(format_args!("taking {id}, the latest of several results of {word}"));
    }
    Ok(KeptResults::new(shares.into_iter().filter(|share| share.id == id).collect(), scratch))
}

/// The shares of an instance. With `stop`, whatever still runs of it is ended first.
pub(super) fn of_instance(instance: &Instance, stop: bool) -> Result<Option<KeptResults>> {
    let spec = instance.spec();
    let query = Query {
        stop: stop.then(|| spec.dir.clone()),
        ..Query::new(&spec.name, Some(spec.scratch.clone()))
    };
    let mut shares = match spec.role {
        Role::Local => query.answer()?,
        _ => query.ask_everywhere()?,
    };
    // Nodes of the hooks or of `mayfly daemon` each have a spec, and a time, of their own.
    let own = shares.iter().find(|it| it.description().is_ok_and(|it| it.began == spec.began));
    let Some(id) = own.map(|share| share.id.clone()) else { return Ok(None) };
    shares.retain(|share| share.id == id);
    Ok(Some(KeptResults::new(shares, query.scratch)))
}

/// Whether a running instance in a Slurm step has nodes that are down, and all still have their
/// data.
pub(crate) fn can_revive(instance: &Instance) -> bool {
    if !matches!(instance.spec().role, Role::Step { .. } | Role::Login { .. }) {
        return false;
    }

    instance.status().is_ok_and(|nodes| !handle::down_ranks(&nodes).is_empty())
        && of_instance(instance, false).ok().flatten().is_some_and(|found| {
            found.missing().is_empty() && found.shares.iter().any(|share| !share.in_use)
        })
}

impl KeptResults {
    fn new(mut shares: Vec<Share>, scratch: Option<PathBuf>) -> KeptResults {
        // Machines that share a scratch each find all of them. A replacement has begun later.
        let rank = |share: &Share| share.description().map(|it| it.rank).ok();
        let began = |share: &Share| share.description().map(|it| it.began).ok();
        shares.sort_by_key(|share| (rank(share), Reverse(began(share)), share.host != this_node()));
        shares.dedup_by(|one, other| rank(one).is_some() && rank(one) == rank(other));
        KeptResults { shares, scratch }
    }

    pub(crate) fn first(&self) -> &Share {
        &self.shares[0]
    }

    pub(crate) fn name(&self) -> &str {
        &self.first().name
    }

    /// Fails if this release cannot open one of the shares.
    pub(crate) fn description(&self) -> Result<&Description> {
        self.first().description()
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.shares.iter().any(|share| share.in_use)
    }

    /// The ranks that have no share here.
    pub(super) fn missing(&self) -> Vec<u16> {
        let descriptions: Vec<_> = self.shares.iter().flat_map(Share::description).collect();
        let nodes = descriptions.first().map_or(0, |it| it.nodes);
        (0..nodes).filter(|rank| !descriptions.iter().any(|it| it.rank == *rank)).collect()
    }

    pub(crate) fn last_change(&self) -> SystemTime {
        self.shares.iter().map(|share| share.last_change).max().unwrap_or(UNIX_EPOCH)
    }

    pub(super) fn is_left_here(&self) -> bool {
        let left = Query::new(&self.first().id, self.scratch.clone()).answer();
        left.is_ok_and(|shares| !shares.is_empty())
    }

    /// Removes the shares unsaved, those that cannot be opened too.
    pub(crate) fn discard(&self) -> Result<()> {
        let name = self.name();
        ensure!(!self.is_in_use(), "{name} is running; use `mayfly down --name {name} --discard`");
        let query = Query::new(&self.first().id, self.scratch.clone());
        if let Some(share) = (Query { discard: true, ..query }).ask_everywhere()?.first() {
            bail!("cannot remove {} on {}", share.dir.display(), share.host);
        }
        self.first().record_removal("`mayfly rescue --discard` was run");
        if let missing @ [_, ..] = &self.missing()[..] {
            output::say(format_args!("the data of nodes {missing:?} is not here, and may stay"));
        }
        Ok(())
    }
}
