//! The main comparison: one client per node, each reading what its neighbour wrote.
//!
//! The file systems take turns within each round, so that all meet the same machine.

use anyhow::Result;

use crate::client::{Action, STREAM_CALL_BYTES, STRIDE_BYTES, Task};
use crate::options::Options;
use crate::report::names::UNENCRYPTED;
use crate::report::{Report, Unit};
use crate::rig::host::{dir_name, has_fuse, touch_memory};
use crate::rig::target::Target;
use crate::rig::team::Team;

/// Each client's part of the work.
const NAMES: u64 = 20_000;
const SMALL_FILES: u64 = 3000;
const STREAM_CALLS: u64 = 512;
const STRIDES: u64 = 8000;
const RANDOM_READS: u64 = 40_000;

/// The work's name, the action, whose files, how many operations, and the bytes of each. Work with
/// no name only prepares the next.
type Step = (&'static str, Action, u64, u64, usize);

/// The steps of a group share a directory.
fn groups(options: &Options) -> [Vec<Step>; 6] {
    let [names, small, calls, strides, reads] =
        [NAMES, SMALL_FILES, STREAM_CALLS, STRIDES, RANDOM_READS].map(|it| options.scaled(it));
    let strided = Action::WriteStrided { writers: options.clients().into() };
    let random = Action::ReadRandom { file_bytes: calls * STREAM_CALL_BYTES as u64 };
    let (own, next) = (0, 1);
    [
        vec![
            ("create", Action::Create, own, names, 0),
            ("stat", Action::Stat, next, names, 0),
            ("remove", Action::Remove, next, names, 0),
        ],
        vec![
            ("110 KB files: write", Action::WriteSmall, own, small, 0),
            ("110 KB files: first read", Action::ReadSmall, next, small, 0),
            ("110 KB files: read again", Action::ReadSmall, next, small, 0),
        ],
        vec![
            ("", Action::WriteSmall, own, small, 0),
            ("110 KB files: first read, shuffled", Action::ReadShuffled, next, small, 0),
        ],
        vec![
            ("1 MiB calls: write", Action::WriteStream, own, calls, STREAM_CALL_BYTES),
            ("1 MiB calls: read", Action::ReadStream, next, calls, STREAM_CALL_BYTES),
        ],
        vec![("shared file: strided write", strided, own, strides, STRIDE_BYTES)],
        vec![
            ("", Action::WriteStream, own, calls, 0),
            ("4 KiB random reads, cold", random, next, reads, 0),
        ],
    ]
}

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mut targets = Target::all(options)?;
    if has_fuse(report) {
        targets.insert(2, Target::fuse(options, options.nodes, &[])?);
    }
    if !options.baseline.is_empty() && !options.start.contains("--encrypt") {
        // Other file systems seldom encrypt.
        let start = ["--access", "preload", "--encrypt", "control"];
        targets.push(Target::mayfly(options, UNENCRYPTED, options.nodes, &start)?);
    }
    let mut teams = Team::start_all(&targets, options.clients())?;
    let stored_bytes =
        options.scaled(STREAM_CALLS) * STREAM_CALL_BYTES as u64 * u64::from(options.clients());
    for round in 0..options.rounds {
        for (index, group) in groups(options).iter().enumerate() {
            let dir = dir_name(&format!("{round}-{index}"));
            for team in &mut teams {
                touch_memory(2 * stored_bytes)?;
                match team.in_dir(&dir, |team| run(team, group, &dir, report)) {
                    // A baseline's failure costs only its own turn.
                    Err(error) if !team.target.is_mayfly() => {
                        report
                            .note(format!("a turn in round {} is left out: {error:#}", round + 1));
                        *team = Team::start(team.target, options.clients())?;
                    }
                    outcome => outcome?,
                }
            }
        }
    }
    Ok(())
}

fn run(team: &mut Team, steps: &[Step], dir: &str, report: &mut Report) -> Result<()> {
    for (work, action, owner, count, bytes_each) in steps.iter().cloned() {
        if matches!(action, Action::WriteStrided { .. }) {
            // Some baselines fail an open with O_CREAT if another node makes the file meanwhile.
            team.once(action.clone(), dir)?;
        }
        let sample = team.run(&Task { action, dir: dir.to_owned(), owner, count }, bytes_each)?;
        if !work.is_empty() {
            let unit = if bytes_each == 0 { Unit::PerSecond } else { Unit::MibPerSecond };
            report.add(work, &team.target.name, unit, sample);
        }
    }
    Ok(())
}
