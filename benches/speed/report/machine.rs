//! The machine that a run was on.

use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Machine {
    name: String,
    cores: usize,
    memory_bytes: u64,
    linux: String,
}

impl Machine {
    pub(crate) fn this_one(name: Option<&str>) -> Result<Machine> {
        let (processors, memory) =
            (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/meminfo")?);
        let name = name.or_else(|| field(&processors, "model name"));
        let kib = field(&memory, "MemTotal").and_then(|size| size.strip_suffix(" kB"));
        let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        Ok(Machine {
            name: name.unwrap_or(std::env::consts::ARCH).to_owned(),
            cores: std::thread::available_parallelism()?.get(),
            memory_bytes: kib.context("/proc/meminfo has no total")?.parse::<u64>()? << 10,
            linux: release.trim().split('-').next().unwrap_or_default().to_owned(),
        })
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|field| field.0.trim() == name).map(|field| field.1.trim())
}

impl fmt::Display for Machine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Machine { name, cores, memory_bytes, linux } = self;
        let gib = memory_bytes.div_ceil(1 << 30);
        write!(out, "{name}, with {cores} cores, {gib} GiB and Linux {linux}")
    }
}
