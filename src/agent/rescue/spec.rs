//! The spec and the transfers of a rescue, from the kept description and the user's options.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use mayfly_daemon::control::Verb;
use mayfly_staging::{InstancePaths, Location};

use super::options::RescueOptions;
use super::survey::KeptResults;
use crate::host::storage;
use crate::instance::kept::{Description, Output};
use crate::instance::{RescuedShare, Role, Route, Spec, Transfers, in_place, names};
use crate::slurm::environment::this_node;
use crate::ui::options::{Access, BARRIER_DEADLINE_DEFAULT, S3Options};

pub(super) fn transfers(description: &Description, options: &RescueOptions) -> Result<Transfers> {
    let base = storage::working_directory()?;
    let mut outputs = description.outputs.clone();
    if !options.stage_out.is_empty() {
        let output = |[path, destination]: &[OsString; 2]| Output {
            is_drain: false,
            is_buffer: false,
            path: path.clone(),
            destination: destination.clone(),
        };
        outputs = options.stage_out.as_chunks().0.iter().map(output).collect();
    } else if let Some(to) = &options.to {
        Location::parse(to, &base)?;
        outputs.sort_by(|one, other| one.path.cmp(&other.path));
        outputs.dedup_by(|below, top| {
            top.path == "." || Path::new(&below.path).starts_with(&top.path)
        });
        let is_alone = outputs.len() == 1;
        for output in &mut outputs {
            (output.destination, output.is_buffer) = (to.clone(), false);
            if !is_alone {
                output.destination.push(if to.as_bytes().ends_with(b"/") { "" } else { "/" });
                let real = in_place::real_path(output.path.as_bytes());
                let below = real.and_then(|real| real.strip_prefix("/").ok());
                output.destination.push(below.map_or(&*output.path, Path::as_os_str));
            }
        }
    }
    let is_as_asked = options.to.is_none() && options.stage_out.is_empty();
    let manifest = description.manifest.as_ref().filter(|_| is_as_asked).map(Path::new);
    let mut transfers = Transfers::empty(&options.s3, manifest, &base);
    let jobs_keys = S3Options {
        s3_credentials: description.s3_credentials.clone().map(Into::into),
        s3_instance_credentials: description.s3_instance_credentials,
    };
    transfers.inherit_s3(&Transfers::empty(&jobs_keys, None, &base));
    transfers.default_to(&description.s3_settings);
    for Output { is_drain, is_buffer, path, destination } in outputs {
        if is_buffer {
            transfers.add_kept_buffer(&path, Location::parse(&destination, &base)?);
            continue;
        }
        let verb = if is_drain { Verb::StartDrain } else { Verb::StageOut };
        transfers.add(verb, &[path, destination], &base, &[mount_of(description)?])?;
    }
    Ok(transfers)
}

/// Where the job had its mount. A rescue has none.
fn mount_of(description: &Description) -> Result<&Path> {
    Ok(description.mounts.first().context("the description names no mount")?)
}

pub(super) fn build(
    found: &KeptResults,
    description: &Description,
    transfers: Transfers,
    options: &RescueOptions,
) -> Result<Spec> {
    let mut rescued = Vec::new();
    for share in &found.shares {
        let (host, scratch) = (share.host.clone(), share.dir.clone());
        rescued.push(RescuedShare { rank: share.description()?.rank, host, scratch });
    }
    let interface = options.interface.clone().or(match &description.route {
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
            .chain([names::dir_of(&name)])
            .collect(),
        exports: transfers.exports(),
        datasets: Vec::new(),
    };
    for (path, source) in &description.datasets {
        paths.datasets.push((path.clone(), Location::parse(source, Path::new("/"))?));
    }
    Ok(Spec {
        role: if is_here { Role::Local } else { Role::Step { interface } },
        nodes: description.nodes,
        dir: names::dir_of(&name),
        name,
        scratch: found.first().dir.parent().context("a share has no folder")?.to_owned(),
        further_scratch: Vec::new(),
        mount: mount_of(description)?.to_owned(),
        shared_mount: Default::default(),
        shim: None,
        access: Access::Preload,
        allow_other: false,
        capacity_bytes: Some(u64::MAX / 2),
        memory_bytes: description.memory_bytes,
        copies: description.copies,
        threads: None,
        source_rate_bytes: None,
        encrypt: Default::default(),
        deadline: description.deadline,
        barrier_deadline: BARRIER_DEADLINE_DEFAULT,
        transfers,
        monitoring: Default::default(),
        began: std::time::SystemTime::now(),
        job: None,
        retention: Default::default(),
        rescued,
        rescued_paths: Some(paths),
    })
}
