//! The `mayfly` command: it starts and removes instances, and is all that a user reads.
//!
//! An *instance* is one file system. A *launcher* (`run`, `up`, `daemon` or the Slurm prolog) makes
//! a [`plan`] and hands it to one [`keeper`] per machine. The keeper owns the machine's
//! [`footprint`] and its daemons. Every other command finds the [`instance`] by its record, and
//! talks to a daemon on this machine.

mod cli;
mod commands;
mod doctor;
mod footprint;
mod instance;
mod keeper;
mod launch;
mod lifecycle;
mod monitor;
mod network;
mod options;
mod plan;
mod program;
mod progress;
mod signals;
mod slurm;
mod storage;
mod transfers;
mod units;

use std::process::ExitCode;

/// A call allocates dozens of small values and some large futures, which glibc's is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = cli::Cli::read().command;
    let failure = command.failure_status();
    ExitCode::from(command.run().unwrap_or_else(|error| {
        program::say(format_args!("{error:#}"));
        failure
    }))
}
