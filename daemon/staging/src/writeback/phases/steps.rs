//! Carries out steps at a destination: makes directories, and gives drafts their names.

use std::io::{self};

use crate::external::{Bucket, Dir, PosixDir};
use crate::paths::split;
use crate::writeback::destination::posix;
use crate::writeback::ledger::{Ready, Step};
use crate::writeback::task::{Draft, FileId};

/// Takes the steps in turn, each at its target, up to the first that fails and may be tried again.
/// One thread does them all, so that they follow each other closely.
pub(super) async fn take_steps(top: &Dir, steps: Vec<(Step, Vec<u8>)>) -> Vec<io::Result<FileId>> {
    let mut results = Vec::new();
    let has_failed = |results: &[io::Result<FileId>]| {
        results.last().is_some_and(|last| last.as_ref().is_err_and(|it| !posix::is_refusal(it)))
    };
    match top {
        Dir::Posix(top) => {
            let take = move |top: &PosixDir, _: &[u8]| {
                for (step, target) in steps {
                    if !has_failed(&results) {
                        results.push(take_step(top, step, &target));
                    }
                }
                results
            };
            top.with(b"", take).await
        }
        Dir::S3(bucket, _) => {
            for (step, target) in steps {
                if !has_failed(&results) {
                    results.push(take_step_in_s3(bucket, step, &target).await);
                }
            }
            results
        }
    }
}

fn take_step(top: &PosixDir, step: Step, target: &[u8]) -> io::Result<FileId> {
    match step {
        Step::File(ready) => match (&ready.draft, ready.name(target)) {
            (Draft { path, follows: Some(file_id), .. }, name) => {
                posix::append(top, path, &name, *file_id)
            }
            (Draft { path, shared, .. }, name) => {
                if ready.task.inherits {
                    _ = posix::inherit(top, path, &name);
                }
                posix::place(top, path, *shared, &name)
            }
        },
        Step::Directory { mode } if !target.is_empty() => {
            let (parent, name) = split(target);
            posix::make_dirs(top, parent)?.make_directory(name, mode).map(|_| FileId::default())
        }
        _ => Ok(FileId::default()),
    }
}

async fn take_step_in_s3(bucket: &Bucket, step: Step, target: &[u8]) -> io::Result<FileId> {
    let Step::File(ready) = step else { return Ok(FileId::default()) };
    let (name, Ready { draft, info, .. }) = (ready.name(target), *ready);
    match draft.upload {
        Some((upload, etags)) => bucket.complete(&name, &upload, etags).await?,
        None if draft.path != name => bucket.copy(&draft.path, &name).await?,
        None => {}
    }
    Ok(FileId { size: info.size, mtime_ns: info.mtime_ns, inode: 0 })
}

/// Takes one step at `target`.
pub(super) async fn take_one_step(top: &Dir, step: Step, target: &[u8]) -> io::Result<FileId> {
    take_steps(top, vec![(step, target.into())]).await.remove(0)
}
