//! Patches one loaded object: gets its plan, writes its stubs, and redirects its sites.
//!
//! A site is either redirected to a finished stub or left as it was and reported.

use core::ffi::CStr;
use core::ops::Range;

use libc::Elf64_Phdr;

use crate::arch::{self, OPERAND_MARGIN_BYTES, STUB_BYTES, Site};
use crate::elf::Object;
use crate::kernel::{self, Contents, Descriptor, File, PathBuffer};
use crate::numbers::Numbers;
use crate::plan::{Cache, Key, Plan, PlanBuffer};
use crate::stub_area::StubAreas;

/// Text up to this size is searched sooner than a plan is opened, and mostly has no site.
const SMALL_TEXT_BYTES: usize = 32 << 10;

/// The file that an object was loaded from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Program,
    Path(&'a CStr),
    Open(Descriptor),
}

impl Origin<'_> {
    const PROGRAM: &'static CStr = c"/proc/self/exe";

    fn status(self) -> Option<libc::stat> {
        match self {
            Origin::Program => kernel::status(Self::PROGRAM).ok(),
            Origin::Path(path) => kernel::status(path).ok(),
            Origin::Open(descriptor) => descriptor.status().ok(),
        }
    }

    fn contents(self) -> Option<Contents> {
        let path = match self {
            Origin::Program => Self::PROGRAM,
            Origin::Path(path) => path,
            Origin::Open(descriptor) => return Contents::of(descriptor).ok(),
        };
        Contents::of(File::open(path, libc::O_RDONLY).ok()?.0).ok()
    }

    fn name(self, buffer: &mut [u8]) -> Option<usize> {
        let link = match self {
            Origin::Path(path) => {
                let name = path.to_bytes();
                return buffer
                    .get_mut(..name.len())
                    .map(|to| to.copy_from_slice(name))
                    .and(Some(name.len()));
            }
            Origin::Program => PathBuffer::new().join(Self::PROGRAM.to_bytes())?,
            Origin::Open(file) => {
                PathBuffer::new().join(b"/proc/self/fd/")?.join_number(file.0 as u64)?
            }
        };
        kernel::read_link(link.as_c_str(), buffer).ok().map(<[u8]>::len)
    }
}

pub(crate) struct Patcher {
    pub(crate) cache: Option<Cache>,
    pub(crate) areas: StubAreas,
}

/// One object to patch.
pub(crate) struct Job<'a> {
    pub(crate) headers: &'a [Elf64_Phdr],
    pub(crate) bias: usize,
    pub(crate) origin: Origin<'a>,
    pub(crate) wanted: &'a Numbers,
    pub(crate) unpatched: fn(object: &[u8], offset: usize),
}

impl Patcher {
    /// Returns the pages that hold the object's stubs.
    ///
    /// # Safety
    /// The object must be mapped as its headers say, and not patched yet.
    pub(crate) unsafe fn patch(&mut self, job: &Job) -> Option<Range<usize>> {
        // SAFETY: the caller's.
        let object = unsafe { Object::loaded(job.headers, job.bias) };
        let text_bytes: usize = object.code().map(|(_, code)| code.len()).sum();
        if text_bytes <= SMALL_TEXT_BYTES && arch::candidates(object).next().is_none() {
            return None;
        }
        let mut buffer = [0; size_of::<PlanBuffer>()];
        let plan = self.plan(object, job, &mut buffer);
        plan.sites().filter(|site| !site.is_patchable()).for_each(|site| job.report(site));

        let sites = plan.sites().filter(Site::is_patchable);
        let near = job.surroundings(object, sites.clone())?;
        let area = self.areas.allocate(near, sites.clone().count() * STUB_BYTES);
        // SAFETY: the area is new, and has space for a stub for each site.
        let area = area.filter(|area| unsafe { job.write_stubs(object, sites.clone(), area) });
        let Some(area) = area else {
            sites.for_each(|site| job.report(site));
            return None;
        };
        for load in object.find(libc::PT_LOAD) {
            // SAFETY: the stubs are in place, in the order of the sites.
            unsafe {
                job.redirect_segment(load, sites.clone().zip(area.clone().step_by(STUB_BYTES)))
            };
        }
        Some(area)
    }

