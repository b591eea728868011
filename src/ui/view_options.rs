//! `--dataset` and `--buffer`. Each takes one word or two, which clap's derive cannot tell apart.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

#[derive(Clone, Debug, Default)]
pub(crate) struct ViewOptions {
    pub(crate) datasets: Vec<View>,
    pub(crate) buffers: Vec<View>,
}

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) source: OsString,
    /// Without one, the source is served in place.
    pub(crate) path: Option<OsString>,
}

const DATASET_HELP: &str =
    "Serve SOURCE read-only, loaded as it is used: at its own path, or at PATH. May repeat";
const BUFFER_HELP: &str = "As --dataset, but writable: changes go back to SOURCE. May repeat";

impl Args for ViewOptions {
    fn augment_args(command: Command) -> Command {
        let option = |name: &'static str, help: &'static str| {
            let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
            option
                .num_args(1..=2)
                .value_names(["SOURCE", "PATH"])
                .value_parser(value_parser!(OsString))
        };
        command.arg(option("dataset", DATASET_HELP)).arg(option("buffer", BUFFER_HELP))
    }

    fn augment_args_for_update(command: Command) -> Command {
        ViewOptions::augment_args(command)
    }
}

impl FromArgMatches for ViewOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<ViewOptions, clap::Error> {
        let views = |name| {
            let occurrences = matches.get_occurrences::<OsString>(name).into_iter().flatten();
            let views = occurrences.filter_map(|mut words| {
                Some(View { source: words.next()?.clone(), path: words.next().cloned() })
            });
            views.collect()
        };
        Ok(ViewOptions { datasets: views("dataset"), buffers: views("buffer") })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        ViewOptions::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
