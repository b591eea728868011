//! fio on every node at once, with plain `pread` and `pwrite`. Each reads what its neighbour wrote.

use anyhow::{Context, Result};
use serde_json::Value;

use super::turn::{Launch, Turn, take_turns, words};
use crate::options::Options;
use crate::report::{Report, Sample, Unit};

const FILE_MIB: u64 = 512;
const RANDOM_READS: u64 = 40_000;
const COMMON: &str = "--name=bench --output-format=json+ --thread --ioengine=psync \
    --fallocate=none --invalidate=0 --disk_util=0";
const WRITE: &str = "--rw=write --bs=1m --end_fsync=1 --create_on_open=1";

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let size = format!("--size={}m", options.scaled(FILE_MIB));
    let random = format!("--rw=randread --bs=4k --number_ios={}", options.scaled(RANDOM_READS));
    // The random reads get a file that no read has warmed.
    let jobs = [
        ("fio: write, 1 MiB calls", WRITE, "stream", Unit::MibPerSecond),
        ("fio: read, 1 MiB calls", "--rw=read --bs=1m", "stream", Unit::MibPerSecond),
        ("", WRITE, "random", Unit::MibPerSecond),
        ("fio: 4 KiB random reads, cold", &random, "random", Unit::PerSecond),
    ];
    take_turns(options, ("fio", Launch::EachNode), options.rounds, report, |turn, report| {
        for (work, job, file, unit) in jobs {
            let sample = run(turn, job, &size, file, unit)?;
            if !work.is_empty() {
                report.add(work, &turn.target.name, unit, sample);
            }
        }
        Ok(())
    })
}

fn run(turn: &Turn, job: &str, size: &str, file: &str, unit: Unit) -> Result<Sample> {
    let (direction, shift) = if job == WRITE { ("write", 0) } else { ("read", 1) };
    let (printed, mut sample) = turn.run(|node| {
        let path = turn.file(node, shift).replace(':', "\\:");
        words(&format!("{COMMON} {job} {size}"), [format!("--filename={path}.{file}")])
    })?;
    let (mut amount, mut milliseconds) = (0.0, 1.0_f64);
    for text in &printed {
        // Warnings may come before and after.
        let json = text.find('{').map(|start| serde_json::Deserializer::from_str(&text[start..]));
        let json: Value = json.and_then(|json| json.into_iter().next()).context("no JSON")??;
        let result = &json["jobs"][0][direction];
        let number = |key: &str| result[key].as_f64().with_context(|| format!("no {key}"));
        amount += match unit {
            Unit::PerSecond => number("total_ios")?,
            _ => number("io_bytes")? / f64::from(1 << 20),
        };
        milliseconds = milliseconds.max(number("runtime")?);
        for (nanoseconds, count) in result["clat_ns"]["bins"].as_object().into_iter().flatten() {
            let (latency_us, count) = (nanoseconds.parse::<f64>()? / 1e3, count.as_u64());
            sample.latencies_us.extend((0..count.unwrap_or(0)).map(|_| latency_us));
        }
    }
    Ok(Sample { value: amount / milliseconds * 1e3, ..sample })
}
