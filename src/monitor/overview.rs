//! The overview: what every node says of itself at one moment, and the sum of that.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use mayfly_daemon::activity::{Activity, TransferStatus};
use mayfly_daemon::control::{Bypass, NodeState, NodeStatus};
use serde::Serialize;

use super::benefit::Spared;
use crate::instance::{Instance, Role};
use crate::ui::units;

const HOSTS_SHOWN: usize = 8;

/// What `status --json` prints. The field names are a promise to users.
#[derive(Serialize)]
pub(crate) struct Overview {
    pub(crate) name: String,
    pub(crate) mount: PathBuf,
    pub(crate) copies: u8,
    started_unix_seconds: u64,
    pub(super) elapsed_seconds: f64,
    /// Of the nodes that are up.
    pub(super) activity: Activity,
    local_share: Option<f64>,
    pub(super) spared: Spared,
    pub(crate) nodes: Vec<NodeStatus>,
}

impl Overview {
    pub(crate) fn of(instance: &Instance) -> Result<Overview> {
        let spec = instance.spec();
        let mut nodes = match instance.status() {
            // If every daemon is here and none answers, that is the status.
            Err(_) if matches!(spec.role, Role::Local) => {
                (0..spec.nodes).map(|rank| NodeStatus { rank, ..NodeStatus::default() }).collect()
            }
            nodes => nodes?,
        };
        for node in &mut nodes {
            node.scratch.get_or_insert_with(|| spec.node_scratch(node.rank));
        }
        let activity = nodes.iter().fold(Activity::default(), |sum, node| sum.plus(&node.activity));
        let started = spec.began.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(Overview {
            name: spec.name.clone(),
            mount: spec.mount.clone(),
            copies: spec.copies,
            started_unix_seconds: started.as_secs(),
            elapsed_seconds: spec.age().as_secs_f64(),
            local_share: activity.local_share(),
            spared: Spared::of(&activity, &nodes),
            activity,
            nodes,
        })
    }

    /// Leaves only what users are promised. No difference can be taken after this.
    pub(crate) fn published(mut self) -> Overview {
        let of_nodes = self.nodes.iter_mut().map(|node| &mut node.activity);
        for activity in of_nodes.chain([&mut self.activity]) {
            activity.operations.values_mut().for_each(|latency| latency.forget_buckets());
        }
        self
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.nodes.iter().all(|node| node.state == NodeState::Up && !node.restarted)
    }

    pub(crate) fn sum(&self, figure: impl Fn(&NodeStatus) -> u64) -> u64 {
        self.nodes.iter().map(figure).fold(0, u64::saturating_add)
    }

    pub(crate) fn transfers(&self) -> impl Iterator<Item = &TransferStatus> {
        self.nodes.iter().flat_map(|node| &node.transfers)
    }

    /// A sentence for each way in which nodes are not as they should be.
    pub(super) fn troubles(&self) -> Vec<String> {
        const RANKS_SHOWN: usize = 8;
        let sentence = |what: &str, applies: fn(&NodeStatus) -> bool| {
            let nodes = self.nodes.iter().filter(|node| applies(node));
            let mut ranks: Vec<_> = nodes.map(|node| node.rank.to_string()).collect();
            if let more @ 1.. = ranks.len().saturating_sub(RANKS_SHOWN) {
                ranks.splice(RANKS_SHOWN.., [format!("and {more} more")]);
            }
            let noun = if ranks.len() == 1 { "node" } else { "nodes" };
            (!ranks.is_empty()).then(|| format!("{noun} {}: {what}", ranks.join(", ")))
        };
        [
            sentence("down, and not counted", |node| node.state == NodeState::Down),
            sentence("lost; the job goes on with the others", |node| node.lost),
            single_copies(self),
            sentence("slow to answer; check the load, disk and network there", |node| node.slow),
            sentence("restarted, and counted only since then", |node| node.restarted),
            sentence("a device is failing, and gets no new files", |node| {
                node.devices.iter().any(|it| it.errors > 0)
            }),
            unserved_programs(self),
            stray_writes(self),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

/// Says what another loss could take away, and for how long.
fn single_copies(overview: &Overview) -> Option<String> {
    let all = || overview.nodes.iter().map(|node| &node.single_copies);
    let names = overview.sum(|node| node.single_copies.single_copy_entries);
    let bytes = overview.sum(|node| node.single_copies.single_copy_bytes);
    let outlook = match all().filter_map(|it| it.recopy_seconds).reduce(f64::max) {
        _ if all().any(|it| it.recopy_lacks_room) => {
            "; no node has room for the second, so remove files that are not needed".into()
        }
        Some(seconds) => format!(
            "; the second is made in about {}",
            units::duration(Duration::from_secs_f64(seconds.ceil()))
        ),
        None => String::new(),
    };
    (names > 0 || bytes > 0).then(|| {
        format!(
            "only one copy of {} and {}{outlook}",
            units::count(names, "name"),
            units::size(bytes)
        )
    })
}

/// Names each program that had neither the shim nor FUSE.
fn unserved_programs(overview: &Overview) -> Option<String> {
    let programs = gather(overview, |bypass| &bypass.unserved_programs)?;
    Some(format!(
        "these programs cannot load the shim, and without FUSE did not see the mount: {programs}"
    ))
}

/// Names what programs have written to the real directory at the mount's path.
pub(crate) fn stray_writes(overview: &Overview) -> Option<String> {
    let names = gather(overview, |bypass| &bypass.beneath_mount)?;
    let nodes = overview.nodes.iter().filter(|node| !node.bypass.beneath_mount.is_empty());
    let hosts: BTreeSet<_> = nodes.filter_map(|node| node.host.as_deref()).collect();
    let mut hosts = Vec::from_iter(hosts);
    if hosts.len() > HOSTS_SHOWN {
        hosts.splice(HOSTS_SHOWN.., ["and others"]);
    }
    Some(format!(
        "a program without the shim wrote beneath the mount point, so this is not in the file \
         system and is not staged out: {names}; it is in the real folder {} on {}",
        overview.mount.display(),
        hosts.join(", ")
    ))
}

fn gather(overview: &Overview, list: fn(&Bypass) -> &Vec<String>) -> Option<String> {
    let names = overview.nodes.iter().flat_map(|node| list(&node.bypass)).map(String::as_str);
    let names = Vec::from_iter(names.collect::<BTreeSet<_>>());
    (!names.is_empty()).then(|| names.join(", "))
}
