//! Each daemon's share of a stage-in: the directories, files and chunks that it owns.

use std::fmt::Display;
use std::rc::Rc;

use futures::stream;
use mayfly_base::Result;
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::{Call, Router};
use rkyv::{Archive, Deserialize, Serialize};

use super::batch;
use super::batch::StageLinkedFile;
use super::file::{DirPair, Incoming, MountDir, set_mode_and_time};
use super::large::FillChunks;
use crate::external::{Dir, FileEntry, Stat, failure};
use crate::job::{Job, JobSpec, Jobs, Visitor, Walker};
use crate::mount::Mount;
use crate::paths::join;
use crate::report::Outcome;
use crate::settings::Settings;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// Only counts, to foresee the time and the space that the copy needs.
    Survey,
    Copy,
}

/// Walks the subdirectory `name` of `parent`.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct StageDir {
    spec: JobSpec,
    pass: Pass,
    parent: MountDir,
    name: Vec<u8>,
}

impl Call for StageDir {
    type Reply = Outcome;
}

/// Copies or counts some names of one directory that are not directories.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct StageFiles {
    spec: JobSpec,
    pass: Pass,
    parent: MountDir,
    files: Vec<FileEntry>,
}

impl Call for StageFiles {
    type Reply = Outcome;
}

pub(crate) struct StageIn {
    pub(crate) mount: Rc<Mount>,
    pub(crate) jobs: Rc<Jobs>,
    pub(crate) settings: Rc<Settings>,
    /// One for each [`Pass`], so that a survey runs ahead of its copy.
    walkers: [Walker; 2],
}

impl StageIn {
    pub(crate) fn serve(
        router: &Router,
        mount: &Rc<Mount>,
        jobs: &Rc<Jobs>,
        settings: &Rc<Settings>,
    ) -> Rc<StageIn> {
        let walkers = [mount.rpc.map().nodes(); 2].map(Walker::new);
        let (mount, jobs, settings) = (mount.clone(), jobs.clone(), settings.clone());
        let this = Rc::new(StageIn { mount, jobs, settings, walkers });
        router.add(&this, async |this, call, _| this.stage_dir(call).await);
        router.add(&this, async |this, call, _| this.stage_files(call).await);
        router.add(&this, async |this, call, _| this.stage_linked_file(call).await);
        router.add(&this, async |this, call, _| this.fill_chunks(call).await);
        this
    }

    async fn stage_dir(&self, call: StageDir) -> Result<Outcome> {
        let StageDir { spec, pass, parent, name } = call;
        let job = self.jobs.join(spec);
        let (top, path) = (job.top().await?, join(&parent.path, &name));
        if job.spec.address.is_own_directory(self.mount.paths(), &path).await {
            return Ok(Outcome::default());
        }
        let walked = async {
            let source = top.descend(&path).await.map_err(failure)?;
            let stat = match (pass, &source) {
                (Pass::Copy, Dir::Posix(_)) => source.stat(b"").await.map_err(failure)?,
                _ => None,
            };
            let ino = match pass {
                Pass::Survey => Ino::ROOT,
                Pass::Copy => self.mount.make_directory(parent.ino, &name).await?,
            };
            self.fill_dir(DirVisit { job: &job, pass, dir: &MountDir { path, ino } }, &source, stat)
                .await
        };
        Ok(walked.await.unwrap_or_else(|error| {
            let visit = DirVisit { job: &job, pass, dir: &parent };
            visit.failure(&name, &format!("this folder and all in it: {error}"))
        }))
    }

    /// Copies what is in a directory, and then gives it the mode and time of `stat`.
    pub(super) async fn fill_dir(
        &self,
        visit: DirVisit<'_>,
        source: &Dir,
        stat: Option<Stat>,
    ) -> Result<Outcome> {
        let DirVisit { job, pass, dir } = visit;
        let pages =
            stream::try_unfold(source.list().await.map_err(failure)?, async |mut listing| {
                Ok(listing.next_page().await.map_err(failure)?.map(|page| (page, listing)))
            });
        let mut outcome = self.walkers[pass as usize].walk(&visit, pages).await;
        if let Some(stat) = stat.filter(|_| dir.ino != Ino::ROOT)
            && let Err(error) = set_mode_and_time(&self.mount, dir.ino, &stat).await
        {
            outcome.merge(job.failure(&dir.path, b"", format!("its mode and time: {error}")));
        }
        Ok(outcome)
    }

    async fn stage_files(&self, call: StageFiles) -> Result<Outcome> {
        let StageFiles { spec, pass, parent, files } = call;
        let job = &self.jobs.join(spec);
        let source = match job.top().await?.descend(&parent.path).await {
            Ok(source) => source,
            Err(error) => return Ok(DirVisit { job, pass, dir: &parent }.fail_all(&files, error)),
        };
        let parent = DirPair { mount: &self.mount, job, source: &source, copy: &parent };
        if pass == Pass::Copy {
            return Ok(batch::copy(parent, &files).await);
        }
        batch::survey(parent, &files).await;
        Ok(Outcome::default())
    }

    async fn stage_linked_file(&self, call: StageLinkedFile) -> Result<Outcome> {
        let job = &self.jobs.join(call.spec);
        let source = &job.top().await?.descend(&call.parent.path).await.map_err(failure)?;
        let parent = DirPair { mount: &self.mount, job, source, copy: &call.parent };
        let file = Incoming { parent, name: &call.name, origin: None, stat: &call.stat };
        Ok(file.conclude(file.copy_or_link().await))
    }

    async fn fill_chunks(&self, call: FillChunks) -> Result<Result<()>> {
        call.run(&self.mount, &self.jobs.join(call.spec.clone())).await
    }
}

/// One pass over one directory.
#[derive(Clone, Copy)]
pub(super) struct DirVisit<'a> {
    pub job: &'a Job,
    pub pass: Pass,
    pub dir: &'a MountDir,
}

impl DirVisit<'_> {
    fn fail_all(&self, files: &[FileEntry], reason: impl Display) -> Outcome {
        files.iter().map(|(name, _)| self.failure(name, &reason.to_string())).collect()
    }
}

impl Visitor for DirVisit<'_> {
    fn owner(&self, name: &[u8]) -> Rank {
        let rpc = &self.job.rpc;
        rpc.map().primary(rpc.placement().name(self.dir.ino, name))
    }

    async fn visit_files(&self, owner: Rank, files: Vec<FileEntry>) -> Outcome {
        let (spec, parent) = (self.job.spec.clone(), self.dir.clone());
        let call = StageFiles { spec, pass: self.pass, parent, files: files.clone() };
        self.job.delegate(owner, call).await.unwrap_or_else(|error| self.fail_all(&files, error))
    }

    async fn visit_dir(&self, owner: Rank, name: Vec<u8>) -> Outcome {
        let (spec, parent) = (self.job.spec.clone(), self.dir.clone());
        let call = StageDir { spec, pass: self.pass, parent, name: name.clone() };
        let walked = self.job.delegate(owner, call).await;
        walked.unwrap_or_else(|error| self.failure(&name, &error.to_string()))
    }

    /// What a survey cannot reach, the copy will report.
    fn failure(&self, name: &[u8], reason: &str) -> Outcome {
        match self.pass {
            Pass::Survey => Outcome::default(),
            Pass::Copy => self.job.failure(&self.dir.path, name, reason),
        }
    }

    fn check(&self) -> Result<()> {
        self.job.check()
    }
}
