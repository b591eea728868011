//! Trees to stage in, and a way to make them as slow as a busy parallel file system.

use std::fs;

use anyhow::Result;

use super::host;
use crate::client::scramble;

const SLOW_SOURCE: &str = include_str!("../../slow_source.c");
const DELAY_US: u32 = 1000;

/// Not zeros, which a file system might treat specially.
pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    (0..bytes as u64).map(|index| scramble(index) as u8).collect()
}

/// Makes the files `top/D/N`, with N counting from 0 and `per_dir` of them in each D.
pub(crate) fn make_files(top: &str, count: u64, bytes: usize, per_dir: u64) -> Result<()> {
    let content = noise(bytes);
    for number in 0..count {
        let dir = format!("{top}/{}", number / per_dir);
        if number.is_multiple_of(per_dir) {
            fs::create_dir_all(&dir)?;
        }
        fs::write(format!("{dir}/{number}"), &content)?;
    }
    Ok(())
}

/// The environment in which each open, stat, read and page of a listing below `source` takes 1 ms
/// longer. Its library is built in `build_dir`.
pub(crate) fn slowed(source: &str, build_dir: &str) -> Result<Vec<(&'static str, String)>> {
    let (code, library) = (format!("{build_dir}/slow.c"), format!("{build_dir}/slow.so"));
    fs::write(&code, SLOW_SOURCE)?;
    host::run(&["cc", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", &library, &code])?;
    Ok(vec![
        ("LD_PRELOAD", library),
        ("SLOW_SOURCE", source.to_owned()),
        ("SLOW_SOURCE_MICROSECONDS", DELAY_US.to_string()),
    ])
}
