//! `mayfly completions`, and the man pages of the packages. Both are made from the help.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::ui::output;

/// Print the script with which a shell completes mayfly's commands and options
#[derive(Args)]
#[command(after_help = "\
Example:
  source <(mayfly completions bash)
  mayfly completions fish > ~/.config/fish/completions/mayfly.fish")]
pub(super) struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self, mayfly: Command) -> Result<()> {
        let mut script = Vec::new();
        let mut command = public(&mayfly).version(env!("CARGO_PKG_VERSION"));
        clap_complete::generate(self.shell, &mut command, "mayfly", &mut script);
        Ok(output::print(script)?)
    }
}

/// A command without its hidden subcommands, which the generators would offer.
fn public(command: &Command) -> Command {
    if !command.get_subcommands().any(Command::is_hide_set) {
        return command.clone();
    }
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set()).map(public);
    // A name must be static. There are two of these, in a process that is about to end.
    let copy = Command::new(&*command.get_name().to_owned().leak()).args(command.get_arguments());
    copy.about(command.get_about().cloned().unwrap_or_default()).subcommands(shown)
}

/// Write a man page for each command into DIR
#[derive(Args)]
pub(super) struct Manual {
    #[arg(value_name = "DIR")]
    dir: PathBuf,
}

impl Manual {
    pub(super) fn run(self, mayfly: Command) -> Result<()> {
        let mut command = mayfly.disable_help_subcommand(true);
        command.build();
        fs::create_dir_all(&self.dir)
            .and_then(|()| write_pages(&command, &self.dir))
            .with_context(|| format!("cannot write to {}", self.dir.display()))
    }
}

fn write_pages(command: &Command, dir: &Path) -> std::io::Result<()> {
    let source = concat!("Mayfly ", env!("CARGO_PKG_VERSION"));
    let man = Man::new(command.clone()).source(source).manual("Mayfly manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    // The generator's synopsis would leave out the `--` before COMMAND.
    let usage = command.clone().render_usage().to_string();
    let usage = roman(usage.trim_start_matches("Usage: "));
    Roff::new().control("SH", ["SYNOPSIS"]).text([usage]).to_writer(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }

    // The generator would fill the examples' lines into a paragraph.
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (notes, examples) = help.split_once("Example:\n").unwrap_or((&help, ""));
    let mut roff = Roff::new();
    if !notes.is_empty() {
        roff.control("SH", ["NOTES"]).text([roman(notes.trim_end())]);
    }
    roff.control("SH", ["EXAMPLES"]).control("nf", []).text([roman(examples)]).control("fi", []);
    roff.to_writer(&mut page)?;
    fs::write(dir.join(man.get_filename()), page)?;
    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|subcommand| write_pages(subcommand, dir))
}
