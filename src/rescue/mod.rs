//! A rescue: daemons start again on kept results, stage them out, and end.
//!
//! The [`survey`] finds the shares. The daemons have their old ranks, wherever the shares are now,
//! and a new secret. They serve no program. What they fail to save stays kept, until its old expiry.

mod meeting;
mod newer;
pub(crate) mod survey;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use mayfly_daemon::control::{Note, Verb};
use mayfly_daemon::staging::{InstancePaths, Location};

use self::survey::Found;
use crate::delivery::{self, Delivered};
use crate::instance::Instance;
use crate::kept::description::{Description, Output};
use crate::launch::{Launch, Membership};
use crate::options::{Access, S3Options};
use crate::plan::{self, BARRIER_DEADLINE_DEFAULT, Layout, Plan, RescuedShare, Route};
use crate::signals::{Received, Signals};
use crate::slurm::environment::this_node;
use crate::transfers::Transfers;
use crate::{job_result, monitor, program, storage, units};

/// What the user may choose in a rescue.
#[derive(Args, Default)]
pub(crate) struct Choices {
    /// Stage out to DEST, not to the job's destination. Of several PATHs, each goes to DEST/PATH
    #[arg(long, value_name = "DEST")]
    to: Option<OsString>,

    /// Copy PATH to DEST, in place of what the job asked for. May repeat
    #[arg(long, num_args = 2, value_names = ["PATH", "DEST"], conflicts_with = "to")]
    stage_out: Vec<OsString>,

    /// Replace files at the destination that are newer than the job
    #[arg(long)]
    overwrite: bool,

    /// Save what can be saved though nodes are missing
    #[arg(long)]
    partial: bool,

    /// The network interface on which the daemons talk [default: the job's]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,

    /// After `mayfly daemon`: a secret that the machines share [default: the job's file]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,

    #[command(flatten)]
    s3: S3Options,

    /// The job has failed, so it may not have got as far as writing a PATH.
    #[arg(skip)]
    excuse_absent: bool,
}

/// Stages out what has been `found`, and removes it if all has arrived.
pub(crate) fn rescue(found: &Found, choices: &Choices, signals: &Signals) -> Result<()> {
    let description = found.description()?;
    let transfers = transfers(description, choices)?;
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
        return stage_out(&instance, found, &transfers, choices, signals)
            .and_then(|is_saved| if is_saved { instance.discard() } else { Ok(()) });
    }
    let plan = plan(found, description, transfers, choices)?;
    if matches!(description.route, Route::Daemon { .. }) && !found.missing().is_empty() {
        return meeting::rescue(found, plan, choices, signals);
    }
    check_missing(description, &found.missing(), choices)?;
    let launch = Launch::start(&plan, Membership::fresh()?, signals)?;
    conclude(launch, found, choices, signals)
}

/// Takes the place of the final stage-out of an instance whose daemons were killed.
///
/// Returns nothing if no share of it is left. With `excuse_absent`, a missing PATH is no failure.
pub(crate) fn after_kill(
    instance: &Instance,
    excuse_absent: bool,
    signals: &Signals,
) -> Option<Result<()>> {
    let rescued = match survey::of_instance(instance, true) {
        Ok(found) => {
            let found = found?;
            let name = &instance.plan().name;
            program::say(format_args!("{name} has lost daemons; they start again to stage out"));
            found.description().and_then(|description| {
                let choices = Choices::default();
                check_missing(description, &found.missing(), &choices)?;
                let plan = plan(&found, description, instance.plan().transfers.clone(), &choices)?;
                let launch = Launch::start(&plan, Membership::fresh()?, signals)?;
                let choices = Choices { excuse_absent, ..choices };
                conclude(launch, &found, &choices, signals)
            })
        }
        Err(error) => Err(error),
    };
    Some(rescued.map_err(|error| anyhow!("{error:#}\n{}", instance.advice())))
}

/// Stages out, and ends the daemons of a rescue.
fn conclude(launch: Launch, found: &Found, choices: &Choices, signals: &Signals) -> Result<()> {
    let instance = &launch.instance;
    match stage_out(instance, found, &instance.plan().transfers, choices, signals) {
        Ok(true) => launch.discard(),
        Ok(false) => launch.stop(),
        Err(error) => {
            if let Err(error) = monitor::logs::keep(instance, true) {
                program::say(format_args!("{error:#}"));
            }
            launch.stop().and(Err(error))
        }
    }
}

/// Returns whether nothing is left that is worth keeping.
fn stage_out(
    instance: &Instance,
    found: &Found,
    transfers: &Transfers,
    choices: &Choices,
    signals: &Signals,
) -> Result<bool> {
    transfers.check_on_request(&instance.plan().instance_paths())?;
    if !choices.overwrite {
        newer::refuse(instance, transfers, found.last_change())?;
    }
    let delivered =
        delivery::finish(instance, transfers, &mut || signals.check(Received::asks_to_end))?;
    let is_chosen = !choices.stage_out.is_empty();
    // A job that has written nothing at all has lost nothing.
    delivered.verdict_excusing(choices.excuse_absent || !is_chosen && delivered.is_all_saved())?;
    if is_chosen && !delivered.has_nothing_else() {
        program::say(rest_of(&delivered, found.name()));
        return Ok(false);
    }
    job_result::write_rescue(found.first(), &delivered);
    Ok(true)
}

