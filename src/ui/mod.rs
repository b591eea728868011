//! What users type and read. Nothing here knows of an instance, or of this machine.

pub(crate) mod exit;
pub(crate) mod json;
pub(crate) mod logging;
pub(crate) mod options;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod screen;
pub(crate) mod units;
pub(crate) mod view_options;
