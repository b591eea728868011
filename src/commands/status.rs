//! `mayfly status`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mayfly_daemon::control::{NodeState, NodeStatus, Request};
use serde::Serialize;

use super::stage::drain_line;
use crate::instance::Instance;
use crate::options::Selection;
use crate::plan::Layout;
use crate::{program, units};

/// Show each node's state, and what it holds
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly status --name work --json | jq '.nodes[].stored_bytes'")]
pub(crate) struct Status {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What `--json` prints. The field names are a promise to users.
#[derive(Serialize)]
pub(crate) struct Overview {
    pub(crate) name: String,
    pub(crate) mount: PathBuf,
    pub(crate) copies: u8,
    pub(crate) nodes: Vec<NodeStatus>,
}

impl Status {
    pub(crate) fn run(self) -> Result<()> {
        let overview = Overview::of(&Instance::find(self.selection.name.as_deref())?)?;
        let text = match self.json {
            true => serde_json::to_string_pretty(&overview)? + "\n",
            false => overview.table(),
        };
        Ok(program::print(text)?)
    }
}

impl Overview {
    pub(crate) fn of(instance: &Instance) -> Result<Overview> {
        let plan = instance.plan();
        let mut nodes: Vec<NodeStatus> = match instance.ask(&Request::Status) {
            // If every daemon is here and none answers, that is the status.
            Err(_) if matches!(plan.layout, Layout::Local) => {
                (0..plan.nodes).map(|rank| NodeStatus { rank, ..NodeStatus::default() }).collect()
            }
            nodes => nodes?,
        };
        for node in &mut nodes {
            node.scratch.get_or_insert_with(|| plan.node_scratch(node.rank));
        }
        Ok(Overview {
            name: plan.name.clone(),
            mount: plan.mount.clone(),
            copies: plan.copies,
            nodes,
        })
    }

    fn table(&self) -> String {
        let head = ["NODE", "STATE", "HOST", "PID", "ENTRIES", "STORED", "CACHED", "CAPACITY"];
        let mut rows = vec![head.map(String::from).to_vec()];
        rows.extend(self.nodes.iter().map(row));
        let width = |column| rows.iter().filter_map(|row| row.get(column).map(String::len)).max();
        let widths: Vec<usize> = (0..head.len()).filter_map(width).collect();

        let mut text = format!("{} at {}\n", self.name, self.mount.display());
        for row in &rows {
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}"));
            let _ = writeln!(text, "{}", cells.collect::<Vec<_>>().join("  "));
        }
        text.extend(self.nodes.iter().flat_map(|node| &node.staging.drains).map(drain_line));
        text
    }
}

fn row(node: &NodeStatus) -> Vec<String> {
    if node.state == NodeState::Down {
        return vec![node.rank.to_string(), "down".to_owned()];
    }
    vec![
        node.rank.to_string(),
        if node.slow { "slow" } else { "up" }.to_owned(),
        node.host.clone().unwrap_or_default(),
        node.pid.unwrap_or_default().to_string(),
        node.entries.to_string(),
        units::size(node.stored_bytes),
        units::size(node.cached_bytes),
        units::size(node.capacity_bytes),
    ]
}
