//! The survey and the copy of some files of one directory.

use futures::future::join_all;
use mayfly_base::Error;
use mayfly_protocol::Kind;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_rpc::Call;
use rkyv::{Archive, Deserialize, Serialize};
use std::io;

use super::file::{DirPair, Incoming, MountDir};
use super::hard_links::LinkKey;
use crate::external::{Dir, Fetched, FileEntry, Import, PosixDir, Stat, changed, import_symlink};
use crate::job::{Job, JobSpec};
use crate::paths::join;
use crate::report::{Outcome, Totals};

/// Small files that one thread reads in a row.
const GROUP_FILES_MAX: usize = 8;

/// Copies a file that has several names, or links it to the copy of another of them.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct StageLinkedFile {
    pub(crate) spec: JobSpec,
    pub(crate) parent: MountDir,
    pub(crate) name: Vec<u8>,
    pub(crate) stat: Stat,
}

impl Call for StageLinkedFile {
    type Reply = Outcome;
}

pub(super) async fn survey(parent: DirPair<'_>, files: &[FileEntry]) {
    let DirPair { job, source, .. } = parent;
    let _permit = job.io.reserve(0).await;
    let stats = source.stat_all(source_names(job, files)).await;
    for ((name, _), stat) in files.iter().zip(stats) {
        let Ok(Some(mut stat)) = stat else { continue };
        if let (Kind::Symlink, Dir::Posix(directory)) = (stat.kind(), source)
            && let Ok(target) = directory.with(name, PosixDir::read_link).await
            && let Ok(Import::File { stat: file, .. }) = import(parent, name, target).await
        {
            stat = file;
        }
        job.count(|counts| {
            counts.found += Totals::file(stat.size);
            counts.needed_bytes += stat.size.min(stat.allocated) / u64::from(stat.links.max(1));
        });
    }
}

pub(crate) async fn copy(parent: DirPair<'_>, files: &[FileEntry]) -> Outcome {
    let group_files = match parent.source {
        Dir::Posix(_) => files.len().div_ceil(GROUP_FILES_MAX).max(1),
        Dir::S3(..) => 1,
    };
    let groups = files.chunks(group_files).map(|group| copy_group(parent, group));
    join_all(groups).await.into_iter().collect()
}

async fn copy_group(parent: DirPair<'_>, files: &[FileEntry]) -> Outcome {
    let DirPair { job, source, copy, .. } = parent;
    let permit = job.io.reserve(CHUNK_BYTES).await;
    if let Err(cancelled) = job.check() {
        return Outcome::refused(cancelled);
    }
    let (mut outcome, mut later) = (Outcome::default(), Vec::new());
    let fetched = source.fetch(&source_names(job, files), CHUNK_BYTES).await;
    for ((name, _), fetched) in files.iter().zip(fetched) {
        match convert_symlink(parent, name, fetched).await {
            Ok((Fetched { stat, content: Some(content) }, _)) if stat.links <= 1 => {
                let file = Incoming { parent, name, origin: None, stat: &stat };
                outcome.merge(file.conclude(file.copy(Some(content)).await));
            }
            Ok((Fetched { stat, .. }, origin)) => later.push((name, stat, origin)),
            Err(error) => outcome.merge(job.failure(&copy.path, name, error)),
        }
    }
    // What is left takes permits of its own, maybe on other daemons.
    drop(permit);
    for (name, stat, origin) in later {
        let file = Incoming { parent, name, origin: origin.as_deref(), stat: &stat };
        let copied = match stat.kind() {
            Kind::Special => Ok(Outcome { skipped_count: 1, ..Outcome::default() }),
            Kind::Directory => Err(Error::io(changed())),
            _ if stat.links <= 1 => Box::pin(file.copy(None)).await,
            _ => {
                let (spec, parent, name) = (job.spec.clone(), copy.clone(), name.clone());
                let call = StageLinkedFile { spec, parent, name, stat: stat.clone() };
                job.delegate(LinkKey::of(&stat).owner(job), call).await
            }
        };
        outcome.merge(file.conclude(copied));
    }
    outcome
}

fn source_names(job: &Job, files: &[FileEntry]) -> Vec<FileEntry> {
    files.iter().map(|(name, stat)| (job.spec.external_name(name).to_vec(), stat.clone())).collect()
}

async fn import(parent: DirPair<'_>, name: &[u8], target: Vec<u8>) -> io::Result<Import> {
    let DirPair { mount, job, source, copy } = parent;
    import_symlink(mount.paths(), (&job.spec.address, source), &join(&copy.path, name), target)
        .await
}

/// Puts in place of a link what it is to become. The second value is the origin of a file.
async fn convert_symlink(
    parent: DirPair<'_>,
    name: &[u8],
    fetched: io::Result<Fetched>,
) -> io::Result<(Fetched, Option<Vec<u8>>)> {
    let fetched = fetched?;
    let (Kind::Symlink, Some([(_, old)])) = (fetched.stat.kind(), fetched.content.as_deref())
    else {
        return Ok((fetched, None));
    };
    Ok(match import(parent, name, old.to_vec()).await? {
        Import::Link(target) if target == *old => (fetched, None),
        Import::Link(target) => {
            let stat = Stat { size: target.len() as u64, links: 1, ..fetched.stat };
            (Fetched { stat, content: Some(vec![(0, target.into())]) }, None)
        }
        Import::File { origin, stat } => (Fetched { stat, content: None }, Some(origin)),
    })
}
