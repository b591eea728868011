//! The `mayfly` command: it starts and removes instances, and is all that a user reads.
//!
//! An *instance* is one file system. A *launcher* (`run`, `up`, `daemon` or the Slurm prolog) makes
//! a [`plan`] and hands it to one [`keeper`] per machine. The keeper owns the machine's
//! [`footprint`] and its daemons. Every other command finds the [`instance`] by its record, and
//! talks to a daemon on this machine. What an instance has not saved is [`kept`] for a [`rescue`].
//!
//! A module uses only those in the rows beneath its own, and to its right:
//!
//! | Modules | Their concern |
//! |---|---|
//! | [`cli`], [`commands`], [`doctor`] | What the user types |
//! | [`hooks`], [`rescue`], [`start`], [`launch`], [`keeper`], [`lifecycle`] | Starting and ending an instance |
//! | [`inventory`], [`job_result`], [`monitor`], [`job_watch`], [`delivery`], [`instance`] | Using a running one |
//! | [`orders`], [`footprint`], [`kept`], [`plan`], [`transfers`], [`options`] | Describing one |
//! | [`alarm`], [`slurm`], [`shim`], [`progress`], [`program`], [`logging`], [`signals`] | This process |
//! | [`anchors`], [`folders`], [`json`], [`output`], [`storage`], [`network`], [`units`] | This machine, and text |

mod alarm;
mod anchors;
mod cli;
mod commands;
mod delivery;
mod doctor;
mod folders;
mod footprint;
mod hooks;
mod instance;
mod inventory;
mod job_result;
mod job_watch;
mod json;
mod keeper;
mod kept;
mod launch;
mod lifecycle;
mod logging;
mod monitor;
mod network;
mod options;
mod orders;
mod output;
mod plan;
mod program;
mod progress;
mod rescue;
#[cfg(test)]
mod seeded;
mod shim;
mod signals;
mod slurm;
mod start;
mod storage;
mod transfers;
mod units;

use std::process::ExitCode;

fn main() -> ExitCode {
    let command = cli::Cli::read().command;
    let failure = command.failure_status();
    ExitCode::from(command.run().unwrap_or_else(|error| {
        program::say(format_args!("{error:#}"));
        failure
    }))
}
