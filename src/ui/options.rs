//! The START options, which `run`, `up`, `daemon` and a Slurm job's comment share.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use mayfly_protocol::limits::NODES_MAX;
use serde::{Deserialize, Serialize};

use super::units;
use super::view_options::ViewOptions;

const NAME_BYTES_MAX: usize = 48;
pub(crate) const CAPACITY_MIN_BYTES: u64 = 1 << 20;
const MEMORY_MIN_BYTES: u64 = 16 << 20;
const DEADLINE_MIN: Duration = Duration::from_secs(1);

pub(crate) const MEMORY_DEFAULT_BYTES: u64 = 512 << 20;
pub(crate) const DEADLINE_DEFAULT: Duration = Duration::from_secs(20);
pub(crate) const BARRIER_DEADLINE_DEFAULT: Duration = Duration::from_secs(60);
pub(crate) const KEEP_FOR_DEFAULT: Duration = Duration::from_secs(24 * 3600);

/// How programs reach the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Access {
    /// Both where FUSE can be mounted, else preload
    Auto,
    /// Through the LD_PRELOAD shim, which needs neither FUSE nor root
    Preload,
    /// Through a FUSE mount
    Fuse,
    /// Through the shim, and through FUSE for programs that cannot load it
    Both,
}

/// What travels encrypted between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Encrypt {
    /// Everything
    #[default]
    All,
    /// All but long runs of file data. Only for a network that you trust
    Control,
}

// The options of `run`, `up` and `doctor`. A doc comment here would become their help.
#[derive(Args)]
pub(crate) struct LaunchOptions {
    /// Daemons on this machine [default: 1, or in a Slurm job one on each of its nodes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=NODES_MAX as i64))]
    pub(crate) nodes: Option<u16>,

    /// In a Slurm job, the network interface on which the daemons talk, such as ib0
    #[arg(long, value_name = "NAME")]
    pub(crate) interface: Option<String>,

    #[command(flatten)]
    pub(crate) start: StartOptions,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "File system")]
pub(crate) struct StartOptions {
    /// Where programs see the files: a new or empty folder. Exported as MAYFLY_MOUNT
    #[arg(long, value_name = "PATH")]
    pub(crate) mount: Option<PathBuf>,

    /// Node-local storage to pool. May repeat, once for each drive [default: $SLURM_TMPDIR, $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR", env = "MAYFLY_SCRATCH", hide_env_values = true)]
    pub(crate) scratch: Vec<PathBuf>,

    /// Scratch to use per node; 1G is 2^30 bytes [default: 90% of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity, allow_hyphen_values = true)]
    pub(crate) capacity: Option<u64>,

    /// Memory for each daemon's caches and buffers [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_hyphen_values = true)]
    pub(crate) memory: Option<u64>,

    /// How programs reach the files
    #[arg(long, value_name = "MODE", value_enum, default_value = "auto")]
    pub(crate) access: Access,

    /// Open the FUSE mount to other users, with permissions enforced
    #[arg(long)]
    pub(crate) allow_other: bool,

    /// How many nodes hold each name and byte
    #[arg(long, value_name = "1|2", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    pub(crate) copies: u8,

    /// Threads that move each daemon's file data [default: one for each core, up to 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(crate) threads: Option<u16>,

    /// What to encrypt between nodes [default: all]
    #[arg(long, value_name = "WHAT", value_enum)]
    pub(crate) encrypt: Option<Encrypt>,

    /// How long a node may be silent before calls that need it fail with EIO [default: 20s]
    #[arg(long, value_name = "TIME", value_parser = parse_deadline)]
    pub(crate) deadline: Option<Duration>,

    /// How long data that could not be staged out stays in scratch; 0 for not at all [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = parse_keep_for)]
    pub(crate) keep_for: Option<Duration>,

    #[command(flatten)]
    pub(crate) staging: StagingOptions,

    #[command(flatten)]
    pub(crate) monitoring: MonitoringOptions,
}

#[derive(Args, Clone, Debug, Default)]
#[command(
    next_help_heading = "Staging (PATH is in the mount; SOURCE and DEST are paths or s3:// URLs)"
)]
pub(crate) struct StagingOptions {
    #[command(flatten)]
    pub(crate) views: ViewOptions,

    /// Make PATH a writable copy of SOURCE at the start. May repeat
    #[arg(long, num_args = 2, value_names = ["SOURCE", "PATH"])]
    pub(crate) stage_in: Vec<OsString>,

    /// Fill PATH with what is in a tar (plain, gzip or zstd) or zip ARCHIVE at the start. May repeat
    #[arg(long, num_args = 2, value_names = ["ARCHIVE", "PATH"])]
    pub(crate) unpack: Vec<OsString>,

