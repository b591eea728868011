//! A drain's ledger of what it has put at the destination, and the steps that bring both up to date.
//!
//! Only what is in the ledger is ever renamed or removed there, and nothing is removed in a round
//! in which a copy failed. A directory that is new to the destination is filled under a hidden
//! name, so a checkpoint that the job published by renaming its directory appears whole.

use std::collections::BTreeSet;
use std::io;

use futures::stream::{self, StreamExt};
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::order::StartDrain;
use super::scan::{Scan, Tree};
use crate::error::Error;
use crate::node::Node;
use crate::staging::destination::Destination;
use crate::staging::job::Job;
use crate::staging::outside::{Directory, Folder, join, split};
use crate::staging::{Outcome, Totals, inside, outward};

/// Few, to leave the daemons to the job.
const COPIES_PER_NODE: usize = 8;

#[derive(Default)]
pub(super) struct Ledger(Tree);

#[derive(Default)]
pub(super) struct Round {
    pub outcome: Outcome,
    /// The job moved or changed something meanwhile, so another round may find more.
    pub disturbed: bool,
}

fn is_directory(attr: &Attr) -> bool {
    attr.kind() == Kind::Directory
}

fn is_same(ours: &Attr, theirs: &Attr) -> bool {
    let version = |attr: &Attr| (attr.mode, attr.size, attr.mtime_ns);
    ours.ino == theirs.ino && (is_directory(ours) || version(ours) == version(theirs))
}

/// `path` and all below it.
fn subtree<'a>(tree: &'a Tree, path: &'a [u8]) -> impl Iterator<Item = (&'a Vec<u8>, &'a Attr)> {
    // '0' follows '/'.
    tree.get_key_value(path)
        .into_iter()
        .chain(tree.range([path, b"/"].concat()..[path, b"0"].concat()))
}

fn move_subtree(tree: &mut Tree, from: &[u8], to: &[u8]) {
    let moved: Vec<_> = subtree(tree, from).map(|(path, attr)| (path.clone(), *attr)).collect();
    moved.iter().for_each(|(path, _)| _ = tree.remove(path));
    tree.extend(moved.into_iter().map(|(path, attr)| ([to, &path[from.len()..]].concat(), attr)));
}

impl Ledger {
    fn holds(&self, path: &[u8], attr: &Attr) -> bool {
        self.0.get(path).is_some_and(|held| is_same(held, attr))
    }

    fn missing<'a>(&self, tree: &'a Tree) -> impl Iterator<Item = (&'a Vec<u8>, &'a Attr)> {
        tree.iter().filter(|(path, attr)| !self.holds(path, attr))
    }

    /// What the destination holds under a name that it no longer has in `tree`.
    fn departed(&self, tree: &Tree) -> Vec<(Vec<u8>, Attr)> {
        let left = |(path, attr): &(&Vec<u8>, &Attr)| {
            !path.is_empty() && tree.get(*path).is_none_or(|now| now.ino != attr.ino)
        };
        self.0.iter().filter(left).map(|(path, attr)| (path.clone(), *attr)).collect()
    }

    pub(super) fn pending(&self, tree: &Tree) -> Totals {
        let mut totals = Totals::default();
        self.missing(tree)
            .filter(|(_, attr)| !is_directory(attr))
            .for_each(|(_, attr)| totals += Totals::file(attr.size));
        totals
    }

    /// Runs one round. In the `last` ones, nothing stays hidden and no file is waited for.
    pub(super) async fn catch_up(
        &mut self,
        node: &Node,
        order: &StartDrain,
        scan: &Scan,
        last: bool,
    ) -> Round {
        let round = Round { outcome: scan.outcome.clone(), disturbed: scan.disturbed };
        let files = self.missing(&scan.tree).filter(|(_, attr)| !last && attr.kind() == Kind::File);
        // If that cannot be learnt, the copy will say why.
        let open = stream::iter(files).map(async |(_, attr)| {
            (inside::is_being_written(node, attr).await == Ok(true)).then_some(attr.ino)
        });
        let open: FxHashSet<Ino> =
            open.buffer_unordered(COPIES_PER_NODE).filter_map(std::future::ready).collect().await;
        if self.missing(&scan.tree).all(|(_, attr)| open.contains(&attr.ino))
            && self.departed(&scan.tree).is_empty()
        {
            return round;
        }
        let kind =
            scan.tree.get(&b""[..]).or(self.0.get(&b""[..])).map_or(Kind::Directory, Attr::kind);
        let opened = Destination::open(node, &order.path, kind, order.place.clone(), |plan| {
            plan.finished_only = !last
        })
        .await;
        let destination = match opened {
            Ok(destination) => destination,
            Err(error) => {
                return Round {
                    outcome: Outcome::refused(
                        error.context(format!("cannot write to {}", order.label)),
                    ),
                    ..round
                };
            }
        };
        let Destination { coordinator, top, .. } = &destination;
        let mut steps = Steps {
            ledger: self,
            job: &coordinator.job,
            top,
            order,
            scan,
            open,
            touched: BTreeSet::new(),
            round,
        };
        coordinator.supervise(steps.run(last), |_| ()).await;
        if let Err(error) = destination.remove_witness().await {
            steps.fail(b"", error);
        }
        steps.round
    }
}

