//! IOR and mdtest in the shapes of IO500, scaled down: a rank on each node, which reads, stats and
//! removes what its neighbour made. Each phase is a run of its own, so that it has its own CPU time.

use anyhow::Result;

use super::turn::{Launch, number_after, take_turns, words};
use crate::client::STRIDE_BYTES;
use crate::options::Options;
use crate::report::{Report, Sample, Unit};

/// Each rank's part of the work.
const EASY_TRANSFERS: u64 = 256;
const HARD_TRANSFERS: u64 = 8000;
const EASY_FILES: u64 = 20_000;
const HARD_FILES: u64 = 5000;
const HARD_FILE_BYTES: usize = 3901;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (easy_mib, segments) = (options.scaled(EASY_TRANSFERS) * 2, options.scaled(HARD_TRANSFERS));
    let shapes = [
        ("easy", format!("-F -t 2m -b {easy_mib}m")),
        ("hard", format!("-t {STRIDE_BYTES} -b {STRIDE_BYTES} -s {segments}")),
    ];
    take_turns(options, ("ior", Launch::Mpi), options.rounds, report, |turn, report| {
        for (shape, sizes) in &shapes {
            // Reading checks the bytes, as in IO500.
            for (phase, flags) in [("write", "-w -e"), ("read", "-r -R")] {
                let fixed = format!("-a POSIX -C -k -G 27 {flags} {sizes} -o");
                let file = |node| format!("{}/{shape}", turn.dir(node));
                let (printed, sample) = turn.run(|node| words(&fixed, [file(node)]))?;
                let sample = Sample { value: number_after(phase, &printed[0])?, ..sample };
                let work = format!("IOR {shape}: {phase}");
                report.add(&work, &turn.target.name, Unit::MibPerSecond, sample);
            }
        }
        Ok(())
    })
}

pub(crate) fn measure_mdtest(options: &Options, report: &mut Report) -> Result<()> {
    let (easy_files, hard_files) = (options.scaled(EASY_FILES), options.scaled(HARD_FILES));
    let shapes = [
        ("easy", format!("-n {easy_files} -u -L")),
        ("hard", format!("-n {hard_files} -w {HARD_FILE_BYTES} -e {HARD_FILE_BYTES}")),
    ];
    let phases = [
        ("create", "-C", "File creation"),
        ("stat", "-T", "File stat"),
        ("read", "-E -X", "File read"),
        ("remove", "-r", "File removal"),
    ];
    take_turns(options, ("mdtest", Launch::Mpi), options.rounds, report, |turn, report| {
        for (shape, sizes) in &shapes {
            // The easy shape's files are empty.
            for (phase, flags, label) in
                phases.iter().filter(|it| (*shape, it.0) != ("easy", "read"))
            {
                let fixed = format!("-a POSIX -F -N 1 -G 27 {flags} {sizes} -d");
                let dir = |node| format!("{}/{shape}", turn.dir(node));
                let (printed, sample) = turn.run(|node| words(&fixed, [dir(node)]))?;
                let sample = Sample { value: number_after(label, &printed[0])?, ..sample };
                let work = format!("mdtest {shape}: {phase}");
                report.add(&work, &turn.target.name, Unit::PerSecond, sample);
            }
        }
        Ok(())
    })
}
