//! What follows the last copy: the manifest, and the modes and times of directories.

use std::io::ErrorKind;
use std::time::Duration;

use futures::future::join_all;
use mayfly_base::{Error, Result};
use mayfly_protocol::Ino;

use crate::external::{Dir, PosixDir, failure};
use crate::mount::Mount;
use crate::writeback::attempt::AttemptError;
use crate::writeback::destination::{Destination, area, posix};
use crate::writeback::ledger::{Cursor, DIRS, Ledger, ROWS};
use crate::writeback::manifest;
use crate::writeback::manifest::Manifest;
use crate::writeback::names::unfinished_name;

const HEIGHT_BYTES: usize = size_of::<u32>();

pub(crate) struct Finisher<'a> {
    pub mount: &'a Mount,
    pub ledger: &'a mut Ledger,
    pub destination: &'a Destination,
}

impl Finisher<'_> {
    /// Writes the manifest, and gives the directories their modes and times, the deepest first.
    pub(crate) async fn run(&mut self, manifest: Option<Manifest>) -> Result<(), AttemptError> {
        let written = self.write_manifest(manifest).await;
        written.map_err(|error| Error::io(format!("cannot write the manifest: {error}")))?;
        if let Dir::S3(bucket, _) = &self.destination.top {
            // What a killed daemon has left there, no step knows of.
            _ = area::clear_prefix(bucket, &self.destination.area_name, Duration::ZERO).await;
        }
        let mut dirs = Cursor::all(&DIRS);
        while let Some(page) = self.ledger.tables.page(&mut dirs).await? {
            for level in
                page.chunk_by(|(one, _), (other, _)| one[..HEIGHT_BYTES] == other[..HEIGHT_BYTES])
            {
                let Dir::Posix(top) = &self.destination.top else { break };
                let finish =
                    level.iter().map(|(key, ino)| self.finish_dir(top, &key[HEIGHT_BYTES..], *ino));
                join_all(finish).await.into_iter().collect::<Result<(), AttemptError>>()?;
            }
            page.iter().for_each(|(key, _)| self.ledger.tables.set(&DIRS, key, None));
        }
        Ok(())
    }

    async fn finish_dir(&self, top: &PosixDir, path: &[u8], ino: Ino) -> Result<(), AttemptError> {
        // The mount's own mode is not one that the job chose.
        let attr = self.mount.vfs.attributes.get(ino).await.ok().filter(|_| ino != Ino::ROOT);
        let finish = move |top: &PosixDir, path: &[u8]| {
            let dir = top.descend(path)?;
            if !path.is_empty() {
                area::sweep(&dir, b"");
            }
            attr.map_or_else(|| dir.sync(), |attr| dir.finish(attr.mode, attr.mtime_ns))
        };
        match top.with(path, finish).await {
            // A name that was refused has been reported.
            Err(error) if error.kind() == ErrorKind::NotFound || posix::is_refusal(&error) => {
                Ok(())
            }
            finished => finished.map_err(|error| self.ledger.error_at(path, error)),
        }
    }

    async fn write_manifest(&mut self, manifest: Option<Manifest>) -> Result<()> {
        let Some(mut file) = manifest else { return Ok(()) };
        let mut rows = Cursor::all(&ROWS);
        while let Some(page) = self.ledger.tables.page(&mut rows).await? {
            let mut lines = Vec::new();
            for (path, row) in page.into_iter().filter(|(_, row)| row.want.is_some()) {
                let target = self.destination.target(&path);
                let beside = row.beside.map(|have| (unfinished_name(&target), have));
                for (name, have) in row.have.map(|have| (target, have)).into_iter().chain(beside) {
                    let listed =
                        have.digest.map(|it| manifest::lines(&name, have.file_id.size, &it));
                    lines.extend(listed.unwrap_or_default());
                }
            }
            file.append(lines).await.map_err(failure)?;
        }
        file.publish().await.map_err(failure)
    }
}
