//! One user's instances and kept results on this machine.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use mayfly_daemon::control::Note;
use serde::{Deserialize, Serialize};

use super::handle::Instance;
use super::kept::{Search, Share, share};
use super::{cleanup, record};
use crate::host::user;
use crate::slurm::job_dirs::{instance_dir, job_ids};

/// One line of `mayfly list`. The field names and states are a promise to users.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) id: Option<String>,
    pub(crate) user: String,
    pub(crate) job_id: Option<u32>,
    pub(crate) state: State,
    pub(crate) node_count: Option<u16>,
    /// Those on this machine.
    pub(crate) ranks: Vec<u16>,
    pub(crate) bytes: Option<u64>,
    pub(crate) started_unix_seconds: Option<u64>,
    pub(crate) expires_unix_seconds: Option<u64>,
    scratch: Vec<String>,
    destinations: Vec<String>,
    pub(crate) error: Option<String>,
    pub(crate) rescue: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    #[default]
    Running,
    Kept,
    /// Kept, in a form that this release cannot open.
    Unreadable,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            State::Running => "running",
            State::Kept => "kept",
            State::Unreadable => "unreadable",
        })
    }
}

/// It first removes what has expired, and what dead instances have left.
pub(crate) fn take(search: &Search) -> Vec<Entry> {
    cleanup::sweep(search);
    let dirs = record::records(&search.runtime).into_iter().map(|it| it.spec.dir);
    let dirs = dirs.chain(job_ids().into_iter().map(instance_dir));
    let instances = dirs.filter_map(|dir| Instance::at(&dir).ok()?);
    let mut entries: Vec<_> = instances.filter(Instance::is_alive).map(|it| running(&it)).collect();

    let mut results = BTreeMap::<String, Vec<Share>>::new();
    for share in cleanup::shares(search).into_iter().filter(|share| !share.in_use) {
        results.entry(share.id.clone()).or_default().push(share);
    }
    let mut results: Vec<_> = results.into_values().collect();
    results.sort_by_key(|shares| shares[0].description().map(|it| it.began).ok());
    entries.extend(results.iter().map(|shares| kept(shares)));
    entries
}

fn running(instance: &Instance) -> Entry {
    let (spec, nodes) = (instance.spec(), instance.local_nodes());
    Entry {
        name: spec.name.clone(),
        id: instance.note(Note::Ready),
        user: user::user_name(),
        job_id: spec.retention.job_id,
        node_count: Some(spec.nodes),
        ranks: nodes.iter().map(|node| node.rank).collect(),
        bytes: Some(nodes.iter().map(|node| share::scratch_bytes(&node.scratch)).sum()),
        started_unix_seconds: unix_seconds(spec.began),
        scratch: nodes.iter().map(|node| node.scratch.display().to_string()).collect(),
        destinations: spec.transfers.at_end().map(|(_, it)| it.location.to_string()).collect(),
        error: instance.note(Note::Unsaved),
        ..Entry::default()
    }
}

fn kept(shares: &[Share]) -> Entry {
    let first = &shares[0];
    let mut ranks: Vec<_> = shares.iter().flat_map(Share::description).map(|it| it.rank).collect();
    ranks.sort_unstable();
    let entry = Entry {
        name: first.name.clone(),
        id: Some(first.id.clone()),
        user: user::user_name(),
        job_id: first.job_id,
        ranks,
        bytes: Some(shares.iter().map(|share| share.end().bytes).sum()),
        scratch: shares.iter().map(|share| share.dir.display().to_string()).collect(),
        ..Entry::default()
    };
    let description = match shares.iter().map(Share::description).collect::<Result<Vec<_>, _>>() {
        Ok(descriptions) => descriptions[0],
        Err(why) => {
            return Entry { state: State::Unreadable, error: Some(why.to_string()), ..entry };
        }
    };
    let destinations = description.outputs.iter().map(|it| it.destination.display().to_string());
    let error = shares.iter().find_map(|share| share.end().error);
    Entry {
        state: State::Kept,
        node_count: Some(description.nodes),
        started_unix_seconds: unix_seconds(description.began),
        expires_unix_seconds: shares.iter().filter_map(Share::expiry).min().and_then(unix_seconds),
        destinations: destinations.collect(),
        error: error.or(Some("it ended without a complete stage-out".to_owned())),
        rescue: first.dir.parent().map(|scratch| description.rescue_command(scratch)),
        ..entry
    }
}

fn unix_seconds(time: SystemTime) -> Option<u64> {
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}
