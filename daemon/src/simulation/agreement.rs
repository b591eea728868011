//! Agreement: a script gives the same results from several nodes as in a local directory.
//!
//! Before a step on another node, what the last one wrote is committed, as the promises demand.
//! In a storm a step may fail. The script then ends, and the tree must be as it was before that
//! step or after it, but for the content of the files whose writes were not committed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mayfly_base::Result;
use mayfly_protocol::{Attr, AttrChange, Rank};

use super::local::{self, Local};
use super::program::{Descriptor, Program, Tree, summary};
use super::scenario::Scenario;
use super::script::{Operation, Step, Usage, noise};

/// A script writes no more than this, so that it fits on any one node.
pub(super) const WRITTEN_BYTES_MAX: u64 = 3 << 20;
const OPEN_FILES_MAX: usize = 6;

#[derive(Clone)]
struct OpenFile {
    descriptor: Rc<Descriptor>,
    local: Rc<File>,
    mapped: Option<(u64, u64)>,
}

struct Agreement<'a> {
    scenario: &'a Scenario,
    top: &'a str,
    local: Local,
    files: Vec<OpenFile>,
    /// The files with uncommitted writes, all on one node.
    dirty: Vec<OpenFile>,
    written_bytes: u64,
    /// The tree as it was before a step that failed.
    before_failure: Option<Tree>,
    /// The paths whose writes were not committed then, or after it.
    unsettled: Vec<String>,
    /// The new name of a rename that has failed.
    replaced: Option<String>,
}

pub(super) async fn agree(scenario: &Scenario, top: &str, script: &[Step]) {
    let cluster = &scenario.cluster;
    let local = Local { top: cluster.dir().join(top) };
    std::fs::create_dir(&local.top).unwrap();
    scenario.anyone().make_directory(top).await.unwrap();
    let (files, dirty) = (Vec::new(), Vec::new());
    let mut agreement = Agreement {
        scenario,
        top,
        local,
        files,
        dirty,
        written_bytes: 0,
        before_failure: None,
        unsettled: Vec::new(),
        replaced: None,
    };
    scenario.begin().await;
    _ = agreement.follow(script).await;
    agreement.files.clear();
    agreement.note_unsettled();
    agreement.dirty.clear();
    scenario.end().await;
    agreement.compare_trees().await;
}

fn describe(attr: Attr) -> Vec<u8> {
    summary(attr.mode, attr.links.into(), attr.size).into()
}

