//! The `mayfly` command: it starts and removes instances, and is all that a user reads.
//!
//! An *instance* is one file system. A *launcher* (`run`, `up`, `daemon` or the Slurm prolog) fills
//! in its *spec* and hands that to one *keeper* process per machine, which owns the machine's
//! directories and daemons. Every other command finds the instance by its record, and talks to a
//! daemon on this machine. What an instance has not saved is *kept* in scratch for a *rescue*.
//!
//! Each module uses only those below it:
//!
//! | Module | What belongs there |
//! |---|---|
//! | [`commands`] | A subcommand's arguments and help |
//! | [`doctor`] | The checks of `mayfly doctor` |
//! | [`agent`] | The processes that start and end an instance: launcher, keeper, hooks, rescue |
//! | [`monitor`] | Views of what an instance does: tables, summary, reports, metrics, logs |
//! | [`instance`] | An instance as data: its spec, its files on a machine, a client for its daemons |
//! | [`slurm`] | Slurm's variables, settings and steps, and the files that the hooks read and write |
//! | [`host`] | This machine and process: directories, storage, network, users, signals |
//! | [`ui`] | What users type and read: options, units, messages, JSON, exit statuses |

mod agent;
mod commands;
mod doctor;
mod host;
mod instance;
mod monitor;
#[cfg(test)]
mod seeded;
mod slurm;
mod ui;

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(commands::run())
}
