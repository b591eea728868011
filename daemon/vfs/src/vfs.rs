//! Puts the parts together, and runs their background tasks.

use std::rc::{Rc, Weak};

use mayfly_base::shared_memory::Shared;
use mayfly_base::{Error, Result, assemble, task};
use mayfly_protocol::shared_cache::SharedCache;
use mayfly_protocol::{Attr, Errno, Ino};
use mayfly_rpc::Router;
use mayfly_server::Dependencies;
use mayfly_server::api::{Inode, Name};

use crate::buffers::{BufferSource, Buffers};
use crate::cache::{BlockCache, Cache, CachedInode, Evictor, Fetcher, Holds, Imports, Lookups};
use crate::datasets::{DatasetSource, Datasets};
use crate::fronts::Fronts;
use crate::io::{
    Flusher, Mapper, Mappings, OpenWriters, Placer, Reader, Refresher, Sender, TwinScanner,
    Verifier, Writer,
};
use crate::ops::{
    Attributes, Caller, Files, Listings, LocalPaths, Locks, Names, Stubs, Walk, WalkError,
};

/// The file system as one node's programs see it.
pub struct Vfs {
    pub names: Rc<Names>,
    pub listings: Rc<Listings>,
    pub attributes: Rc<Attributes>,
    pub files: Rc<Files>,
    pub reader: Rc<Reader>,
    pub writer: Rc<Writer>,
    pub mappings: Rc<Mappings>,
    pub locks: Rc<Locks>,
    pub open_writers: Rc<OpenWriters>,
    pub fronts: Rc<Fronts>,
    cache: Rc<Cache>,
    evictor: Rc<Evictor>,
    flusher: Rc<Flusher>,
    datasets: Rc<Datasets>,
    buffers: Rc<Buffers>,
}

impl Vfs {
    /// Sets up an empty cache, or finds what a killed daemon's programs have open, and adds the
    /// handlers. `run_id` tells the instance's daemons from those of a later rescue.
    pub fn load(
        router: &Router,
        dependencies: &Dependencies,
        shared: Shared<SharedCache>,
        run_id: u32,
    ) -> Result<Rc<Vfs>> {
        let Dependencies { rpc, metadata, chunks, ops, background, memory_bytes } = dependencies;
        let (fronts, datasets) = (Rc::new(Fronts::new(rpc.deadline())), Rc::<Datasets>::default());

        let cache = Rc::new(
            assemble!(Cache { rpc, metadata, chunks, shared, fronts, background; inodes, names, busy, generations, streams }),
        );
        let evictor = Evictor::new(&cache, *memory_bytes);
        let holds =
            assemble!(Holds { rpc, cache, evictor, datasets; cohort, revocations }).serve(router);
        let fetcher = assemble!(Fetcher { rpc, datasets });
        let blocks =
            Rc::new(assemble!(BlockCache { cache, chunks, fetcher; fills, fetched_bytes }));
        let buffers = Rc::<Buffers>::default();
        let imports = Rc::new(assemble!(Imports { holds, buffers }));
        let lookups =
            Rc::new(assemble!(Lookups { rpc, cache, holds, blocks, datasets, imports; reading }));

        let refresher = assemble!(Refresher { rpc, cache, holds, blocks }).serve(router);
        let verifier = Rc::new(assemble!(Verifier { cache, blocks }));
        let placer = Rc::new(assemble!(Placer { rpc, cache; claimed, locks }));
        let sender =
            Rc::new(assemble!(Sender { rpc, metadata, cache, holds, blocks, placer, buffers }));
        let flusher =
            assemble!(Flusher { cache, holds, sender, refresher; buffered_bytes }).serve(router);
        let mapper = Rc::new(assemble!(Mapper { rpc, ops, chunks, cache, flusher, refresher }));
        let twins = Rc::new(assemble!(TwinScanner { chunks, cache, holds, flusher, refresher }));
        let mappings =
            assemble!(Mappings { chunks, cache, holds, flusher, refresher, mapper, placer, twins, verifier, buffers; locks })
                .serve(router);
        let reader = Rc::new(assemble!(Reader {
            chunks,
            cache,
            holds,
            blocks,
            flusher,
            mappings,
            verifier
        }));
        let writer =
            assemble!(Writer { rpc, ops, cache, holds, flusher, refresher, mappings, buffers })
                .serve(router);
        let open_writers = assemble!(OpenWriters { rpc, cache, writer, run_id; unreported, opened, creating, is_reporting }).serve(router);

        let attributes =
            Rc::new(assemble!(Attributes { rpc, ops, cache, holds, writer, refresher }));
        let local_paths = Rc::new(assemble!(LocalPaths { cache, holds; paths }));
        let listings = Rc::new(assemble!(Listings { rpc, datasets, imports }));
        let stubs = Rc::new(assemble!(Stubs { rpc, holds, lookups, listings, buffers }));
        let names = Rc::new(assemble!(Names {
            local_paths,
            rpc,
            ops,
            cache,
            holds,
            lookups,
            datasets,
            stubs,
            attributes,
            writer
        }));
        let files = Rc::new(assemble!(Files {
            rpc,
            ops,
            cache,
            holds,
            evictor,
            lookups,
            names,
            attributes,
            reader,
            writer,
            open_writers,
            buffers
        }));

        let locks = assemble!(Locks { rpc, cache, writer, refresher }).serve(router);

        if rpc.incarnation() > 1 {
            holds.recover()?;
        }
        Ok(Rc::new(Vfs {
            names,
            listings,
            attributes,
            files,
            reader,
            writer,
            mappings,
            locks,
            open_writers,
            fronts,
            cache,
            evictor,
            flusher,
            datasets,
            buffers,
        }))
    }

