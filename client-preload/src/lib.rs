//! The Mayfly shim: serves a program's file calls from inside its own process.
//!
//! The patcher sends each system call of interest to `dispatch`, which hands it to one of `calls`.
//! That code can run in a signal handler, on a small stack, or in the child of a fork or vfork, so
//! it has no heap and no thread, and takes no lock that a handler could want.
//!
//! A module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `dispatch` | The table of the calls that the shim looks at |
//! | `arch` | What only one processor has: legacy calls, and assembly |
//! | `calls` | One handler for each kind of call |
//! | `exec`, `trace` | Preparing the next program; `MAYFLY_TRACE` |
//! | `paths` | Which side of the mount a path is on |
//! | `files` | Descriptors in the mount, and I/O on them |
//! | `client` | The shared cache, and the session with the daemon |
//! | `process` | What the shim remembers of the process |
//! | `sys` | System calls and memory, without libc |
#![no_std]

mod arch;
mod calls;
mod client;
mod dispatch;
mod exec;
mod files;
mod other_libc;
mod paths;
mod process;
mod sys;
mod trace;

use core::ffi::{c_char, c_int};

use mayfly_patcher::Hooks;
use mayfly_protocol::Errno;
use mayfly_protocol::layout::{PLAN_DIR, SHARED_CACHE_FILE};

use crate::client::attach;
use crate::exec::auditor;
use crate::process::settings::{self, LOCKER_VARIABLE, Settings, Startup};
use crate::process::{fork, umask};
use crate::sys::kernel;
use crate::sys::text::parse_decimal;

static HOOKS: Hooks =
    Hooks { handler: dispatch::handler, shortcut: arch::shortcut, unpatched: trace::unpatched };

#[cfg_attr(not(test), unsafe(link_section = ".init_array"))]
#[used]
static CONSTRUCTOR: Constructor = start;

type Constructor = extern "C" fn(c_int, *const *const c_char, *const *const c_char);

/// Runs before every other constructor, libc's included, so `environ` is not set yet.
extern "C" fn start(_argc: c_int, _argv: *const *const c_char, envp: *const *const c_char) {
    if !mayfly_patcher::has_glibc() {
        return other_libc::explain();
    }
    let environment = Startup(envp);
    // SAFETY: this is the constructor.
    let Some(mut settings) = (unsafe { Settings::read(environment) }) else { return };
    // SAFETY: likewise.
    unsafe { settings.publish() };
    let auditors = environment.get(auditor::AUDIT_VARIABLE).unwrap_or_default();
    if !settings.is_auditor
        && let Some(entry) = settings::libraries(auditors).find(|it| auditor::is_shim(it))
    {
        // `srun` would pass it on to nodes that lack the file. An exec here adds it when it is needed.
        // SAFETY: the entry ends its list, which is writable, and ld.so has finished with it.
        return unsafe { entry.as_ptr().cast_mut().write_bytes(0, entry.len()) };
    }
    let shared_cache = attach::in_node_dir(SHARED_CACHE_FILE);
    match shared_cache.and_then(|path| kernel::stat_at(libc::AT_FDCWD, path.c_str())) {
        Ok(_) => {}
        Err(Errno::EACCES) => {
            settings.serves_paths = !kernel::is_on_fuse(settings.mount);
            // Another user has the real folders.
            settings.in_place = b"";
            // SAFETY: likewise.
            unsafe { settings.publish() };
        }
        Err(_) => return,
    }
    fork::start();
    umask::start();
    client::start();
    if let Some(locker) = environment.get(LOCKER_VARIABLE)
        && parse_decimal(locker) == Some(kernel::query(libc::SYS_getpid).into())
    {
        fork::PROCESS.locked_files.insert_every_file();
    }
    let plans = attach::in_node_dir(PLAN_DIR).ok();
    // SAFETY: this is the constructor, and it runs once.
    unsafe { mayfly_patcher::install(&HOOKS, plans.as_ref().map(|plans| plans.c_str())) };
}
