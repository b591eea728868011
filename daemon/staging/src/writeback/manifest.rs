//! The manifest of a stage-out: what `sha256sum --check` reads, with each size in a comment.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::external::{PosixDir, blocking, detach, hidden_name};

const HEADER: &[u8] = b"# mayfly manifest 1. Check it in the destination: sha256sum --check FILE\n";

/// A manifest under a hidden name, which goes away unless it is published.
pub(super) struct Manifest {
    dir: PosixDir,
    name: Vec<u8>,
    hidden: String,
    file: Arc<File>,
}

impl Manifest {
    pub(super) async fn begin(path: &Path) -> io::Result<Manifest> {
        let path = path.to_owned();
        blocking(move || {
            let (parent, name) =
                path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
            std::fs::create_dir_all(parent)?;
            let (dir, hidden) = (PosixDir::open(parent)?, hidden_name()?);
            let file = File::options().append(true).create_new(true).open(parent.join(&hidden))?;
            // The lock tells other jobs that it is no dead one's.
            _ = file.try_lock();
            let manifest =
                Manifest { dir, name: name.as_bytes().into(), hidden, file: Arc::new(file) };
            (&*manifest.file).write_all(HEADER)?;
            Ok(manifest)
        })
        .await
    }

    pub(super) async fn append(&mut self, lines: Vec<u8>) -> io::Result<()> {
        let file = self.file.clone();
        blocking(move || (&*file).write_all(&lines)).await
    }

    pub(super) async fn publish(self) -> io::Result<()> {
        let (file, hidden) = (self.file.clone(), self.hidden.clone());
        let publish = move |dir: &PosixDir, name: &[u8]| {
            file.sync_all()?;
            dir.rename(hidden.as_bytes(), dir, name)?;
            dir.sync()
        };
        self.dir.with(&self.name, publish).await
    }
}

impl Drop for Manifest {
    fn drop(&mut self) {
        let (dir, hidden) = (self.dir.clone(), self.hidden.clone());
        detach(blocking(move || drop(dir.remove(hidden.as_bytes(), false))));
    }
}

/// The lines for one file, with its path escaped as coreutils does it.
pub(crate) fn lines(path: &[u8], size: u64, digest: &[u8]) -> Vec<u8> {
    // A bare "-" would mean standard input.
    let mut escaped = if path == b"-" { b"./".to_vec() } else { Vec::new() };
    let mut mark = "";
    for &byte in path {
        if b"\\\n\r".contains(&byte) {
            escaped.extend(byte.escape_ascii());
            mark = "\\";
        } else {
            escaped.push(byte);
        }
    }
    let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    [format!("# {size} bytes\n{mark}{digest}  ").as_bytes(), &escaped, b"\n"].concat()
}
