//! Measures Mayfly beside tmpfs and any other file system, in one run. See docs/performance.md.
//!
//! `parts` says what is measured. `rig` starts the file systems and their clients, `client` is the
//! process that does the timed work, and `report` turns samples into JSON, tables and a chart.

mod client;
mod options;
mod parts;
mod report;
mod rig;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::options::Options;
use crate::parts::Choice;
use crate::report::{Machine, Report, Results};
use crate::rig::isolation;

#[derive(Parser)]
#[command(
    name = "cargo bench --bench speed --",
    about = "Measures Mayfly beside tmpfs and any other file system",
    after_help = parts::help()
)]
struct Arguments {
    /// What to measure. PART/N does an Nth of that part's work
    #[arg(value_name = "PART", default_value = "files")]
    parts: Vec<Choice>,
    #[command(flatten)]
    options: Options,
    /// What to call this machine, in place of its processor's name
    #[arg(long, value_name = "WORDS")]
    machine: Option<String>,
    /// Measure nothing: put the results in this speed.json into docs/ and README.md
    #[arg(long, value_name = "FILE", conflicts_with = "parts")]
    publish: Option<PathBuf>,
    /// Cargo adds this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some(client::ARGUMENT) {
        return client::serve();
    }
    let arguments = Arguments::parse();
    if let Some(file) = &arguments.publish {
        return report::publish(&Results::load(file)?);
    }
    if let Some(choice) = isolation::assigned_part() {
        let choice: Choice = choice.parse()?;
        let options = choice.options(&arguments.options);
        return choice.parts().try_for_each(|part| isolation::serve(options.clone(), part.measure));
    }
    measure(&arguments)
}

fn measure(arguments: &Arguments) -> Result<()> {
    let machine = Machine::this_one(arguments.machine.as_deref())?;
    let mut results = Results::new(machine, arguments.options.clients(), arguments.options.rounds);
    let mut failed = Vec::new();
    for choice in &arguments.parts {
        let options = choice.options(&arguments.options);
        for part in choice.parts() {
            let label = part.label(&options);
            eprintln!("{label}...");
            let (began, mut report) = (Instant::now(), Report::default());
            let measured = match part.setting.wrapper() {
                Some(wrapper) => isolation::measure(&label, &wrapper, &mut report),
                None => (part.measure)(&options, &mut report),
            };
            eprintln!("{label} took {} s", began.elapsed().as_secs());
            // Neither a part's failure nor Ctrl-C should cost the results of the others.
            if let Err(error) = measured {
                report.note(format!("{} has failed: {error:#}", part.name));
                failed.push(part.name);
            }
            results.add(label, report);
            report::save(&results, &options.out)?;
        }
    }
    print!("{}", report::terminal_table(&results));
    println!("\nspeed.json and speed.svg are in {}", arguments.options.out.display());
    ensure!(failed.is_empty(), "these parts have failed: {}", failed.join(", "));
    Ok(())
}
