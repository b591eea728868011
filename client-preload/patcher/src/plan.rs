//! An object's list of sites, and the directory where such lists are kept between processes.
//!
//! Finding the sites means reading all of an object's text, so each node does it once. A plan's
//! file is a checksum followed by its sites. The checksum covers the sites, the key, and the bytes
//! of the object that each site touches: one test rejects a torn file, another version's file and
//! a changed object alike. The cache is only ever a saving, so its failures are not errors.

use alloc::borrow::Cow;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::CStr;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::arch::{self, Site};
use crate::elf::Object;
use crate::kernel::{self, File, HERE, PathBuffer};
use crate::numbers::Numbers;

/// Raise it when the records change, or when the planner would choose differently.
const FORMAT_VERSION: u64 = 3;
const CHECKSUM_BYTES: usize = 8;
const MAX_PLAN_BYTES: usize = 16 << 20;

/// Space for most plans, libc's among them, so that loading one allocates nothing.
pub(crate) type PlanBuffer = [u8; 3072];

/// The contents of a plan's file.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Plan<'a>(Cow<'a, [u8]>);

impl Plan<'_> {
    pub(crate) fn make(object: Object, wanted: &Numbers) -> Self {
        let mut bytes = vec![0; CHECKSUM_BYTES];
        bytes.extend(arch::find_sites(object, wanted).into_iter().flat_map(Site::to_record));
        Self(Cow::Owned(bytes))
    }

    pub(crate) fn sites(&self) -> impl Iterator<Item = Site> + Clone {
        self.records().as_chunks().0.iter().map(Site::from_record)
    }

    /// Gives up the sites whose bytes in `loaded` are not those of the file that was planned.
    pub(crate) fn adapt(&mut self, file: Object, loaded: Object) {
        for record in self.0.to_mut()[CHECKSUM_BYTES..].as_chunks_mut().0 {
            let site = Site::from_record(record);
            if loaded.bytes(site.extent()) != file.bytes(site.extent()) {
                *record = site.given_up().to_record();
            }
        }
    }

    fn records(&self) -> &[u8] {
        self.0.get(CHECKSUM_BYTES..).unwrap_or_default()
    }

    fn checksum(&self, object: Object, key: Key) -> Option<[u8; CHECKSUM_BYTES]> {
        let mut sum = xxh3_64_with_seed(self.records(), key.0);
        for site in self.sites() {
            sum = xxh3_64_with_seed(object.bytes(site.extent())?, sum);
        }
        Some(sum.to_le_bytes())
    }
}

/// Names the plan of one build of an object for one set of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(u64);

impl Key {
    /// `status` is only asked for an object without a build id.
    pub(crate) fn of(
        object: Object,
        wanted: &Numbers,
        status: impl FnOnce() -> Option<libc::stat>,
    ) -> Option<Self> {
        let mix = |sum, word: u64| xxh3_64_with_seed(&word.to_le_bytes(), sum);
        let mut sum = xxh3_64_with_seed(wanted.as_bytes(), FORMAT_VERSION);
        // patchelf moves segments and keeps the build id.
        for load in object.find(libc::PT_LOAD) {
            sum = [load.p_vaddr, load.p_filesz].into_iter().fold(sum, mix);
        }
        if let Some(id) = object.build_id() {
            return Some(Self(xxh3_64_with_seed(id, sum)));
        }
        let file = status()?;
        let changed = [file.st_ctime as u64, file.st_ctime_nsec as u64];
        Some(Self([file.st_dev, file.st_ino].into_iter().chain(changed).fold(sum, mix)))
    }
}

/// A directory of plans. Whoever can write to it decides what is patched.
pub(crate) struct Cache(PathBuffer);

impl Cache {
    pub(crate) fn new(dir: &CStr) -> Option<Self> {
        PathBuffer::new().join(dir.to_bytes()).map(Self)
    }

    pub(crate) fn load<'a>(
        &self,
        object: Object,
        key: Key,
        buffer: &'a mut PlanBuffer,
    ) -> Option<Plan<'a>> {
        let file = File::open(self.path(key)?.as_c_str(), libc::O_RDONLY).ok()?;
        let length = file.0.read_at(buffer, 0).ok()?;
        let plan = Plan(if length < buffer.len() {
            Cow::Borrowed(&buffer[..length])
        } else {
            Cow::Owned(read_whole(&file)?)
        });
        plan.0.starts_with(&plan.checksum(object, key)?).then_some(plan)
    }

    /// Readers see the whole file or none.
    pub(crate) fn store(&self, object: Object, key: Key, plan: &mut Plan) -> Option<()> {
        let checksum = plan.checksum(object, key)?;
        plan.0.to_mut()[..CHECKSUM_BYTES].copy_from_slice(&checksum);
        // Going over the limit would kill the program with SIGXFSZ.
        if plan.0.len() as u64 > file_size_limit()? {
            return None;
        }
        // SAFETY: the call touches no memory.
        let thread = unsafe { kernel::call(libc::SYS_gettid, []) }.ok()?;
        let (path, draft) =
            (self.path(key)?, self.path(key)?.join(b".")?.join_number(thread as u64)?);
        let address = |path: &PathBuffer| path.as_c_str().as_ptr() as usize;
        // SAFETY: the kernel only reads the path.
        let _ = unsafe { kernel::call(libc::SYS_mkdirat, [HERE, address(&self.0), 0o700]) };
        let file =
            File::open(draft.as_c_str(), libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL).ok()?;
        let written = file.0.write(&plan.0) == Ok(plan.0.len());
        // SAFETY: the kernel only reads the paths.
        unsafe {
            let rename = [HERE, address(&draft), HERE, address(&path)];
            if !written || kernel::call(libc::SYS_renameat, rename).is_err() {
                let _ = kernel::call(libc::SYS_unlinkat, [HERE, address(&draft)]);
                return None;
            }
        }
        Some(())
    }

    fn path(&self, key: Key) -> Option<PathBuffer> {
        let dir = PathBuffer::new().join(self.0.as_c_str().to_bytes())?;
        dir.join(b"/")?.join_number(key.0)?.join(b".plan")
    }
}

fn read_whole(file: &File) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (file.0.status().ok()?.st_size as usize).min(MAX_PLAN_BYTES)];
    (file.0.read_at(&mut bytes, 0) == Ok(bytes.len())).then_some(bytes)
}

fn file_size_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let args = [0, libc::RLIMIT_FSIZE as usize, 0, &raw mut limit as usize];
    // SAFETY: the kernel fills `limit`.
    unsafe { kernel::call(libc::SYS_prlimit64, args) }.ok().map(|_| limit.rlim_cur)
}
