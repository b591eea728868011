//! One module per subcommand, or per pair of them: its options, its help and its work.

pub(crate) mod attach;
pub(crate) mod check;
pub(crate) mod daemon;
pub(crate) mod doctor;
pub(crate) mod down;
pub(crate) mod list;
pub(crate) mod manual;
pub(crate) mod rescue;
pub(crate) mod run;
pub(crate) mod slurm;
pub(crate) mod stage;
pub(crate) mod status;
pub(crate) mod top;
pub(crate) mod up;