fn rest_of(delivered: &Delivered, name: &str) -> String {
    let rest = delivered.describe_unsaved();
    format!("{name} stays kept, since {rest}; `mayfly rescue {name} --discard` removes it")
}

/// With two copies, each rank's successor has all that it had.
fn is_whole_without(description: &Description, missing: &[u16]) -> bool {
    let has_copy = |rank: &u16| !missing.contains(&((rank + 1) % description.nodes));
    missing.iter().all(|rank| description.copies > 1 && has_copy(rank))
}

fn check_missing(description: &Description, missing: &[u16], choices: &Choices) -> Result<()> {
    if choices.partial || is_whole_without(description, missing) {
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

fn transfers(description: &Description, choices: &Choices) -> Result<Transfers> {
    let base = storage::working_directory()?;
    let mut outputs = description.outputs.clone();
    if !choices.stage_out.is_empty() {
        let output = |[path, destination]: &[OsString; 2]| Output {
            is_drain: false,
            path: path.clone(),
            destination: destination.clone(),
        };
        outputs = choices.stage_out.as_chunks().0.iter().map(output).collect();
    } else if let Some(to) = &choices.to {
        Location::parse(to, &base)?;
        outputs.sort_by(|one, other| one.path.cmp(&other.path));
        outputs.dedup_by(|below, top| {
            top.path == "." || Path::new(&below.path).starts_with(&top.path)
        });
        let is_alone = outputs.len() == 1;
        for output in &mut outputs {
            output.destination = to.clone();
            if !is_alone {
                output.destination.push(if to.as_bytes().ends_with(b"/") { "" } else { "/" });
                output.destination.push(&output.path);
            }
        }
    }
    let is_as_asked = choices.to.is_none() && choices.stage_out.is_empty();
    let manifest = description.manifest.as_ref().filter(|_| is_as_asked).map(Path::new);
    let mut transfers = Transfers::empty(&choices.s3, manifest, &base);
    let jobs_keys = S3Options {
        s3_credentials: description.s3_credentials.clone().map(Into::into),
        s3_instance_credentials: description.s3_instance_credentials,
    };
    transfers.inherit_s3(&Transfers::empty(&jobs_keys, None, &base));
    transfers.default_to(&description.s3_settings);
    for Output { is_drain, path, destination } in outputs {
        let verb = if is_drain { Verb::StartDrain } else { Verb::StageOut };
        transfers.add(verb, &[path, destination], &base, &[mount_of(description)?])?;
    }
    Ok(transfers)
}

/// Where the job had its mount. A rescue has none.
fn mount_of(description: &Description) -> Result<&Path> {
    Ok(description.mounts.first().context("the description names no mount")?)
}

fn plan(
    found: &Found,
    description: &Description,
    transfers: Transfers,
    choices: &Choices,
) -> Result<Plan> {
    let mut rescued = Vec::new();
    for share in &found.shares {
        let (host, scratch) = (share.host.clone(), share.folder.clone());
        rescued.push(RescuedShare { rank: share.description()?.rank, host, scratch });
    }
    let interface = choices.interface.clone().or(match &description.route {
        Route::Slurm { interface, .. } | Route::Daemon { interface, .. } => interface.clone(),
        Route::Local => None,
    });
    let is_here = rescued.iter().all(|share| share.host == this_node());
    let name = format!("rescue-{}", found.first().id);
    let mut paths = InstancePaths {
        mounts: description.mounts.clone(),
        private: rescued
            .iter()
            .map(|it| it.scratch.clone())
            .chain([plan::folder_of(&name)])
            .collect(),
        exports: transfers.exports(),
        datasets: Vec::new(),
    };
    for (path, source) in &description.datasets {
        paths.datasets.push((path.clone(), Location::parse(source, Path::new("/"))?));
    }
    Ok(Plan {
        layout: if is_here { Layout::Local } else { Layout::Step { interface } },
        nodes: description.nodes,
        folder: plan::folder_of(&name),
        name,
        scratch: found.first().folder.parent().context("a share has no folder")?.to_owned(),
        mount: mount_of(description)?.to_owned(),
        shim: None,
        access: Access::Preload,
        allow_other: false,
        capacity_bytes: Some(u64::MAX / 2),
        memory_bytes: description.memory_bytes,
        copies: description.copies,
        deadline: description.deadline,
        barrier_deadline: BARRIER_DEADLINE_DEFAULT,
        transfers,
        monitoring: Default::default(),
        began: std::time::SystemTime::now(),
        job: None,
        keeping: Default::default(),
        rescued,
        rescued_paths: Some(paths),
    })
}
