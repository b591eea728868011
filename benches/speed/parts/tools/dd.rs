//! dd on every node at once, by its own clock. Each reads what its neighbour wrote.

use anyhow::{Context, Result};

use super::turn::{Launch, take_turns, words};
use crate::options::Options;
use crate::report::{Report, Sample, Unit};

const FILE_MIB: u64 = 512;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mib = options.scaled(FILE_MIB);
    take_turns(options, ("dd", Launch::EachNode), options.rounds, report, |turn, report| {
        for (work, fixed, file, shift) in [
            ("dd: write", "if=/dev/zero conv=fsync", "of", 0),
            ("dd: read", "of=/dev/null", "if", 1),
        ] {
            let (printed, sample) = turn.run(|node| {
                let file = format!("{file}={}", turn.file(node, shift));
                words(&format!("{fixed} bs=1M count={mib}"), [file])
            })?;
            let (mut bytes, mut seconds) = (0.0, 0.0_f64);
            for text in &printed {
                let copy = parse(text).with_context(|| format!("no figures in:\n{text}"))?;
                (bytes, seconds) = (bytes + copy.0, seconds.max(copy.1));
            }
            let value = bytes / f64::from(1 << 20) / seconds;
            report.add(work, &turn.target.name, Unit::MibPerSecond, Sample { value, ..sample });
        }
        Ok(())
    })
}

/// The bytes and seconds in "1048576 bytes (1.0 MB, 1.0 MiB) copied, 0.0005 s, 2.1 GB/s".
fn parse(printed: &str) -> Option<(f64, f64)> {
    let (amount, time) = printed.lines().find_map(|line| line.split_once(" copied, "))?;
    let first_number = |text: &str| text.split(' ').next()?.parse().ok();
    first_number(amount).zip(first_number(time))
}
