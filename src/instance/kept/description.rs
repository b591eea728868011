//! All that a rescue must know of an instance, as a file in each node's scratch.
//!
//! It holds no secret. The daemons of a rescue get a new one, and S3 keys are the rescuer's.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use mayfly_daemon::control::Verb;
use mayfly_daemon::process::SCRATCH_VERSION;
use mayfly_staging::Location;
use serde::{Deserialize, Serialize};

use crate::host::{files, network};
use crate::instance::spec::{Route, Spec};
use crate::ui::{output, units};

/// Every release must know it by this name, and keep the fields of [`Label`].
const FILE: &str = "description.json";
/// Raise it when [`Description`], or a type in it, changes in a way that an older release misreads.
const VERSION: u32 = 1;
/// The S3 settings that say where a destination is, and nothing of who may use it.
const S3_SETTINGS: [&str; 11] = [
    "AWS_CA_BUNDLE",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_ALLOW_HTTP",
    "AWS_SKIP_SIGNATURE",
];

/// What can be told of kept results of any version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Label {
    version: u32,
    scratch_version: u32,
    /// The release that has written it, for people.
    release: String,
    pub(crate) name: String,
    pub(crate) job_id: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    #[serde(flatten)]
    pub(crate) label: Label,
    pub(crate) began: SystemTime,
    pub(crate) route: Route,
    pub(crate) host: String,
    pub(crate) rank: u16,
    pub(crate) nodes: u16,
    pub(crate) copies: u8,
    pub(crate) memory_bytes: u64,
    pub(crate) deadline: Duration,
    pub(crate) outputs: Vec<Output>,
    /// Where programs saw the mount, and each dataset's PATH and SOURCE: links may lead there.
    pub(crate) mounts: Vec<PathBuf>,
    pub(crate) datasets: Vec<(Vec<u8>, OsString)>,
    pub(crate) manifest: Option<OsString>,
    pub(crate) s3_credentials: Option<OsString>,
    pub(crate) s3_instance_credentials: bool,
    pub(crate) s3_settings: Vec<(String, String)>,
    /// The result file, and the attempt, of a job of the hooks.
    pub(crate) result: Option<(PathBuf, u32)>,
    pub(crate) keep_for: Duration,
    pub(crate) end: Option<End>,
}

/// A `--stage-out`, `--drain` or `--buffer`, in the words of the command line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub(crate) is_drain: bool,
    pub(crate) is_buffer: bool,
    pub(crate) path: OsString,
    pub(crate) destination: OsString,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct End {
    /// When the instance ended, or was found dead.
    pub(crate) time: SystemTime,
    pub(crate) last_change: SystemTime,
    /// What the share takes of its disk.
    pub(crate) bytes: u64,
    pub(crate) error: Option<String>,
}

impl Description {
    pub(crate) fn of(spec: &Spec, rank: u16) -> Description {
        let word = |it: &Location| it.path().map_or_else(|| it.to_string().into(), OsString::from);
        let outputs = spec.transfers.at_end().map(|(verb, transfer)| Output {
            is_drain: *verb != Verb::StageOut,
            is_buffer: *verb == Verb::AttachBuffer,
            path: OsStr::from_bytes(if transfer.path.is_empty() { b"." } else { &transfer.path })
                .to_owned(),
            destination: word(&transfer.location),
        });
        let paths = spec.instance_paths();
        let mut options = spec.transfers.options_for(Verb::StageOut);
        options.environment.retain(|(name, _)| S3_SETTINGS.contains(&name.as_str()));
        Description {
            label: Label {
                version: VERSION,
                scratch_version: SCRATCH_VERSION,
                release: env!("CARGO_PKG_VERSION").to_owned(),
                name: spec.name.clone(),
                job_id: spec.retention.job_id,
            },
            began: spec.began,
            route: spec.retention.route.clone(),
            host: network::host_name(),
            rank,
            nodes: spec.nodes,
            copies: spec.copies,
            memory_bytes: spec.memory_bytes,
            deadline: spec.deadline,
            outputs: outputs.collect(),
            mounts: paths.mounts,
            datasets: paths
                .datasets
                .iter()
                .map(|(path, from)| (path.clone(), word(from)))
                .collect(),
            manifest: options.manifest,
            s3_credentials: options.credentials_file,
            s3_instance_credentials: options.instance_credentials,
            s3_settings: options.environment,
            result: spec
                .job
                .as_ref()
                .map(|job| (job.attempt.result_file.clone(), job.attempt.number)),
            keep_for: spec.retention.keep_for,
            end: None,
        }
    }

    pub(crate) fn write(&self, scratch: &Path) -> Result<()> {
        files::replace(&scratch.join(FILE), serde_json::to_vec(self)?)
    }

    /// Nothing if `scratch` has none. Otherwise also why this release cannot open it, if so.
    pub(crate) fn read(scratch: &Path) -> Option<(Label, Result<Description, String>)> {
        let damaged = |error: &dyn std::fmt::Display| format!("its {FILE} is damaged ({error})");
        let name = scratch.file_name()?.to_string_lossy().into_owned();
        let unknown = Label { name, ..Label::default() };
        let text = match fs::read(scratch.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => return Some((unknown, Err(damaged(&error)))),
            Ok(text) => text,
        };
        let label: Label = match serde_json::from_slice(&text) {
            Ok(label) => label,
            Err(error) => return Some((unknown, Err(damaged(&error)))),
        };
        let description = match (label.version, label.scratch_version) {
            (VERSION, SCRATCH_VERSION) => serde_json::from_slice::<Description>(&text)
                .map_err(|error| damaged(&error))
                .and_then(|it| if it.rank < it.nodes { Ok(it) } else { Err(damaged(&"rank")) }),
            (version, scratch_version) => Err(format!(
                "mayfly {} has written it in format {version}.{scratch_version}, and this one reads \
                 {VERSION}.{SCRATCH_VERSION}; rescue it with that release",
                label.release
            )),
        };
        Some((label, description))
    }

    /// The command line that stages the results out. `scratch` is what holds the shares.
    pub(crate) fn rescue_command(&self, scratch: &Path) -> String {
        let quote = |word: &[u8]| String::from_utf8_lossy(&output::quote(word)).into_owned();
        let command = match self.label.job_id.filter(|_| self.result.is_some()) {
            Some(job_id) => format!("mayfly rescue {job_id}"),
            None => {
                let scratch = quote(scratch.as_os_str().as_bytes());
                format!("mayfly rescue {} --scratch {scratch}", self.label.name)
            }
        };
        let Route::Slurm { node_list, .. } = &self.route else { return command };
        let (nodes, command) = (quote(node_list.as_bytes()), quote(command.as_bytes()));
        format!("sbatch --nodelist={nodes} --wrap {command}")
    }

    /// What to tell a user whose instance has ended unsaved.
    pub(crate) fn advice(&self, scratch: &Path) -> String {
        if self.keep_for.is_zero() {
            return "The data is not kept, since --keep-for or the site's keep_for is 0."
                .to_owned();
        }
        let place = match self.route {
            Route::Daemon { .. } => ", on each machine",
            _ => "",
        };
        format!(
            "The data stays in scratch for {}, unless a later job needs the room.\n  \
             To stage it out{place}: {}",
            units::duration(self.keep_for),
            self.rescue_command(scratch)
        )
    }
}
