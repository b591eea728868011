//! A rescue's stage-out, and the checks that come before it.

use anyhow::{Result, bail};

use super::newer;
use super::options::RescueOptions;
use super::survey::KeptResults;
use crate::agent::launcher::Launch;
use crate::agent::protocol::ShutdownRequest;
use crate::host::signals::{Received, Signals};
use crate::instance::kept::Description;
use crate::instance::{Instance, Route, StageOutResult, Transfers, staging};
use crate::monitor::logs;
use crate::ui::{output, units};

/// Stages out, and ends the daemons of a rescue.
pub(super) fn stage_out_and_stop(
    launch: Launch,
    found: &KeptResults,
    options: &RescueOptions,
    signals: &Signals,
) -> Result<()> {
    let instance = &launch.instance;
    match stage_out(instance, found, &instance.spec().transfers, options, signals) {
        Ok(true) => launch.end(ShutdownRequest::Discard),
        Ok(false) => launch.end(ShutdownRequest::Stop),
        Err(error) => {
            if let Err(error) = logs::keep(instance, true) {
                output::say_error(&error);
            }
            launch.end(ShutdownRequest::Stop).and(Err(error))
        }
    }
}

/// Returns whether nothing is left that is worth keeping.
pub(super) fn stage_out(
    instance: &Instance,
    found: &KeptResults,
    transfers: &Transfers,
    options: &RescueOptions,
    signals: &Signals,
) -> Result<bool> {
    transfers.check_on_request(&instance.spec().instance_paths())?;
    if !options.overwrite {
        newer::refuse(instance, transfers, found.last_change())?;
    }
    let staged =
        staging::finish(instance, transfers, &mut || signals.check(Received::asks_to_end))?;
    let is_chosen = !options.stage_out.is_empty();
    // A job that has written nothing at all has lost nothing.
    staged.verdict_excusing(options.excuse_absent || !is_chosen && staged.is_all_saved())?;
    if is_chosen && !staged.has_nothing_else() {
        output::say(rest_of(&staged, found.name()));
        return Ok(false);
    }
    if let Some(result) = found.first().job_result() {
        result.write_rescue(&staged.copy_results());
    }
    Ok(true)
}

fn rest_of(staged: &StageOutResult, name: &str) -> String {
    let rest = staged.describe_unsaved();
    format!("{name} stays kept, since {rest}; `mayfly rescue {name} --discard` removes it")
}

/// With two copies, each rank's successor has all that it had.
fn is_whole_without(description: &Description, missing: &[u16]) -> bool {
    let has_copy = |rank: &u16| !missing.contains(&((rank + 1) % description.nodes));
    missing.iter().all(|rank| description.copies > 1 && has_copy(rank))
}

pub(super) fn check_missing(
    description: &Description,
    missing: &[u16],
    options: &RescueOptions,
) -> Result<()> {
    if options.partial || is_whole_without(description, missing) {
        return Ok(());
    }
    let remedy = match &description.route {
        Route::Local => "name their place with --scratch".to_owned(),
        Route::Slurm { node_list, .. } => format!("run this in an allocation of {node_list}"),
        Route::Daemon { .. } => "run this on each of the machines at once".to_owned(),
    };
    bail!(
        "{} had {}, and the data of nodes {missing:?} is not here; {remedy}, or give --partial to \
         save what the others hold",
        description.label.name,
        units::count(description.nodes.into(), "node"),
    )
}
