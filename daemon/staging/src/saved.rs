//! Short lists that must outlive a restart of the daemon, each in one file of its scratch.

use std::io;
use std::path::Path;

use mayfly_base::{Error, Result, Wire};

const HEADER: &[u8] = b"mayfly list 1\n";

pub(crate) fn load<T>(scratch: &Path, name: &str) -> Result<Vec<T>>
where
    Vec<T>: Wire,
{
    let path = scratch.join(name);
    match std::fs::read(&path) {
        Ok(bytes) => match bytes.strip_prefix(HEADER) {
            Some(list) => Vec::decode(list),
            None => Err(Error::io(format!("{} is from another version of Mayfly", path.display()))),
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn store(scratch: &Path, name: &str, list: &impl Wire) -> Result<()> {
    let path = scratch.join(name);
    let draft = path.with_extension("new");
    std::fs::write(&draft, [HEADER, &list.encode()].concat())?;
    Ok(std::fs::rename(draft, path)?)
}
