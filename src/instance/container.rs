//! What a container needs to be attached: folders at their own paths, and variables.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::process;

use super::Instance;
use super::role::Role;
use super::spec::Spec;
use crate::slurm::job_dirs::state_dir;

/// Apptainer adds its binds to those of `APPTAINER_BIND`, which users set themselves.
const APPTAINER_BINDS: &str = "APPTAINER_BINDPATH";
const APPTAINER_DIR: &str = "/.mayfly";

type Variables = [(String, OsString)];

/// Every node of the instance has these, so a task can take them from another node.
fn folders(spec: &Spec) -> Vec<String> {
    let mut all =
        vec![spec.job.as_ref().map_or(spec.dir.clone(), |job| state_dir(job.attempt.job_id))];
    match (&spec.job, &spec.role) {
        // The hooks give a job's folders another name on each node.
        (Some(_), _) => all.extend(
            spec.scratches().iter().filter_map(|it| Some(it.ancestors().nth(2)?.to_owned())),
        ),
        (None, Role::Local) => {
            for scratch in (0..spec.nodes).map(|rank| spec.node_scratch(rank)) {
                all.extend(process::further_devices(&scratch).into_iter().chain([scratch]));
            }
        }
        (None, _) => all.extend(spec.scratches()),
    }
    // The shim needs no mount, and a runtime that is root cannot bind a user's FUSE.
    all.push(spec.shim.as_deref().and_then(Path::parent).unwrap_or(&spec.mount).to_owned());
    all.sort();
    all.dedup_by(|inner: &mut PathBuf, outer| inner.starts_with(outer));
    all.iter().map(|path| path.to_string_lossy().into()).collect()
}

/// No runtime's lists can quote these.
fn can_be_listed(folder: &str) -> bool {
    !folder.contains([',', ':'])
}

/// The variables that have Apptainer bind the folders, and pass `variables` on in any case.
pub(super) fn for_apptainer(spec: &Spec, variables: &Variables) -> Vec<(String, OsString)> {
    let mut own = folders(spec);
    if !own.iter().all(|it| can_be_listed(it)) {
        return Vec::new();
    }
    // It shows /dev by itself. With --contain it does not, and can bind nothing there either.
    let (dir, is_in_dev) = (spec.dir.to_string_lossy(), spec.dir.starts_with("/dev"));
    own.retain(|folder| !folder.starts_with("/dev/"));
    own.extend(is_in_dev.then(|| format!("{dir}:{APPTAINER_DIR}")));
    let inside = |value: &OsString| match value.to_str() {
        Some(text) if is_in_dev => {
            text.replace(&format!("{dir}/"), &format!("{APPTAINER_DIR}/")).into()
        }
        _ => value.clone(),
    };
    let others = env::var(APPTAINER_BINDS).unwrap_or_default();
    let others = others.split(',').filter(|it| {
        !it.is_empty() && !it.ends_with(APPTAINER_DIR) && !own.iter().any(|own| own == it)
    });
    let binds = Vec::from_iter(others.chain(own.iter().map(String::as_str))).join(",");
    let passed =
        variables.iter().map(|(name, value)| (format!("APPTAINERENV_{name}"), inside(value)));
    passed.chain([(APPTAINER_BINDS.into(), binds.into())]).collect()
}

/// Puts into a runtime's command line the options that attach its container.
pub(crate) fn add_options(
    instance: &Instance,
    variables: &Variables,
    command: &mut Vec<OsString>,
) -> Result<()> {
    let mut folders = folders(instance.spec());
    let position = |word: &str| command.iter().position(|it| it == word);
    let assignment = |(name, value): &(String, OsString)| format!("{name}={}", value.display());
    let runtime = Path::new(&command[0]).file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        runtime == "bwrap" || folders.iter().all(|it| can_be_listed(it)),
        "{runtime} cannot bind a path with , or : in it; choose another --scratch"
    );
    let (at, options): (usize, Vec<String>) = match &*runtime {
        "apptainer" => (1, Vec::new()),
        "bwrap" => {
            let binds = folders.iter().flat_map(|it| ["--bind", it, it].map(String::from));
            let set = variables.iter().flat_map(|(name, value)| {
                ["--setenv".into(), name.clone(), value.display().to_string()]
            });
            // Last, or the user's own options would cover them.
            (
                position("--").context("put -- between bwrap's options and the program")?,
                binds.chain(set).collect(),
            )
        }
        "ch-run" => {
            let binds = folders.iter().map(|it| format!("--bind={it}:{it}"));
            let set = variables.iter().map(|it| format!("--set-env={}", assignment(it)));
            (1, ["--write-fake".into()].into_iter().chain(binds).chain(set).collect())
        }
        "podman" | "podman-hpc" | "docker" => {
            let binds = folders.iter().map(|it| format!("--volume={it}:{it}"));
            let set = variables.iter().map(|it| format!("--env={}", assignment(it)));
            (
                1 + position("run").with_context(|| format!("write {runtime} run"))?,
                binds.chain(set).collect(),
            )
        }
        "srun" => {
            // pyxis runs the task prolog in the container, and that runs this binary.
            if instance.spec().job.is_some() {
                folders.push(env::current_exe()?.to_string_lossy().into());
            }
            let binds = Vec::from_iter(folders.iter().map(|it| format!("{it}:{it}"))).join(",");
            let names = Vec::from_iter(variables.iter().map(|it| &it.0[..])).join(",");
            (1, vec![format!("--container-mounts={binds}"), format!("--container-env={names}")])
        }
        _ => bail!(
            "{runtime} is none of apptainer, bwrap, ch-run, docker, podman and srun; have it bind {} at the same paths, and set {}",
            folders.join(" "),
            Vec::from_iter(variables.iter().map(assignment)).join(" ")
        ),
    };
    command.splice(at..at, options.into_iter().map(OsString::from));
    Ok(())
}
