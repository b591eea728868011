//! Finds the shares of kept results: on this machine, and in a Slurm job on each of its nodes.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use mayfly_daemon::control::NodeState;
use serde::{Deserialize, Serialize};

use crate::instance::{Instance, REMOVAL_PATIENCE};
use crate::kept::Share;
use crate::kept::description::Description;
use crate::kept::search::Search;
use crate::orders::Wish;
use crate::plan::Layout;
use crate::slurm::environment::{allocated_nodes, job_held_from_outside, this_node};
use crate::slurm::step;
use crate::{footprint, job_result, program};

/// The shares of one instance that are within reach: at least one, in the order of their ranks.
pub(crate) struct Found {
    pub(super) shares: Vec<Share>,
    scratch: Option<PathBuf>,
}

/// What each node is asked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Question {
    /// A name, a job or an id.
    word: String,
    scratch: Option<PathBuf>,
    /// First end the instance in this folder, and keep its data.
    stop: Option<PathBuf>,
    /// Remove what is found, and name only what stays.
    discard: bool,
}

impl Question {
    fn new(word: &str, scratch: Option<PathBuf>) -> Question {
        Question { word: word.to_owned(), scratch, stop: None, discard: false }
    }

    pub(crate) fn answer(&self) -> Result<Vec<Share>> {
        let instance = self.stop.as_deref().map(Instance::at).transpose()?.flatten();
        // A dead one stays as it is: with a `--keep-for` of 0, its removal would take the data.
        if let Some(instance) = instance.filter(Instance::is_alive) {
            instance.end_here(Wish::Stop, REMOVAL_PATIENCE)?;
        }
        let search = Search::new(self.scratch.as_deref());
        let mut shares = footprint::shares(&search);
        shares.retain(|share| share.is_called(&self.word));
        if self.discard {
            shares.retain(|share| share.remove().is_err());
            footprint::sweep(&search);
        }
        Ok(shares)
    }

    /// Asks the nodes of the surrounding Slurm job, if there are any but this machine.
    fn ask_others(&self) -> Result<Vec<Share>> {
        let has_others = |nodes: &u16| *nodes > 1 || job_held_from_outside().is_some();
        let Some(nodes) = allocated_nodes()?.filter(has_others) else { return Ok(Vec::new()) };
        let question = serde_json::to_string(self)?;
        let (answers, complaints) = step::ask_every_node(nodes, &["slurm", "survey", &question])?;
        ensure!(!answers.is_empty(), "the job's nodes do not answer: {complaints}");
        if !complaints.is_empty() {
            program::say(complaints);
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
pub(crate) fn find(word: &str, scratch: Option<PathBuf>) -> Result<Found> {
    let shares = Question::new(word, scratch.clone()).ask_everywhere()?;
    let age = |share: &&Share| (!share.in_use, share.description().map(|it| it.began).ok());
    let Some(id) = shares.iter().max_by_key(age).map(|share| share.id.clone()) else {
        bail!(
            "no results of {word} are kept here; see `mayfly list` on the job's nodes, with --scratch \
             if the job had that"
        );
    };
    if shares.iter().any(|share| share.id != id && !share.in_use) {
        program::say(format_args!("taking {id}, the latest of several results of {word}"));
    }
    Ok(Found::new(shares.into_iter().filter(|share| share.id == id).collect(), scratch))
}

/// The shares of an instance. With `stop`, whatever still runs of it is ended first.
pub(super) fn of_instance(instance: &Instance, stop: bool) -> Result<Option<Found>> {
    let plan = instance.plan();
    let question = Question {
        stop: stop.then(|| plan.folder.clone()),
        ..Question::new(&plan.name, Some(plan.scratch.clone()))
    };
    let mut shares = match plan.layout {
        Layout::Local => question.answer()?,
        _ => question.ask_everywhere()?,
    };
    // Nodes of the hooks or of `mayfly daemon` each have a plan, and a time, of their own.
    let own = shares.iter().find(|it| it.description().is_ok_and(|it| it.began == plan.began));
    let Some(id) = own.map(|share| share.id.clone()) else { return Ok(None) };
    shares.retain(|share| share.id == id);
    Ok(Some(Found::new(shares, question.scratch)))
}

/// Whether a running instance in a Slurm step has nodes that are down, and all still have their data.
pub(crate) fn can_revive(instance: &Instance) -> bool {
    if !matches!(instance.plan().layout, Layout::Step { .. } | Layout::Login { .. }) {
        return false;
    }
    let is_down = |node: &mayfly_daemon::control::NodeStatus| node.state == NodeState::Down;
    instance.status().is_ok_and(|nodes| nodes.iter().any(is_down))
        && of_instance(instance, false).ok().flatten().is_some_and(|found| {
            found.missing().is_empty() && found.shares.iter().any(|share| !share.in_use)
        })
}

impl Found {
    fn new(mut shares: Vec<Share>, scratch: Option<PathBuf>) -> Found {
        // Machines that share a scratch each find all of them.
        let rank = |share: &Share| share.description().map(|it| it.rank).ok();
        shares.sort_by_key(|share| (rank(share), share.host != this_node()));
        shares.dedup_by(|one, other| rank(one).is_some() && rank(one) == rank(other));
        Found { shares, scratch }
    }

    pub(super) fn first(&self) -> &Share {
        &self.shares[0]
    }

    pub(super) fn name(&self) -> &str {
        &self.first().name
    }

    /// Fails if this release cannot open one of the shares.
    pub(super) fn description(&self) -> Result<&Description> {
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

    pub(super) fn last_change(&self) -> SystemTime {
        self.shares.iter().map(|share| share.last_change).max().unwrap_or(UNIX_EPOCH)
    }

    pub(super) fn is_left_here(&self) -> bool {
        let left = Question::new(&self.first().id, self.scratch.clone()).answer();
        left.is_ok_and(|shares| !shares.is_empty())
    }

    /// Removes the shares unsaved, those that cannot be opened too.
    pub(crate) fn discard(&self) -> Result<()> {
        let name = self.name();
        ensure!(!self.is_in_use(), "{name} is running; use `mayfly down --name {name} --discard`");
        let question = Question::new(&self.first().id, self.scratch.clone());
        if let Some(share) = (Question { discard: true, ..question }).ask_everywhere()?.first() {
            bail!("cannot remove {} on {}", share.folder.display(), share.host);
        }
        job_result::write_removal(self.first(), "`mayfly rescue --discard` was run");
        if let missing @ [_, ..] = &self.missing()[..] {
            program::say(format_args!("the data of nodes {missing:?} is not here, and may stay"));
        }
        Ok(())
    }
}
