//! From samples to results: speed.json, a table for the terminal, a chart, and the docs' figures.

mod chart;
mod docs;
mod machine;
pub(crate) mod names;
mod results;
mod samples;
mod terminal;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub(crate) use self::docs::publish;
pub(crate) use self::machine::Machine;
pub(crate) use self::results::{Results, quantile, with_commas};
pub(crate) use self::samples::{Goal, Report, Sample, Unit};
pub(crate) use self::terminal::table as terminal_table;

pub(crate) fn save(results: &Results, dir: &Path) -> Result<()> {
    let json = results.to_json()?;
    let saved = fs::create_dir_all(dir)
        .and_then(|()| fs::write(dir.join("speed.json"), json))
        .and_then(|()| fs::write(dir.join("speed.svg"), chart::draw(results.works())));
    saved.with_context(|| format!("cannot write to {}", dir.display()))
}
