//! The subcommands. Each module has the options, the help and the top-level steps of one or two.

mod attach;
mod check;
mod daemon;
mod doctor;
mod down;
mod list;
mod manual;
mod rescue;
mod run;
mod slurm;
mod stage;
mod status;
mod top;
mod up;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};

use crate::agent::keeper;
use crate::host::process;
use crate::ui::{exit, output};

/// Carries out this process's command line, and returns the exit status.
pub(crate) fn run() -> u8 {
    let command = Cli::read().command;
    let failure = command.failure_status();
    command.run().unwrap_or_else(|error| {
        output::say_error(&error);
        failure
    })
}

/// A file system that pools a job's node-local storage, and lives as long as the job
#[derive(Parser)]
#[command(
    name = "mayfly",
    version,
    max_term_width = 100,
    after_help = "\
Example:
  mayfly run --stage-in ./images data --stage-out ckpt ./results -- \\
      sh -c 'python train.py $MAYFLY_MOUNT'"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

impl Cli {
    /// Reads this process's command line, or says what is wrong with it and exits.
    fn read() -> Cli {
        let words: Vec<_> = std::env::args_os().collect();
        Cli::try_parse_from(&words).unwrap_or_else(|mut error| {
            let lacks_dashes = words.get(1).is_some_and(|word| word == "run" || word == "exec")
                && !words.iter().any(|word| word == "--");
            if lacks_dashes && error.kind() == ErrorKind::UnknownArgument {
                let tip = "put '--' between mayfly's options and COMMAND";
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error.exit()
        })
    }
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Up(up::Up),
    Exec(attach::Exec),
    Env(attach::Env),
    Container(attach::Container),
    Down(down::Down),
    List(list::List),
    Rescue(rescue::Rescue),
    Status(status::Status),
    Top(top::Top),
    Check(check::Check),
    StageIn(stage::StageIn),
    StageOut(stage::StageOut),
    Drain(stage::Drain),
    Doctor(doctor::Doctor),
    Daemon(daemon::Daemon),
    Slurm(slurm::Slurm),
    Completions(manual::Completions),

    // For scripts/package.
    #[command(hide = true)]
    Manual(manual::Manual),

    // The processes that mayfly starts for itself. They are no part of its interface.
    #[command(hide = true)]
    Keep,
    #[command(hide = true)]
    Serve,
    #[command(hide = true)]
    Become(attach::Become),
    #[command(hide = true)]
    S3Keys,
}

impl Command {
    /// Does the work, and returns the exit status.
    fn run(self) -> Result<u8> {
        match self {
            Command::Run(command) => return command.run(),
            Command::Exec(command) => return command.run(),
            Command::Container(command) => return command.run(),
            Command::Become(command) => return command.run(),
            Command::Slurm(command) => return command.run(),
            Command::Doctor(command) => return command.run(),
            Command::Up(command) => command.run()?,
            Command::Env(command) => command.run()?,
            Command::Down(command) => command.run()?,
            Command::List(command) => command.run()?,
            Command::Rescue(command) => command.run()?,
            Command::Status(command) => command.run()?,
            Command::Top(command) => command.run()?,
            Command::Completions(command) => command.run(Cli::command())?,
            Command::Manual(command) => command.run(Cli::command())?,
            Command::Check(command) => command.run()?,
            Command::StageIn(command) => command.run()?,
            Command::StageOut(command) => command.run()?,
            Command::Drain(command) => command.run()?,
            Command::Daemon(command) => command.run()?,
            Command::S3Keys => mayfly_staging::print_keys()?,
            Command::Keep => keeper::run()?,
            Command::Serve => {
                process::become_background(c"mayfly-daemon");
                mayfly_daemon::process::serve()?;
            }
        }
        Ok(exit::SUCCESS)
    }

    /// The exit status if [`Command::run`] fails.
    fn failure_status(&self) -> u8 {
        match self {
            Command::Run(_) | Command::Exec(_) | Command::Container(_) | Command::Become(_) => {
                exit::WRAPPER_FAILURE
            }
            _ => exit::FAILURE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command) {
        let name = command.get_name();
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(help.contains("Example"), "`{name} --help` has no example");
        command.get_subcommands().filter(|it| !it.is_hide_set()).for_each(check_examples);
    }

    fn check_documented(command: &clap::Command, page: &str) {
        let words: Vec<_> = page.split(|it: char| !it.is_alphanumeric() && it != '-').collect();
        let options =
            command.get_arguments().filter_map(|it| Some(format!("--{}", it.get_long()?)));
        for name in options.chain([command.get_name().to_owned()]) {
            assert!(words.contains(&name.as_str()), "docs/commands.md lacks {name}");
        }
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        shown.for_each(|subcommand| check_documented(subcommand, page));
    }

    #[test]
    fn every_command_and_option_is_documented() {
        check_documented(&Cli::command(), include_str!("../../docs/commands.md"));
    }

    #[test]
    fn every_help_has_an_example() {
        Cli::command().debug_assert();
        check_examples(&Cli::command());
    }
}
