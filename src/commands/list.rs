//! `mayfly list`.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use clap::Args;
use mayfly_staging::printable;

use crate::agent::hooks::helper;
use crate::instance::kept::Search;
use crate::instance::{Entry, inventory};
use crate::ui::{json, output, units};

/// Show this machine's instances and kept results. Root sees everyone's
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly list
  srun --nodelist='gpu[01-04]' mayfly list --json")]
pub(super) struct List {
    /// Look in this scratch too
    #[arg(long, value_name = "DIR", env = "MAYFLY_SCRATCH", hide_env_values = true)]
    scratch: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl List {
    pub(super) fn run(self) -> Result<()> {
        let search = Search::new(self.scratch.as_deref());
        let mut entries = inventory::take(&search);
        if nix::unistd::geteuid().is_root() {
            entries.extend(helper::others_inventories(&search));
        }
        entries.sort_by_key(|entry| entry.started_unix_seconds);
        Ok(output::print(match self.json {
            true => json::document(serde_json::json!({ "instances": entries }))?,
            false if entries.is_empty() => "no instances and no kept results\n".to_owned(),
            false => table(&entries),
        })?)
    }
}

fn table(entries: &[Entry]) -> String {
    let header =
        ["NAME", "USER", "JOB", "STATE", "NODES", "SIZE", "EXPIRES", "ID"].map(String::from);
    let rows: Vec<_> = [header].into_iter().chain(entries.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let mut lines = Vec::new();
    for (row, entry) in rows.iter().zip([None].into_iter().chain(entries.iter().map(Some))) {
        let cell = |(column, text)| format!("{text:0$}", width(column).unwrap_or(0));
        lines.push(row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  "));
        let Some(Entry { error, rescue, .. }) = entry else { continue };
        lines.extend(error.iter().flat_map(|it| it.lines().take(2)).map(|it| format!("  {it}")));
        lines.extend(rescue.iter().map(|command| format!("  To stage it out: {command}")));
    }
    lines.iter().map(|line| printable(line.trim_end().as_bytes()) + "\n").collect()
}

fn row(entry: &Entry) -> [String; 8] {
    let time_left = |expiry| {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        format!("in {}", units::duration(Duration::from_secs(expiry).saturating_sub(now)))
    };
    [
        Some(entry.name.clone()),
        Some(entry.user.clone()),
        entry.job_id.map(|id| id.to_string()),
        Some(entry.state.to_string()),
        entry.node_count.map(|all| format!("{}/{all}", entry.ranks.len())),
        entry.bytes.map(units::short_size),
        entry.expires_unix_seconds.map(time_left),
        entry.id.clone(),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}