    fn plan<'a>(&self, object: Object, job: &Job, buffer: &'a mut PlanBuffer) -> Plan<'a> {
        let key = || Key::of(object, job.wanted, || job.origin.status());
        let cache = self.cache.as_ref().and_then(|cache| Some((cache, key()?)));
        if let Some(plan) = cache.and_then(|(cache, key)| cache.load(object, key, buffer)) {
            return plan;
        }
        // A debugger's or tracer's breakpoint in memory can hide a site. So the file is planned
        // where it can be had, and a plan made from memory is not passed on to other processes.
        let contents = job.origin.contents();
        let file = contents.as_ref().and_then(|contents| Object::from_file(contents.bytes()));
        let Some(file) = file.filter(|file| file.matches(&object)) else {
            return Plan::make(object, job.wanted);
        };
        let mut plan = Plan::make(file, job.wanted);
        if let Some((cache, key)) = cache {
            cache.store(file, key, &mut plan);
        }
        plan.adapt(file, object);
        plan
    }
}

impl Job<'_> {
    /// What the stubs should reach: the whole object, for the sake of moved operands, or as much
    /// of a huge one as leaves space to place them. `None` if there is no site.
    fn surroundings(
        &self,
        object: Object,
        sites: impl Iterator<Item = Site> + Clone,
    ) -> Option<Range<usize>> {
        let addresses = sites.map(|site| site.address);
        let (span, margin) = (object.span(), OPERAND_MARGIN_BYTES);
        let start = span.start.max(addresses.clone().min()?.saturating_sub(margin));
        let end = span.end.min(addresses.max()? + margin);
        Some(self.bias.wrapping_add(start)..self.bias.wrapping_add(end))
    }

    /// Fills the area and makes it executable. A stub that cannot be built stays zero.
    unsafe fn write_stubs(
        &self,
        object: Object,
        sites: impl Iterator<Item = Site>,
        area: &Range<usize>,
    ) -> bool {
        for (site, place) in sites.zip(area.clone().step_by(STUB_BYTES)) {
            if let Some(stub) =
                arch::build_stub(object, self.bias, site, place, arch::entry_address())
            {
                // SAFETY: the caller's area is writable, and `place` is inside it.
                unsafe { (place as *mut [u8; STUB_BYTES]).write(stub) };
            }
        }
        // SAFETY: nothing writes to the area again.
        unsafe { kernel::protect(area.clone(), libc::PROT_READ | libc::PROT_EXEC) }.is_ok()
    }

    unsafe fn redirect_segment(
        &self,
        load: &Elf64_Phdr,
        stubs: impl Iterator<Item = (Site, usize)>,
    ) {
        let own = load.p_vaddr as usize..(load.p_vaddr + load.p_filesz) as usize;
        let mut stubs = stubs.filter(|(site, _)| own.contains(&site.address)).peekable();
        if stubs.peek().is_none() {
            return;
        }
        // All of the segment, so that it stays one mapping; and still executable, because its
        // code may be running: ld.so's is.
        let text = self.bias.wrapping_add(own.start)..self.bias.wrapping_add(own.end);
        // SAFETY: the object is mapped.
        let usual = arch::text_protection(unsafe { Object::loaded(self.headers, self.bias) });
        // SAFETY: no access is taken away.
        let writable = unsafe { kernel::protect(text.clone(), usual | libc::PROT_WRITE) }.is_ok();
        for (site, place) in stubs {
            // SAFETY: the caller's stubs are readable, and the text is writable when it is written.
            unsafe {
                if writable && *(place as *const u64) != 0 {
                    arch::redirect(self.bias, site, place);
                } else {
                    self.report(site);
                }
            }
        }
        if load.p_flags & libc::PF_W == 0 {
            // SAFETY: this is the protection that the segment had.
            let _ = unsafe { kernel::protect(text, usual) };
        }
    }

    #[cold]
    fn report(&self, site: Site) {
        let mut name = [0; 1024];
        let length = self.origin.name(&mut name);
        (self.unpatched)(
            length.map_or(b"an unnamed object", |length| &name[..length]),
            site.address,
        );
    }
}
