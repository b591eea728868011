//! A rescue: daemons start again on kept results, stage them out, and end.
//!
//! The [`survey`] finds the shares. The daemons have their old ranks, wherever the shares are now,
//! and a new secret. They serve no program. What they fail to save stays kept, until its old
//! expiry.

mod attempt;
mod newer;
mod options;
mod rendezvous;
mod spec;
pub(crate) mod survey;

use anyhow::{Context, Result, anyhow};
use mayfly_daemon::control::Note;

use self::survey::KeptResults;
use super::protocol::ShutdownRequest;
use super::{outcome, stop};
use crate::host::signals::Signals;
use crate::instance::{Instance, Route};
use crate::ui::output;

pub(crate) use self::options::RescueOptions;
pub(crate) use self::survey::Query;
/// Stages out what has been `found`, and removes it if all has arrived.
pub(crate) fn rescue(
    found: &KeptResults,
    options: &RescueOptions,
    signals: &Signals,
) -> Result<()> {
    let description = found.description()?;
    let transfers = spec::transfers(description, options)?;
    if found.is_in_use() {
        // Its stage-out has failed, and it has stayed up for a retry.
        let name = &description.label.name;
        let instance =
            Instance::find(Some(name)).ok().filter(|it| it.note(Note::Unsaved).is_some());
        let instance = instance.with_context(|| {
            format!(
                "{name} is still running, or being rescued; `mayfly down --name {name}` ends it"
            )
        })?;
        return attempt::stage_out(&instance, found, &transfers, options, signals).and_then(
            |is_saved| {
                if is_saved {
                    stop::everywhere(&instance, ShutdownRequest::Discard)
                } else {
                    Ok(())
                }
            },
        );
    }
    let spec = spec::build(found, description, transfers, options)?;
    if matches!(description.route, Route::Daemon { .. }) && !found.missing().is_empty() {
        return rendezvous::rescue(found, spec, options, signals);
    }
    attempt::run(&spec, found, options, signals)
}

/// Takes the place of a final stage-out that has failed with `error`, since daemons were killed.
///
/// With `excuse_absent`, a missing PATH is no failure.
pub(crate) fn after_kill(
    instance: &Instance,
    error: anyhow::Error,
    excuse_absent: bool,
    signals: &Signals,
) -> Result<()> {
    let revive = |found: KeptResults| {
        let name = &instance.spec().name;
        output::say(format_args!("{name} has lost daemons; they start again to stage out"));
        let description = found.description()?;
        let options = RescueOptions { excuse_absent, ..RescueOptions::default() };

        let spec = spec::build(&found, description, instance.spec().transfers.clone(), &options)?;
        attempt::run(&spec, &found, &options, signals)
    };
    let rescued = match survey::of_instance(instance, true).transpose() {
        Some(found) => {
            found.and_then(revive).map_err(|it| anyhow!("{it:#}\n{}", instance.advice()))
        }
        None => Err(error),
    };
    rescued.inspect_err(|error| outcome::log(instance, error))
}
