//! Exit statuses. They are a promise to users; clap gives 2 to a wrong command line.

pub(crate) const SUCCESS: u8 = 0;
pub(crate) const FAILURE: u8 = 1;
/// The failure of `run` and `exec` themselves, told apart from COMMAND's as `env` does it.
pub(crate) const WRAPPER_FAILURE: u8 = 125;
pub(crate) const NOT_EXECUTABLE: u8 = 126;
pub(crate) const NOT_FOUND: u8 = 127;

pub(crate) fn of_signal(signal: i32) -> u8 {
    128 + signal as u8
}
