//! Parts that need other surroundings than the benchmark was started in.
//!
//! Such a part runs in a copy of this program, which starts its own daemons and hands its report
//! back on its standard output.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::report::Report;
use crate::target::slurm_nodes;
use crate::{Options, Part};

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
}

impl Setting {
    /// The words that start a program in this setting, unless this process is in it already.
    pub(crate) fn wrapper(self) -> Option<Vec<String>> {
        let mut words = vec!["env".to_owned()];
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let job = names.filter(|name| name.starts_with("SLURM_"));
        words.extend(job.map(|name| format!("--unset={name}")));
        match self {
            Setting::OneMachine if slurm_nodes().is_some() => Some(words),
            Setting::Mpi if slurm_nodes().is_none() && !has_only_loopback() => {
                words.extend([format!("{CUT_OFF_VARIABLE}=1"), "unshare".into(), "--net".into()]);
                if !nix::unistd::geteuid().is_root() {
                    words.extend(["--map-current-user", "--keep-caps"].map(String::from));
                }
                let script = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@""#;
                words.extend(["sh", "-c", script, "sh"].map(String::from));
                Some(words)
            }
            _ => None,
        }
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

pub(crate) fn measure(part: Part, wrapper: &[String], report: &mut Report) -> Result<()> {
    let output = Command::new(&wrapper[0])
        .args(&wrapper[1..])
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(PART_VARIABLE, part.name())
        .stderr(Stdio::inherit())
        .output()?;
    if let Ok(measured) = serde_json::from_slice(&output.stdout) {
        report.append(measured);
    }
    ensure!(output.status.success(), "see the message above");
    Ok(())
}

/// The part that this process is a copy for.
pub(crate) fn assigned_part() -> Option<Part> {
    Part::from_str(&env::var(PART_VARIABLE).ok()?, false).ok()
}

pub(crate) fn serve(part: Part, mut options: Options) -> Result<()> {
    let mut report = Report::default();
    if env::var_os(CUT_OFF_VARIABLE).is_some() {
        // A client in user space, unlike a mount, cannot reach its servers from here.
        for (name, _) in std::mem::take(&mut options.prefix) {
            options.baseline.retain(|baseline| baseline.0 != name);
            report.note(format!(
                "{} leaves out {name}: start its servers and the benchmark in one network \
                 namespace that has only loopback",
                part.name()
            ));
        }
    }
    let (measure, _) = part.plan().context("not a single part")?;
    let measured = measure(&options, &mut report);
    serde_json::to_writer(std::io::stdout().lock(), &report)?;
    measured
}
