//! The options of `mayfly rescue`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use crate::ui::options::S3Options;

/// What the user may choose in a rescue.
#[derive(Args, Default)]
pub(crate) struct RescueOptions {
    /// Stage out to DEST, not to the job's destination. Of several PATHs, each goes to DEST/PATH
    #[arg(long, value_name = "DEST")]
    pub(crate) to: Option<OsString>,

    /// Copy PATH to DEST, in place of what the job asked for. May repeat
    #[arg(long, num_args = 2, value_names = ["PATH", "DEST"], conflicts_with = "to")]
    pub(crate) stage_out: Vec<OsString>,

    /// Replace files at the destination that are newer than the job
    #[arg(long)]
    pub(super) overwrite: bool,

    /// Save what can be saved though nodes are missing
    #[arg(long)]
    pub(super) partial: bool,

    /// The network interface on which the daemons talk [default: the job's]
    #[arg(long, value_name = "NAME")]
    pub(crate) interface: Option<String>,

    /// After `mayfly daemon`: a secret that the machines share [default: the job's file]
    #[arg(long, value_name = "FILE")]
    pub(crate) secret_file: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) s3: S3Options,

    /// The job has failed, so it may not have got as far as writing a PATH.
    #[arg(skip)]
    pub(crate) excuse_absent: bool,
}