impl Agreement<'_> {
    async fn follow(&mut self, script: &[Step]) -> Result<()> {
        for &Step { node, operation } in script {
            let rank = Rank(u16::from(node) % self.scenario.cluster.setup.nodes);
            let pick = |pick: u8| usize::from(pick).checked_rem(self.files.len());
            match operation {
                Operation::Pause { milliseconds } => {
                    tokio::time::sleep(Duration::from_millis(milliseconds)).await
                }
                Operation::Use(file, usage) => {
                    let Some(file) = pick(file) else { continue };
                    self.use_file(file, usage).await?;
                }
                Operation::Close(file) => {
                    let Some(file) = pick(file) else { continue };
                    self.commit().await?;
                    self.files.remove(file);
                }
                _ => self.use_names(rank, operation).await?,
            }
            self.compare_mappings();
        }
        self.commit().await
    }

    async fn commit(&mut self) -> Result<()> {
        for file in self.dirty.clone() {
            self.note(file.descriptor.program.rank, format!("commit {}", file.descriptor.ino));
            let committed = file.descriptor.commit().await;
            self.compare(committed.map(|()| Vec::new()), |_| Ok(Vec::new()))?;
        }
        self.dirty.clear();
        Ok(())
    }

    async fn move_to(&mut self, rank: Rank) -> Result<Program> {
        if self.dirty.first().is_some_and(|file| file.descriptor.program.rank != rank) {
            self.commit().await?;
        }
        Ok(self.scenario.cluster.program(rank))
    }

    fn note(&self, rank: Rank, step: String) {
        self.scenario.cluster.note(format!("{} on node {rank}: {step}", self.top));
    }

    /// Takes a step in the model too. An error means that a fault has cut the step short.
    fn compare(
        &mut self,
        found: Result<Vec<u8>>,
        model: impl FnOnce(&Local) -> io::Result<Vec<u8>>,
    ) -> Result<()> {
        if let Err(error) = &found
            && self.scenario.excuses(error)
        {
            self.before_failure = Some(self.local.tree());
            self.note_unsettled();
            _ = model(&self.local);
            return found.map(drop);
        }
        match (found, model(&self.local)) {
            (Ok(found), Ok(expected)) => assert_same(&found, &expected, self.top),
            (Err(found), Err(expected)) if Some(found.errno.0) == expected.raw_os_error() => {}
            (found, expected) => {
                panic!("{}: {:?} in place of {:?}", self.top, found.map(drop), expected.map(drop))
            }
        }
        Ok(())
    }

    async fn use_names(&mut self, rank: Rank, operation: Operation) -> Result<()> {
        let program = self.move_to(rank).await?;
        let paths: Vec<String> =
            operation.places().into_iter().map(|place| self.local.path(place)).collect();
        self.note(rank, format!("{paths:?} {operation:?}"));
        let path = |index: usize| format!("{}{}", self.top, paths[index]);
        let done = |result: Result<()>| result.map(|()| Vec::new());
        let found = match operation {
            Operation::Open(_, flags) => return self.open(program, &paths[0], flags).await,
            Operation::MakeDirectory(_) => done(program.make_directory(&path(0)).await),
            Operation::Symlink(_, to) => done(program.symlink(&to.to_string(), &path(0)).await),
            Operation::Link(..) => done(program.link(&path(0), &path(1)).await),
            Operation::Rename(_, _, flags) => done(program.rename(&path(0), &path(1), flags).await),
            Operation::Unlink(_) => done(program.remove(&path(0), false).await),
            Operation::RemoveDirectory(_) => done(program.remove(&path(0), true).await),
            Operation::Stat(_) => self.stat(&program, &path(0)).await,
            _ => program.list(&path(0)).await.map(|names| names.join(" ").into()),
        };
        let compared = self.compare(found, |local| local.apply(operation, &paths));
        self.replaced = paths
            .get(1)
            .cloned()
            .filter(|_| compared.is_err() && matches!(operation, Operation::Rename(..)));
        compared
    }

    async fn stat(&self, program: &Program, path: &str) -> Result<Vec<u8>> {
        let attr = program.stat(path).await?;
        // The size stays short of a lost write, which `close` would report.
        for file in self.dirty.iter().filter(|file| file.descriptor.ino == attr.ino) {
            file.descriptor.call(async |node, ino| node.vfs.writer.check(ino)).await?;
        }
        Ok(describe(attr))
    }

    async fn open(&mut self, program: Program, path: &str, flags: i32) -> Result<()> {
        let opened = program.open(&format!("{}{path}", self.top), flags | libc::O_RDWR).await;
        let mut local = None;
        self.compare(opened.as_ref().map(|_| Vec::new()).map_err(Clone::clone), |model| {
            local = Some(model.open(path, flags)?);
            Ok(Vec::new())
        })?;
        if let (Ok(descriptor), Some(local)) = (opened, local) {
            let (descriptor, local) = (Rc::new(descriptor), Rc::new(local));
            self.files.push(OpenFile { descriptor, local, mapped: None });
        }
        if self.files.len() > OPEN_FILES_MAX {
            self.commit().await?;
            self.files.remove(0);
        }
        Ok(())
    }

    async fn use_file(&mut self, index: usize, usage: Usage) -> Result<()> {
        let file = self.files[index].clone();
        let Descriptor { program, ino, .. } = &*file.descriptor;
        let maps = matches!(usage, Usage::Map { .. } | Usage::WriteMapped { .. });
        // Mapped chunks cannot be evicted, and might leave no space for the script's bytes.
        if self.written_bytes + usage.written_bytes() > WRITTEN_BYTES_MAX
            || (maps && self.scenario.is_cramped())
        {
            return Ok(());
        }
        self.move_to(program.rank).await?;
        self.note(program.rank, format!("{ino} {usage:?}"));
        let bytes = noise(self.written_bytes, usage.written_bytes());
        self.written_bytes += usage.written_bytes();
        if usage.changes_data() {
            self.dirty.push(file.clone());
        }
        let found = apply(&file.descriptor, usage, bytes.clone()).await;
        self.compare(found, |_| local::apply(&file.local, usage, &bytes))?;
        match usage {
            Usage::Map { offset, length } => self.files[index].mapped = Some((offset, length)),
            Usage::Write { .. } => {}
            _ if usage.changes_data() => _ = self.dirty.pop(),
            _ => {}
        }
        Ok(())
    }

    /// A mapping shows what has been committed, unless a storm may have cut its node off.
    fn compare_mappings(&self) {
        for OpenFile { descriptor, local, mapped } in &self.files {
            if let Some((offset, length)) = *mapped
                && !self.scenario.may_fail_on(descriptor.program.rank)
                && !self.dirty.iter().any(|dirty| dirty.descriptor.ino == descriptor.ino)
            {
                let what = format!("the mapping of {} from {offset}", descriptor.ino);
                let expected = local::read(local, offset, length).unwrap();
                assert_same(&descriptor.read_backing_file(offset, length), &expected, &what);
            }
        }
    }

    fn note_unsettled(&mut self) {
        let dirty: Vec<u64> =
            self.dirty.iter().map(|file| file.local.metadata().unwrap().ino()).collect();
        let paths = self.local.paths().into_iter().filter(|(_, file)| dirty.contains(&file.ino()));
        self.unsettled.extend(paths.map(|(path, _)| path));
    }

    async fn compare_trees(&self) {
        let unsettled = &self.unsettled;
        let (after, before) = (self.local.tree(), self.before_failure.clone());
        let vague: BTreeSet<u64> =
            unsettled.iter().filter_map(|path| Some(after.get(path)?.1)).collect();
        let fits =
            |path: &String, found: &Tree, model: &Tree| match (found.get(path), model.get(path)) {
                (Some(_), Some((_, content))) if vague.contains(content) => true,
                (Some(_), Some(_)) if unsettled.contains(path) => true,
                // A change that a lost node was part of stays half done.
                (Some(found), Some(model))
                    if self.scenario.has_lost_a_node() && before.is_some() =>
                {
                    found.1 == model.1
                }
                // An empty directory is removed before another takes its name.
                (None, Some((summary, _)))
                    if self.scenario.has_lost_a_node() && self.replaced.as_ref() == Some(path) =>
                {
                    summary.starts_with("mode 40")
                }
                (found, model) => found == model,
            };
        for program in [self.scenario.anyone(), self.scenario.anyone()] {
            let found = program.tree(self.top).await.unwrap();
            let models = [Some(&after), before.as_ref()].into_iter().flatten();
            let mut paths = found.keys().chain(models.clone().flat_map(Tree::keys));
            let agrees = if self.scenario.has_lost_a_node() {
                paths.all(|path| models.clone().any(|model| fits(path, &found, model)))
            } else {
                models.clone().any(|model| paths.clone().all(|path| fits(path, &found, model)))
            };
            let rank = program.rank;
            assert!(agrees, "node {rank} has\n{found:?}\nin place of\n{after:?}\nor\n{before:?}");
        }
    }
}

