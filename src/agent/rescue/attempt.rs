//! A rescue's stage-out, and the checks that come before it.

use anyhow::{Result, bail};
use mayfly_daemon::control::Request;

use super::newer;
use super::options::RescueOptions;
use super::survey::KeptResults;
use crate::agent::launcher::Launch;
use crate::agent::membership::Membership;
use crate::agent::protocol::ShutdownRequest;
use crate::host::signals::{Received, Signals};
use crate::instance::kept::Description;
use crate::instance::{Instance, Route, Spec, StageOutResult, Transfers, staging};
use crate::monitor::logs;
use crate::ui::{output, units};

/// Starts the daemons on all that has been found, stages out, and ends them.
pub(super) fn run(
    spec: &Spec,
    found: &KeptResults,
    options: &RescueOptions,
    signals: &Signals,
) -> Result<()> {
    let (description, launch) =
        (found.description()?, Launch::start(spec, Membership::fresh()?, signals)?);
    match check_missing(&launch.instance, description, &found.missing(), options) {
        Ok(()) => stage_out_and_stop(launch, found, options, signals),
        Err(error) => launch.end(ShutdownRequest::Stop).and(Err(error)),
    }
}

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

/// Only the daemons know where the copies are after a loss.
pub(super) fn check_missing(
    instance: &Instance,
    description: &Description,
    missing: &[u16],
    options: &RescueOptions,
) -> Result<()> {
    if options.partial
        || missing.is_empty()
        || instance.ask(&Request::IsWholeWithout { ranks: missing.into() })?
    {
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
