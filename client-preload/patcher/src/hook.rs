//! Installs the hooks, and is where each patched call arrives.
//!
//! Nothing here takes a lock, so a signal handler or a forked child can always enter. What every
//! call reads is written before the first site is patched. What changes later changes only inside
//! ld.so's calls, and ld.so loads and unloads under a lock of its own.

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_int};
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::arch;
use crate::interface::{Call, Handler, Hooks, Verdict};
use crate::kernel::Descriptor;
use crate::loader::{self, Arrival, Loaded};
use crate::numbers::{NUMBERS, Numbers};
use crate::patch::{Job, Patcher};
use crate::plan::Cache;
use crate::stub_area::StubAreas;

struct Global<T>(UnsafeCell<T>);

// SAFETY: see the module's invariants; each access says which it relies on.
unsafe impl<T> Sync for Global<T> {}

struct Settings {
    hooks: Option<&'static Hooks>,
    wanted: Numbers,
    handlers: [Option<Handler>; NUMBERS],
}

struct Loading {
    patcher: Patcher,
    arrival: Option<Arrival>,
}

static SETTINGS: Global<Settings> =
    Global(UnsafeCell::new(Settings { hooks: None, wanted: Numbers::NONE, handlers: [None; _] }));
static LOADING: Global<Loading> = Global(UnsafeCell::new(Loading {
    patcher: Patcher { cache: None, areas: StubAreas::new() },
    arrival: None,
}));
/// Where ld.so's stubs are. Until `install` is done, none is taken for one.
static LOADER_STUBS_START: AtomicUsize = AtomicUsize::new(0);
static LOADER_STUBS_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Patches every loaded object but the shim and the vDSO, and each later one before any of its
/// code runs. Plans are kept in `plan_dir`, which only trusted users may be able to write to.
///
/// # Safety
/// Call it once, from the shim's constructor. The hooks must use no registers that `arch` does not
/// save.
pub unsafe fn install(hooks: &'static Hooks, plan_dir: Option<&CStr>) {
    // SAFETY: no site is patched yet, and ld.so's calls are not watched until the end.
    let (settings, loading) = unsafe { (&mut *SETTINGS.0.get(), &mut *LOADING.0.get()) };
    for (number, handler) in (0..).zip(&mut settings.handlers) {
        *handler = (hooks.handler)(number);
    }
    let wanted = Numbers::matching(|number| settings.handlers[number as usize].is_some());
    let watched =
        Numbers::matching(|number| wanted.contains(number) || loader::WATCHED.contains(&number));
    (settings.hooks, settings.wanted) = (Some(hooks), wanted);
    loading.patcher.cache = plan_dir.and_then(Cache::new);
    arch::set_hook(enter);
    for number in watched.iter() {
        let may_skip = !loader::WATCHED.contains(&number);
        arch::admit(number, (hooks.shortcut)(number).filter(|_| may_skip));
    }

    let mut loader_stubs = 0..0;
    loader::for_each_loaded(&mut |object| {
        let wanted = if object.is_loader() { &watched } else { &wanted };
        // SAFETY: each loaded object is visited once.
        let stubs = unsafe { loading.patcher.patch(&job(&object, wanted, hooks)) };
        if object.is_loader() {
            loader_stubs = stubs.unwrap_or_default();
        }
    });
    LOADER_STUBS_START.store(loader_stubs.start, Ordering::Relaxed);
    LOADER_STUBS_BYTES.store(loader_stubs.len(), Ordering::Release);
}

fn job<'a>(object: &Loaded<'a>, wanted: &'a Numbers, hooks: &Hooks) -> Job<'a> {
    let &Loaded { headers, bias, origin } = object;
    Job { headers, bias, origin, wanted, unpatched: hooks.unpatched }
}

/// Called from the stub whose `done` label is `stub`.
extern "C" fn enter(call: &Call, stub: usize) -> Verdict {
    // SAFETY: it was written before any stub could run.
    let settings = unsafe { &*SETTINGS.0.get() };
    let loader_bytes = LOADER_STUBS_BYTES.load(Ordering::Acquire);
    let from_loader = stub.wrapping_sub(LOADER_STUBS_START.load(Ordering::Relaxed)) < loader_bytes;
    // SAFETY: that is what `entry.s` passes.
    let is_cancellation_point = || unsafe { arch::is_cancellation_point(stub) };
    if from_loader {
        settings.watch(call)
    } else if arch::OPENING.contains(&call.number) && is_cancellation_point() {
        cancellable(settings, call)
    } else {
        settings.handle(call)
    }
}

/// Lets `pthread_cancel` end the thread anywhere in a call, as glibc did around every blocking call
/// before 2.41. Since then it cancels only at its own `syscall`, and would miss one in the hook.
#[cold]
#[inline(never)]
fn cancellable(settings: &Settings, call: &Call) -> Verdict {
    const ASYNCHRONOUS: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcanceltype(new: c_int, old: &mut c_int) -> c_int;
    }
    let mut before = 0;
    pthread_setcanceltype(ASYNCHRONOUS, &mut before);
    let verdict = settings.handle(call);
    pthread_setcanceltype(before, &mut 0);
    verdict
}

impl Settings {
    fn handle(&self, call: &Call) -> Verdict {
        match self.handlers.get(call.number as usize) {
            Some(Some(handler)) => handler(call),
            _ => Verdict::PASS,
        }
    }

    /// Handles a call of ld.so. Kept apart for its large frame, which other calls must not pay for.
    #[cold]
    #[inline(never)]
    fn watch(&self, call: &Call) -> Verdict {
        // SAFETY: ld.so makes the watched calls under its lock, and no use below spans a hook.
        let loading = || unsafe { &mut *LOADING.0.get() };
        let finish = || match self.handle(call) {
            // SAFETY: ld.so asked for this very call.
            Verdict::PASS => unsafe { arch::syscall(call.number, call.args) },
            Verdict(result) => result,
        };
        match call.number {
            libc::SYS_mmap => {
                let result = finish();
                Arrival::mapped(&mut loading().arrival, call, result);
                Verdict(result)
            }
            libc::SYS_munmap => {
                let (result, range) = (finish(), call.args[0]..call.args[0] + call.args[1]);
                if result == 0 {
                    loading().arrival.take_if(|arrival| arrival.is_in(&range));
                    // SAFETY: whatever was in the range has just been unmapped.
                    unsafe { loading().patcher.areas.release(range) };
                }
                Verdict(result)
            }
            libc::SYS_close => {
                if let Some((arrival, hooks)) = loading().arrival.take().zip(self.hooks) {
                    arrival.complete(Descriptor(call.args[0] as i32), |object| {
                        // SAFETY: ld.so has just mapped the object.
                        unsafe { loading().patcher.patch(&job(&object, &self.wanted, hooks)) };
                    });
                }
                self.handle(call)
            }
            _ => self.handle(call),
        }
    }
}
