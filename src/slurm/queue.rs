//! Asks `squeue` what Slurm does not tell a hook.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::environment::variable;
use crate::ui::units;

/// Each job that `choice` selects, with one of its fields.
fn ask(squeue: &Path, choice: &str, field: &str) -> Result<Vec<(u32, Vec<u8>)>> {
    let mut command = Command::new(squeue);
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").stdin(Stdio::null());
    command.envs(variable("SLURM_CONF").map(|path| ("SLURM_CONF", path)));
    command.args(["--noheader", "--all", choice, &format!("--Format=JobID:11,{field}:0")]);
    let output = command
        .output()
        .with_context(|| format!("cannot run {}; set squeue in site.toml", squeue.display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    let row = |line: &[u8]| {
        let (id, value) = line.split_at_checked(11)?;
        Some((str::from_utf8(id).ok()?.trim_end().parse().ok()?, value.to_vec()))
    };
    Ok(output.stdout.split(|byte| *byte == b'\n').filter_map(row).collect())
}

/// A field of one job, by its name in `squeue --Format`.
pub(crate) fn field(squeue: &Path, job_id: u32, field: &str) -> Result<Vec<u8>> {
    // The id of an array's last element stands for all of them, those that wait too.
    let rows = ask(squeue, &format!("--jobs={job_id}"), field)?;
    let row = rows.into_iter().find(|(id, _)| *id == job_id);
    Ok(row.with_context(|| format!("Slurm does not know job {job_id}"))?.1)
}

pub(crate) fn running_on(squeue: &Path, node: &str) -> Result<Vec<u32>> {
    let rows = ask(squeue, &format!("--nodelist={node}"), "State")?;
    Ok(rows.into_iter().filter(|(_, state)| state == b"RUNNING").map(|(id, _)| id).collect())
}

/// What a job has of each of its nodes, on average.
#[derive(Debug, PartialEq)]
pub(crate) struct Allocation {
    pub(crate) cpus: u64,
    pub(crate) memory_bytes: Option<u64>,
}

impl Allocation {
    pub(crate) fn of(squeue: &Path, job_id: u32) -> Result<Allocation> {
        let text = String::from_utf8(field(squeue, job_id, "tres-alloc")?)?;
        Allocation::parse(&text).with_context(|| format!("squeue has printed {text:?}"))
    }

    fn parse(text: &str) -> Option<Allocation> {
        let value = |name: &str| text.split(',').find_map(|part| part.strip_prefix(name));
        let nodes = value("node=")?.parse::<u64>().ok().filter(|nodes| *nodes > 0)?;
        let memory_bytes =
            value("mem=").and_then(|it| units::parse_size(it).ok()).filter(|it| *it > 0);
        Some(Allocation {
            cpus: value("cpu=")?.parse::<u64>().ok()? / nodes,
            memory_bytes: memory_bytes.map(|it| it / nodes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allocation_is_divided_among_its_nodes() {
        let parsed = Allocation::parse("cpu=48,mem=1.50G,node=3,billing=48,gres/gpu=6");
        assert_eq!(parsed, Some(Allocation { cpus: 16, memory_bytes: Some(512 << 20) }));
        assert_eq!(
            Allocation::parse("cpu=2,node=1"),
            Some(Allocation { cpus: 2, memory_bytes: None })
        );
        assert_eq!(Allocation::parse("N/A"), None);
    }
}
