//! Work on a large namespace, in one directory or in a tree.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use super::task::{FILES_PER_BRANCH, Layout, Step, Task};
use super::timing::{repeat, scramble};

pub(super) fn perform(layout: Layout, step: Step, task: &Task, dir: &Path) -> Result<Vec<f64>> {
    let Task { owner, count, .. } = *task;
    let parent = |index: u64| match layout {
        Layout::Flat => PathBuf::from(dir),
        Layout::Tree => dir.join(format!("branch.{owner}.{}", index / FILES_PER_BRANCH)),
    };
    let file = |index: u64| parent(index).join(format!("file.{owner}.{index}"));
    match step {
        Step::Create { first } => repeat(count, |index| {
            if layout == Layout::Tree && (first + index).is_multiple_of(FILES_PER_BRANCH) {
                fs::create_dir_all(parent(first + index))?;
            }
            Ok(File::create_new(file(first + index)).map(drop)?)
        }),
        Step::Remove { first } => repeat(count, |index| Ok(fs::remove_file(file(first + index))?)),
        Step::StatAny { among } => {
            // Other files in each round, or the first round would warm them for the rest.
            let seed = u64::from(UNIX_EPOCH.elapsed()?.subsec_nanos());
            let any = |index| file(scramble(seed + index) % among);
            repeat(count, |index| Ok(nix::sys::stat::stat(&any(index)).map(drop)?))
        }
        Step::FirstEntry => repeat(count, |_| {
            Ok(fs::read_dir(dir)?.next().context("the listing is empty")?.map(drop)?)
        }),
        Step::Rename => {
            let names = [dir.to_owned(), dir.with_extension("renamed")];
            repeat(count, |index| {
                let from = (index % 2) as usize;
                Ok(fs::rename(&names[from], &names[1 - from])?)
            })
        }
    }
}