    pub fn shared_cache(&self) -> &Shared<SharedCache> {
        &self.cache.shared
    }

    /// The files that programs may have open. It may be asked in the middle of any change.
    pub fn held_files(&self) -> Vec<Ino> {
        self.cache.inodes.borrow().values().filter(|it| it.may_be_file()).map(|it| it.ino).collect()
    }

    pub fn walk<'a>(&'a self, caller: &'a Caller, start: Ino, path: Vec<u8>) -> Walk<'a> {
        Walk::new(&self.files, caller, start, path)
    }

    /// What a relative path leads to; `EXDEV` if it leaves the mount.
    pub async fn resolve(
        &self,
        caller: &Caller,
        start: Ino,
        path: &[u8],
        follow: bool,
    ) -> Result<Attr> {
        self.walk(caller, start, path.to_vec()).resolve(follow).await.map_err(|error| match error {
            WalkError::Failed(error) => error,
            WalkError::Escaped(_) => Error::new(Errno::EXDEV, "the path leaves the mount"),
        })
    }

    pub fn set_dataset_source(&self, source: Weak<dyn DatasetSource>) {
        _ = self.datasets.source.set(source);
    }

    /// Leaves `name`, and all below it, to the dataset source. `ancestors` lead to it.
    pub fn attach_dataset(&self, name: Name, ancestors: Vec<Inode>) {
        self.cache.drop_name(&name);
        self.datasets.cover(Some(name), ancestors);
    }

    /// Has `source` serve the buffers, of which one lies in the last of `ancestors`.
    pub fn attach_buffer(&self, source: Weak<dyn BufferSource>, ancestors: Vec<Inode>) {
        _ = self.buffers.source.set(source);
        self.datasets.cover(None, ancestors);
    }

    /// Says that the source of the buffer at `name` was missing at the start.
    pub fn await_buffer(&self, name: Name) {
        self.buffers.missing_tops.borrow_mut().push(name);
    }

    /// Makes a walk that comes to `directory` by `..` leave the mount, for this absolute path.
    pub fn add_exit(&self, directory: Ino, path: Vec<u8>) {
        self.datasets.add_exit(directory, path);
    }

    /// Call when [`PageCache::usage`](crate::PageCache::usage) has risen. Writers on the shim see
    /// that from here on, and the writes of those who did not are noted.
    pub fn announce_page_use(&self, ino: Ino) {
        self.cache.get(ino).inspect(|file| self.cache.publish(file));
        self.fronts.take_posted_writes();
    }

    /// Does a few microseconds of what would otherwise wait for the background tasks: letting go of
    /// a file costs a quarter of making it. Returns false if there is nothing to do.
    pub fn use_idle_moment(&self) -> bool {
        self.evictor.release_one_created()
    }

    /// Commits behind the writers, and notices last closes. Returns whether anything is left.
    pub fn run_background_tasks(&self) -> bool {
        let (busy, mut unwanted) = (self.cache.busy_inodes(), Vec::new());
        for &ino in &busy {
            match self.cache.get(ino) {
                Some(file) if file.state().writes.is_dirty() || file.is_pinned() => self.tend(file),
                Some(file) if self.evictor.is_unwanted(&file) => unwanted.push(ino),
                _ => _ = self.cache.busy.borrow_mut().remove(&ino),
            }
        }
        self.evictor.release_closed(unwanted);
        self.cache.streams.expire() | self.open_writers.report() | !busy.is_empty()
    }

    fn tend(&self, file: Rc<CachedInode>) {
        if std::mem::replace(&mut file.state_mut().hold.tended, true) {
            return;
        }
        let (mappings, flusher) = (self.mappings.clone(), self.flusher.clone());
        task::start(async move {
            // A failure either sticks to the file, or leaves the work for the next round.
            _ = mappings.tend(&file).await;
            _ = flusher.commit(&file).await;
            file.state_mut().hold.tended = false;
        });
    }
}
