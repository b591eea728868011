//! Makes changes to the names at a destination durable.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use super::posix;
use crate::external::Dir;
use crate::paths::split;

const TOUCHED_MAX: usize = 1024;

/// The directories whose names have changed since they were last synced.
#[derive(Default)]
pub(crate) struct Touched(BTreeSet<Vec<u8>>);

impl Touched {
    pub(crate) async fn add(&mut self, top: &Dir, path: &[u8]) -> io::Result<()> {
        self.0.insert(split(path).0.into());
        if self.0.len() > TOUCHED_MAX { self.sync(top).await } else { Ok(()) }
    }

    pub(crate) async fn sync(&mut self, top: &Dir) -> io::Result<()> {
        let (dirs, Dir::Posix(top)) = (std::mem::take(&mut self.0), top) else {
            return Ok(());
        };
        let sync = async |path: Vec<u8>| match top
            .with(&path, |top, path| top.descend(path)?.sync())
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound || posix::is_obstacle(&error) => {
                Ok(())
            }
            synced => synced,
        };
        futures::future::join_all(dirs.into_iter().map(sync)).await.into_iter().collect()
    }
}