struct Steps<'a> {
    ledger: &'a mut Ledger,
    job: &'a Job,
    top: &'a Folder,
    order: &'a StartDrain,
    scan: &'a Scan,
    /// Files that are still open for writing.
    open: FxHashSet<Ino>,
    /// Directories whose names have changed since they were last synced.
    touched: BTreeSet<Vec<u8>>,
    round: Round,
}

impl Steps<'_> {
    async fn run(&mut self, last: bool) {
        let tree = &self.scan.tree;
        if !last && let Some(hidden) = self.hide_new_directories().await {
            self.reconcile(&hidden).await;
            if !self.round.outcome.is_complete() {
                return;
            }
            // A file that changed under its copy is the next round's business.
            let pending = self.ledger.missing(&hidden).map(|(_, attr)| attr.ino);
            self.open.extend(pending);
        }
        self.reconcile(tree).await;
        if self.round.outcome.is_complete() && !self.round.disturbed {
            self.forget_deleted(|_| true).await;
            self.sync().await;
        }
    }

    async fn reconcile(&mut self, tree: &Tree) {
        if self.order.deletes {
            self.clear_the_way().await;
        }
        self.place_directories(tree).await;
        let renamed = self.rename_files(tree).await;
        self.copy_files(tree).await;
        self.sync().await;
        for (old, attr, new) in renamed.into_iter().rev() {
            let arrived = tree.get(&new).is_some_and(|now| self.ledger.holds(&new, now));
            if arrived && self.ledger.holds(&old, &attr) && !tree.contains_key(&old) {
                self.remove(&old, &attr).await;
            }
        }
        self.sync().await;
    }

    fn fail(&mut self, path: &[u8], reason: impl std::fmt::Display) {
        self.round.outcome.merge(Outcome::failure(&join(&self.order.path, path), reason));
    }

    /// The scanned tree with a hidden name for each directory that is to appear whole, if any is.
    async fn hide_new_directories(&self) -> Option<Tree> {
        let (Folder::Posix(_), tree) = (self.top, &self.scan.tree) else { return None };
        let mut hidden = None;
        for (path, attr) in
            self.ledger.missing(tree).filter(|(path, attr)| is_directory(attr) && !path.is_empty())
        {
            // Its parent may have been hidden.
            if hidden.as_ref().unwrap_or(tree).contains_key(path) && !self.exists(path).await {
                // The same after a restart, and different in another job.
                let tag = xxh3_64_with_seed(&self.job.node.settings.secret[..8], attr.ino.0);
                let name = join(split(path).0, format!(".mayfly-{tag:016x}.part").as_bytes());
                move_subtree(hidden.get_or_insert_with(|| tree.clone()), path, &name);
            }
        }
        hidden
    }

    async fn exists(&self, path: &[u8]) -> bool {
        let (folder, name) = split(path);
        let found = async { self.top.descend(folder).await?.stat(name).await };
        found
            .await
            .map_or_else(|error| error.kind() != io::ErrorKind::NotFound, |stat| stat.is_some())
    }

    /// Renames or makes each directory that the destination lacks, parents first.
    async fn place_directories(&mut self, tree: &Tree) {
        let departed = |ledger: &Ledger| -> FxHashMap<Ino, Vec<u8>> {
            ledger.departed(tree).into_iter().map(|(path, attr)| (attr.ino, path)).collect()
        };
        let mut old_paths = departed(self.ledger);
        let mut to_make = Vec::new();
        for (path, attr) in tree.iter().filter(|(_, attr)| is_directory(attr)) {
            if self.ledger.holds(path, attr) {
                continue;
            }
            if let Some(old) = old_paths.get(&attr.ino).cloned()
                && !self.exists(path).await
                && self.rename(&old, path).await.is_ok()
            {
                move_subtree(&mut self.ledger.0, &old, path);
                old_paths = departed(self.ledger);
            } else if self.ledger.0.contains_key(path) {
                // The directory that had this name may yet be renamed.
                to_make.push((path, attr));
            } else {
                self.make_directory(path, attr).await;
            }
        }
        to_make.extend(self.ledger.missing(tree).filter(|(_, attr)| is_directory(attr)));
        for (path, attr) in to_make {
            self.make_directory(path, attr).await;
        }
    }

    async fn make_directory(&mut self, path: &[u8], attr: &Attr) {
        if !path.is_empty()
            && let Err(error) = outward::make_directory(self.top, path, attr.mode).await
        {
            return self.fail(path, error);
        }
        self.touched.insert(split(path).0.into());
        self.ledger.0.insert(path.into(), *attr);
    }

    /// Follows renamed files. Returns what must instead be copied again before its old name goes.
    async fn rename_files(&mut self, tree: &Tree) -> Vec<(Vec<u8>, Attr, Vec<u8>)> {
        let wanted =
            tree.iter().filter(|(path, attr)| is_directory(attr) || !self.ledger.holds(path, attr));
        let new_paths: FxHashMap<Ino, &Vec<u8>> =
            wanted.map(|(path, attr)| (attr.ino, path)).collect();
        let departed = self.ledger.departed(tree).into_iter();
        let mut moves: Vec<_> = departed
            .filter_map(|(old, attr)| Some((old, attr, new_paths.get(&attr.ino)?.to_vec())))
            .collect();
        loop {
            // A name is taken only once its file has moved on. Files in a cycle are copied again.
            let taken: FxHashSet<_> = moves.iter().map(|(old, ..)| old.clone()).collect();
            let mut rest = Vec::new();
            for (old, attr, new) in moves {
                let ready =
                    !is_directory(&attr) && is_same(&attr, &tree[&new]) && !taken.contains(&new);
                if ready && self.rename(&old, &new).await.is_ok() {
                    move_subtree(&mut self.ledger.0, &old, &new);
                } else {
                    rest.push((old, attr, new));
                }
            }
            if rest.len() == taken.len() {
                return rest;
            }
            moves = rest;
        }
    }

    async fn rename(&mut self, old: &[u8], new: &[u8]) -> io::Result<()> {
        let Folder::Posix(top) = self.top else { return Err(io::ErrorKind::Unsupported.into()) };
        let target = new.to_vec();
        let rename = move |top: &Directory, old: &[u8]| {
            let ((old_folder, old_name), (new_folder, new_name)) = (split(old), split(&target));
            top.descend(old_folder)?.rename(old_name, &top.descend(new_folder)?, new_name)
        };
        top.with(old, rename).await?;
        self.touched.extend([split(old).0.into(), split(new).0.into()]);
        Ok(())
    }

    async fn copy_files(&mut self, tree: &Tree) {
        let job = self.job;
        let wanted = |(_, attr): &(_, &Attr)| !is_directory(attr) && !self.open.contains(&attr.ino);
        let files: Vec<_> = self.ledger.missing(tree).filter(wanted).collect();
        let copies = stream::iter(files).map(async |(path, attr)| {
            let (folder, name) = split(path);
            (path, attr, outward::export(job, folder, job.plan.outside_name(name), *attr).await)
        });
        let mut copies =
            copies.buffer_unordered(COPIES_PER_NODE * usize::from(job.node.settings.nodes));
        while let Some((path, attr, copied)) = copies.next().await {
            match copied {
                Ok(outcome) => {
                    self.round.outcome.merge(outcome);
                    self.touched.insert(split(path).0.into());
                    self.ledger.0.insert(path.clone(), *attr);
                }
                Err(Error { errno: Errno::ESTALE | Errno::ENOENT, .. }) => {
                    self.round.disturbed = true
                }
                Err(error) => {
                    let mut known =
                        self.scan.tree.iter().filter(|(_, other)| other.ino == attr.ino);
                    let shown = if self.scan.tree.contains_key(path) { None } else { known.next() };
                    self.fail(shown.map_or(path, |(path, _)| path), error);
                }
            }
        }
    }

    /// Follows the deletions without which a file cannot take a directory's name, or the reverse.
    async fn clear_the_way(&mut self) {
        let changed_kind = |(path, attr): &(&Vec<u8>, &Attr)| {
            self.scan.tree.get(*path).is_some_and(|now| is_directory(now) != is_directory(attr))
        };
        let roots = self.ledger.0.iter().filter(changed_kind);
        let doomed: FxHashSet<_> = roots
            .flat_map(|(path, _)| subtree(&self.ledger.0, path))
            .map(|(path, _)| path.clone())
            .collect();
        self.forget_deleted(|path| doomed.contains(path)).await;
    }

    /// Drops from the ledger, and from the destination if that is wanted, what the job has deleted.
    async fn forget_deleted(&mut self, chosen: impl Fn(&[u8]) -> bool) {
        let tree = &self.scan.tree;
        let waiting: FxHashSet<Ino> = self.ledger.missing(tree).map(|(_, attr)| attr.ino).collect();
        let seen: FxHashSet<Ino> = tree.values().map(|attr| attr.ino).collect();
        for (path, attr) in
            self.ledger.departed(tree).into_iter().rev().filter(|(path, _)| chosen(path))
        {
            if waiting.contains(&attr.ino) {
                continue;
            }
            if !seen.contains(&attr.ino) && self.was_missed(&attr).await {
                self.round.disturbed = true;
                continue;
            }
            // A successor of the same kind replaces it in one step, once it is finished.
            let succeeded =
                tree.get(&path).is_some_and(|now| is_directory(now) == is_directory(&attr));
            if self.order.deletes && !succeeded {
                self.remove(&path, &attr).await;
            } else {
                self.ledger.0.remove(&path);
            }
        }
    }

    /// Whether something that the scan did not see may only have been renamed under it.
    async fn was_missed(&self, attr: &Attr) -> bool {
        match self.job.node.path_of(attr.ino).await {
            Ok(path) => inside::is_within(&path, &self.order.path),
            Err(error) => error.errno != Errno::ENOENT && error.errno != Errno::ESTALE,
        }
    }

    async fn remove(&mut self, path: &[u8], attr: &Attr) {
        let directory = is_directory(attr);
        let removed = match self.top {
            Folder::Posix(top) => {
                top.with(path, move |top, path| {
                    top.descend(split(path).0)?.remove(split(path).1, directory)
                })
                .await
            }
            Folder::S3(..) if directory => Ok(()),
            Folder::S3(bucket, _) => bucket.remove(path).await,
        };
        match removed {
            // What is left in a directory is not the drain's to remove.
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::NotFound
                ) =>
            {
                self.fail(path, format!("its old copy cannot be removed: {error}"));
            }
            _ => {
                self.touched.insert(split(path).0.into());
                self.ledger.0.remove(path);
            }
        }
    }

    async fn sync(&mut self) {
        let Folder::Posix(top) = self.top else { return };
        for path in std::mem::take(&mut self.touched) {
            match top.with(&path, |top, path| top.descend(path)?.sync()).await {
                Err(error) if error.kind() != io::ErrorKind::NotFound => self.fail(&path, error),
                _ => {}
            }
        }
    }
}