async fn apply(file: &Descriptor, usage: Usage, bytes: Bytes) -> Result<Vec<u8>> {
    let allocate = async |mode, offset, length| {
        file.call(async move |node, ino| node.vfs.files.allocate(ino, mode, offset, length).await)
            .await
    };
    match usage {
        Usage::Write { offset, .. } => file.write(offset, bytes).await?,
        Usage::Append { .. } => return Ok(file.append(bytes).await?.to_string().into()),
        Usage::Read { offset, length } => return file.read(offset, length).await,
        Usage::Copy { offset, length } => {
            let read =
                file.call(async move |node, ino| node.vfs.reader.read(ino, offset, length).await);
            return Ok(read.await?.into());
        }
        Usage::Map { offset, length } => {
            file.map(offset, length, false).await?;
            return Ok(file.read_backing_file(offset, length));
        }
        Usage::WriteMapped { offset, length } => {
            file.map(offset, length, true).await?;
            let within = length.min(file.stat().await?.size.saturating_sub(offset));
            file.backing.write_all_at(&bytes[..within as usize], offset).unwrap();
            let committed = file.commit().await;
            file.end_writable_mapping();
            committed?;
        }
        Usage::Punch { offset, length } => {
            allocate(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, offset, length).await?
        }
        Usage::Extend { offset, length } => allocate(0, offset, length).await?,
        Usage::Truncate { size } => {
            file.change(AttrChange { size: Some(size), ..AttrChange::default() }).await?
        }
        Usage::Chmod { mode } => {
            file.change(AttrChange { mode: Some(mode), ..AttrChange::default() }).await?
        }
        Usage::Stat => {
            let attr = file.stat().await?;
            // The size stays short of a lost write, which `close` would report.
            file.call(async |node, ino| node.vfs.writer.check(ino)).await?;
            return Ok(describe(attr));
        }
        Usage::Commit => file.commit().await?,
    }
    Ok(Vec::new())
}

#[track_caller]
pub(super) fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let same = found.iter().zip(expected).take_while(|(one, other)| one == other).count();
        let show = |bytes: &[u8]| {
            let around = &bytes[same.saturating_sub(20)..bytes.len().min(same + 20)];
            format!("{} bytes, \"{}\"", bytes.len(), around.escape_ascii())
        };
        panic!("{what}: at byte {same}, {} in place of {}", show(found), show(expected));
    }
}
