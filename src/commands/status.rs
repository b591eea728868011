//! `mayfly status`.

use anyhow::Result;
use clap::Args;

use crate::instance::Instance;
use crate::monitor::overview::Overview;
use crate::monitor::table;
use crate::ui::options::Selection;
use crate::ui::{json, output};

/// Show each node's state, what it holds, and what its programs have done
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly status --name work --json | jq '.nodes[].stored_bytes'")]
pub(super) struct Status {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Status {
    pub(super) fn run(self) -> Result<()> {
        let overview = Overview::of(&Instance::find(self.selection.name.as_deref())?)?;
        let text = match self.json {
            true => json::document(overview.published())?,
            false => table::sums(&overview).join("\n") + "\n",
        };
        Ok(output::print(text)?)
    }
}