    /// Copy PATH to DEST at the end. May repeat
    #[arg(long, num_args = 2, value_names = ["PATH", "DEST"])]
    pub(crate) stage_out: Vec<OsString>,

    /// Copy PATH to DEST as files are finished, and at the end. May repeat
    #[arg(long, num_args = 2, value_names = ["PATH", "DEST"])]
    pub(crate) drain: Vec<OsString>,

    /// Remove from a drain's DEST what the job deletes
    #[arg(long, requires = "drain")]
    pub(crate) drain_deletes: bool,

    /// Write the sizes and digests of the --stage-out to FILE, for `sha256sum --check`
    #[arg(long, value_name = "FILE", requires = "stage_out")]
    pub(crate) manifest: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) s3: S3Options,
}

#[derive(Args, Clone, Debug, Default)]
pub(crate) struct S3Options {
    /// Take S3 keys and settings from FILE, in the form of ~/.aws/credentials
    #[arg(long, value_name = "FILE")]
    pub(crate) s3_credentials: Option<PathBuf>,

    /// With no keys, ask the cloud's metadata service for the machine's own
    #[arg(long)]
    pub(crate) s3_instance_credentials: bool,
}

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Monitoring")]
pub(crate) struct MonitoringOptions {
    /// At the end, write a page of charts to FILE.html, or its data to FILE.json. May repeat
    #[arg(long, value_name = "FILE", value_parser = parse_report)]
    pub(crate) report: Vec<PathBuf>,

    /// Serve Prometheus metrics on each machine. A bare PORT is on loopback
    #[arg(long, value_name = "[HOST:]PORT", value_parser = parse_address)]
    pub(crate) metrics: Option<SocketAddr>,

    /// At the end, write the daemons' logs to FILE [default: after a failure, in
    /// ~/.local/state/mayfly]
    #[arg(long, value_name = "FILE")]
    pub(crate) log: Option<PathBuf>,

    /// Leave out the summary at the end
    #[arg(long)]
    pub(crate) no_summary: bool,
}

/// Which instance a command is about.
#[derive(Args, Clone, Debug)]
pub(crate) struct Selection {
    /// The instance [default: the surrounding one, else the Slurm job's, else "default"]
    #[arg(long, value_parser = parse_name)]
    pub(crate) name: Option<String>,
}

pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let legal = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if (1..=NAME_BYTES_MAX).contains(&text.len()) && text.chars().all(legal) {
        return Ok(text.to_owned());
    }
    Err(format!("a name has 1 to {NAME_BYTES_MAX} letters, digits, '-', '_' or '.'"))
}

pub(crate) fn parse_capacity(text: &str) -> Result<u64, String> {
    size_from(text, CAPACITY_MIN_BYTES)
}

pub(crate) fn parse_memory(text: &str) -> Result<u64, String> {
    size_from(text, MEMORY_MIN_BYTES)
}

fn size_from(text: &str, least: u64) -> Result<u64, String> {
    match units::parse_size(text)? {
        bytes if bytes >= least => Ok(bytes),
        bytes => {
            Err(format!("{} is under the least size, {}", units::size(bytes), units::size(least)))
        }
    }
}

pub(crate) fn parse_deadline(text: &str) -> Result<Duration, String> {
    let deadline = units::parse_duration(text)?;
    (deadline >= DEADLINE_MIN).then_some(deadline).ok_or_else(|| format!("{text:?} is under 1 s"))
}

pub(crate) fn parse_keep_for(text: &str) -> Result<Duration, String> {
    match text.trim().strip_prefix('0').map(|unit| units::parse_duration(&format!("1{unit}"))) {
        Some(Ok(_)) if !text.contains(|letter| matches!(letter, '1'..='9')) => Ok(Duration::ZERO),
        _ => units::parse_duration(text),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let address = match text.parse::<u16>() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    let wrong = "write it like 9477 for loopback, or 0.0.0.0:9477 for every interface";
    address.filter(|address| address.port() != 0).ok_or(wrong.into())
}

pub(crate) fn parse_report(text: &str) -> Result<PathBuf, String> {
    let is_known = ["html", "htm", "json"].iter().any(|it| has_extension(Path::new(text), it));
    is_known
        .then(|| text.into())
        .ok_or("end its name in .html for a page, or .json for data".into())
}

pub(crate) fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_may_be_kept_for_no_time() {
        let seconds = |text| parse_keep_for(text).ok().map(|time| time.as_secs_f64());
        for text in ["0", "0s", " 0 h", "0d", "00", "0.0"] {
            assert_eq!(seconds(text), Some(0.0), "{text}");
        }
        assert_eq!(["0.5", "05m", "2d"].map(seconds), [0.5, 300.0, 172_800.0].map(Some));
        assert_eq!(["", "-1", "0 weeks", "never"].map(seconds), [None; 4]);
    }
}
