//! `execve`: runs programs and scripts from the mount, and prepares for whatever program follows.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::layout::UNSERVED_DIR;

use super::{locks, spawning};
use crate::client::attach;
use crate::exec::environment::{Environment, Strings};
use crate::exec::invocation::Invocation;
use crate::exec::launch::Launch;
use crate::exec::namespace;
use crate::files::descriptors::{self, fact};
use crate::files::pins;
use crate::paths::operand::Operand;
use crate::paths::route::Outcome;
use crate::paths::{in_place, working_directory};
use crate::process::fork::{self, PROCESS};
use crate::sys::kernel::{self, Result};
use crate::sys::text::Text;
use crate::trace;

pub(crate) fn execute(
    call: &Call,
    operand: Operand,
    arguments: usize,
    variables: usize,
) -> Outcome {
    let Some(mut location) = operand.locate(call) else { return Outcome::Pass };
    let mut invocation = Invocation::default();
    match invocation.make(&mut location) {
        Ok(()) => {}
        Err(error) if invocation.served => return Outcome::Served(Err(error)),
        // The kernel has its own reason to refuse, or the shim could not look.
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => return Outcome::Pass,
        Err(_) => invocation = Invocation::default(),
    }
    let prepared = Environment::for_child(Strings(variables), invocation.service.as_ref())
        .and_then(|environment| {
            hand_over(location.path().to_bytes(), &invocation, &environment)?;
            if !invocation.served && environment.added().next().is_none() {
                return Ok(None);
            }
            Launch::pack(call, &invocation, Strings(arguments), &environment).map(Some)
        });
    drop((invocation, location));
    match prepared {
        Ok(Some(launch)) => Outcome::Served(launch.run()),
        Ok(None) => Outcome::Pass,
        Err(error) => Outcome::Served(Err(error)),
    }
}

/// Does what the end of this program calls for, and what the next one cannot do for itself.
fn hand_over(name: &[u8], invocation: &Invocation, environment: &Environment) -> Result<()> {
    let is_unserved = invocation.service.is_none();
    if is_unserved {
        trace::note(name, " cannot load the shim: of the mount, it can use only what it inherits");
    }
    if invocation.unservable {
        let interpreter = invocation.leading.iter().rev().flatten().next();
        // The program runs whether or not the job can be told.
        _ = record_unserved(interpreter.map_or(name, |path| path));
    }
    if is_unserved || environment.leaves_node {
        let expose = |file: descriptors::Descriptor| match kernel::survives_exec(file.fd) {
            true => pins::expose(file),
            false => Ok(()),
        };
        descriptors::each(expose)?;
    }
    if invocation.takes_namespace && in_place::has_views() && !environment.leaves_views {
        // Where this fails, the program sees the real folders.
        _ = namespace::show_views();
    }
    if is_unserved || environment.leaves_mount {
        working_directory::prepare_for_unserved()?;
    } else if environment.leaves_views {
        working_directory::leave_view();
    }
    spawning::commit_before_exit();
    if PROCESS.locked_files.may_hold_any() && !fork::is_vfork_child() {
        descriptors::used_among(0, u32::MAX)
            .filter_map(descriptors::get_if_used)
            .filter(|file| !file.is(fact::PATH_ONLY) && !kernel::survives_exec(file.fd))
            .for_each(|file| locks::release_process_locks(file.ino));
    }
    Ok(())
}

/// Leaves word of a program that cannot load the shim, unless FUSE serves it.
#[cold]
fn record_unserved(program: &[u8]) -> Result<()> {
    if attach::has_fuse() {
        return Ok(());
    }
    let mut link = attach::in_node_dir(UNSERVED_DIR)?;
    let hash = program.iter().fold(0u64, |hash, &byte| hash.wrapping_mul(257) ^ u64::from(byte));
    link.push(b"/")?;
    link.push_number(hash, 16, 1)?;
    kernel::symlink(Text::of(&[program])?.c_str(), link.c_str())
}
