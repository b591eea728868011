//! Parts that need other surroundings than the benchmark was started in.
//!
//! Such a part runs in a copy of this program, which starts its own daemons and hands its report
//! back on its standard output.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::options::{Options, slurm_nodes};
use crate::report::Report;

const PART_VARIABLE: &str = "BENCH_PART";
/// Set where the benchmark has made a network namespace.
const CUT_OFF_VARIABLE: &str = "BENCH_CUT_OFF";

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Anywhere,
    /// In a Slurm job it uses only this node.
    OneMachine,
    /// MPI's launchers listen on every interface, so on one machine they get only loopback.
    Mpi,
    /// A network and mounts of its own, so that the scale model vanishes with the process.
    Private,
}

impl Setting {
    /// The words that start a program in this setting, unless this process is in it already.
    pub(crate) fn wrapper(self) -> Option<Vec<String>> {
        let mut words = vec!["env".to_owned()];
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let job = names.filter(|name| name.starts_with("SLURM_"));
        words.extend(job.map(|name| format!("--unset={name}")));
        let is_root = nix::unistd::geteuid().is_root();
        match self {
            Setting::OneMachine if slurm_nodes().is_some() => {}
            Setting::Mpi if slurm_nodes().is_none() && !has_only_loopback() => {
                words.extend([format!("{CUT_OFF_VARIABLE}=1"), "unshare".into(), "--net".into()]);
                if !is_root {
                    words.extend(["--map-current-user", "--keep-caps"].map(String::from));
                }
                let script = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@""#;
                words.extend(["sh", "-c", script, "sh"].map(String::from));
            }
            Setting::Private if is_root => {
                words.extend(["unshare", "--net", "--mount"].map(String::from));
            }
            _ => return None,
        }
        Some(words)
    }
}

fn has_only_loopback() -> bool {
    use nix::net::if_::InterfaceFlags;
    nix::ifaddrs::getifaddrs().is_ok_and(|mut interfaces| {
        interfaces.all(|interface| {
            interface.flags.contains(InterfaceFlags::IFF_LOOPBACK)
                || !interface.flags.contains(InterfaceFlags::IFF_UP)
        })
    })
}

pub(crate) fn measure(part: &str, wrapper: &[String], report: &mut Report) -> Result<()> {
    let output = Command::new(&wrapper[0])
        .args(&wrapper[1..])
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(PART_VARIABLE, part)
        .stderr(Stdio::inherit())
        .output()?;
    if let Ok(measured) = serde_json::from_slice(&output.stdout) {
        *report = measured;
    }
    ensure!(output.status.success(), "see the message above");
    Ok(())
}

/// The part that this process is a copy for.
pub(crate) fn assigned_part() -> Option<String> {
    env::var(PART_VARIABLE).ok()
}

pub(crate) fn serve(
    mut options: Options,
    measure: fn(&Options, &mut Report) -> Result<()>,
) -> Result<()> {
    let mut report = Report::default();
    if env::var_os(CUT_OFF_VARIABLE).is_some() {
        // A client in user space, unlike a mount, cannot reach its servers from here.
        for (name, _) in std::mem::take(&mut options.prefix) {
            options.baseline.retain(|baseline| baseline.0 != name);
            report.note(format!(
                "MPI tools leave out {name}: start its servers and the benchmark in one network \
                 namespace that has only loopback"
            ));
        }
    }
    let measured = measure(&options, &mut report);
    serde_json::to_writer(std::io::stdout().lock(), &report)?;
    measured
}
