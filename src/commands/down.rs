//! `mayfly down`. Data that has not been staged out goes only with `--discard`.

use anyhow::{Result, anyhow};
use clap::Args;

use crate::instance::Instance;
use crate::options::Selection;
use crate::{lifecycle, transfers};

/// Stage out, then remove a file system. If stage-out fails, everything is kept
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly down --name work")]
pub(crate) struct Down {
    #[command(flatten)]
    selection: Selection,

    /// Remove it without staging out
    #[arg(long)]
    discard: bool,
}

impl Down {
    pub(crate) fn run(self) -> Result<()> {
        let instance = Instance::find_dead_or_alive(self.selection.name.as_deref())?;
        let plan = instance.plan();
        if !self.discard {
            if !instance.is_kept() && plan.transfers.has_way_out() {
                instance.discard()?;
                return Err(anyhow!("{} was killed before it could stage out", plan.name));
            }
            let deliveries = lifecycle::deliver(&instance, &mut || Ok(()))?;
            transfers::verdict(&deliveries).map_err(|error| kept(&plan.name, &error))?;
        }
        instance.discard()
    }
}

/// Adds to a failed stage-out what the user can do next.
pub(crate) fn kept(name: &str, error: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "{error:#}\nThe data is kept, and the daemons still run.\n  \
         To retry:           mayfly down --name {name}\n  \
         To copy elsewhere:  mayfly stage-out --name {name} PATH DEST\n  \
         To discard it:      mayfly down --name {name} --discard"
    )
}
