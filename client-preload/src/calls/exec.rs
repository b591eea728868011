//! `execve`: runs programs and scripts from the mount, and prepares for whatever program follows.

use core::time::Duration;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::layout::UNSERVED_DIR;

use super::{locks, mapping, spawning};
use crate::descriptors::{self, fact};
use crate::environment::{Environment, Strings};
use crate::kernel::{self, Result, sys};
use crate::location::Location;
use crate::process::{self, PROCESS};
use crate::program::{Program, Service};
use crate::route::{Operand, Outcome};
use crate::scratch::{Scratch, Text};
use crate::{attach, trace, working_directory};

/// How deep Linux lets the interpreter of a script be a script itself.
const SCRIPTS_MAX: usize = 5;
const BUSY_ATTEMPTS_MAX: usize = 100;

/// What the kernel is to run.
#[derive(Default)]
struct Plan {
    /// The path to run in place of the program's own.
    path: Option<Text>,
    /// Arguments that take the place of the first one, last first.
    leading: [Option<Text>; 1 + 2 * SCRIPTS_MAX],
    service: Option<Service>,
    /// It is known to be a program that cannot load the shim.
    unservable: bool,
    /// Some file on the way is in the mount, or was reached through it.
    served: bool,
}

pub(crate) fn execute(
    call: &Call,
    operand: Operand,
    arguments: usize,
    variables: usize,
) -> Outcome {
    let Some(mut location) = operand.locate(call) else { return Outcome::Pass };
    let mut plan = Plan::default();
    match plan.make(&mut location) {
        Ok(()) => {}
        Err(error) if plan.served => return Outcome::Served(Err(error)),
        // The kernel has its own reason to refuse, or the shim could not look.
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => return Outcome::Pass,
        Err(_) => plan = Plan::default(),
    }
    let prepared =
        Environment::for_child(Strings(variables), plan.service.as_ref()).and_then(|environment| {
            hand_over(location.path().to_bytes(), &plan, &environment)?;
            if !plan.served && environment.added().next().is_none() {
                return Ok(None);
            }
            Launch::pack(call, &plan, Strings(arguments), &environment).map(Some)
        });
    drop((plan, location));
    match prepared {
        Ok(Some(launch)) => Outcome::Served(launch.run()),
        Ok(None) => Outcome::Pass,
        Err(error) => Outcome::Served(Err(error)),
    }
}

/// The name by which an interpreter finds its script.
fn script_name(location: &Location) -> Result<Text> {
    let path = location.path().to_bytes();
    if location.directory == libc::AT_FDCWD || path.starts_with(b"/") {
        return Text::of(&[path]);
    }
    let mut name = Text::numbered(b"/dev/fd/", location.directory as u64)?;
    name.push(if path.is_empty() { b"" } else { b"/" })?;
    name.push(path).map(|()| name)
}

impl Plan {
    /// Follows scripts to their interpreters, as the kernel would if it could see the mount.
    fn make(&mut self, location: &mut Location) -> Result<()> {
        let name = script_name(location)?;
        let mut program = self.open(location)?;
        let mut name = Some(name);
        for depth in 0..=SCRIPTS_MAX {
            let Some(current) = program.take() else { return Ok(()) };
            let Some((interpreter, argument)) = current.interpreter() else {
                if current.is_inside() && !current.is_elf() {
                    return Err(Errno::ENOEXEC);
                }
                self.service = current.service();
                self.unservable = self.service.is_none() && current.is_elf();
                self.path = current.runnable_path()?.or(self.path.take());
                return Ok(());
            };
            let interpreter = Text::of(&[interpreter])?;
            program = self.open(&mut Location::new(libc::AT_FDCWD, interpreter.c_str(), true))?;
            let Some(places) = self.leading.get_mut(1 + 2 * depth..3 + 2 * depth) else { break };
            places[0] = (!argument.is_empty()).then(|| Text::of(&[argument])).transpose()?;
            places[1] = Some(interpreter);
            self.leading[0] = self.leading[0].take().or(name.take());
        }
        Err(Errno::ELOOP)
    }

    fn open(&mut self, location: &mut Location) -> Result<Option<Program>> {
        let program = Program::open(location);
        self.served |= location.target().is_some() || location.is_rewritten();
        self.path = Some(Text::of(&[location.path().to_bytes()])?);
        program
    }
}

/// Does what the end of this program calls for, and what the next one cannot do for itself.
fn hand_over(name: &[u8], plan: &Plan, environment: &Environment) -> Result<()> {
    let is_stranger = plan.service.is_none();
    if is_stranger {
        trace::note(name, " cannot load the shim: of the mount, it can use only what it inherits");
    }
    if plan.unservable {
        let interpreter = plan.leading.iter().rev().flatten().next();
        // The program runs whether or not the job can be told.
        _ = record_unserved(interpreter.map_or(name, |path| path));
    }
    if is_stranger || environment.leaves_node {
        let expose = |file: descriptors::Descriptor| match kernel::survives_exec(file.fd) {
            true => mapping::expose(file),
            false => Ok(()),
        };
        descriptors::each(expose)?;
    }
    if is_stranger || environment.leaves_mount {
        working_directory::prepare_for_stranger()?;
    }
    spawning::settle_accounts();
    if PROCESS.locked_files.may_hold_any() && !process::is_guest() {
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
    let mut link = attach::in_node_folder(UNSERVED_DIR)?;
    let hash = program.iter().fold(0u64, |hash, &byte| hash.wrapping_mul(257) ^ u64::from(byte));
    link.push(b"/")?;
    link.push_number(hash, 16, 1)?;
    let program = Text::of(&[program])?;
    let (target, link) = (program.c_str().as_ptr(), link.c_str().as_ptr());
    // SAFETY: the kernel only reads the two paths.
    unsafe { sys!(SYS_symlinkat, target, libc::AT_FDCWD, link) }.map(drop)
}

/// A call of exec, with all that it points to and the program does not own in one block.
struct Launch {
    call: Call,
    block: Scratch,
}

/// Lays lists out from the start of a block, and strings from its end.
struct Packer<'a> {
    block: &'a mut [u8],
    lists_end: usize,
    strings_start: usize,
}

impl Packer<'_> {
    fn next_list(&self) -> usize {
        self.block.as_ptr() as usize + self.lists_end
    }

    fn push(&mut self, address: usize) -> Result<()> {
        let room = self.block[self.lists_end..self.strings_start].first_chunk_mut();
        *room.ok_or(Errno::E2BIG)? = address.to_ne_bytes();
        self.lists_end += size_of::<usize>();
        Ok(())
    }

    fn keep(&mut self, text: &[u8]) -> Result<usize> {
        let start = self.strings_start.checked_sub(text.len() + 1);
        let start = start.filter(|&start| start >= self.lists_end).ok_or(Errno::E2BIG)?;
        self.block[start..start + text.len()].copy_from_slice(text);
        self.block[start + text.len()] = 0;
        self.strings_start = start;
        Ok(self.block.as_ptr() as usize + start)
    }

    fn push_list<'b>(
        &mut self,
        own: impl Iterator<Item = &'b [u8]>,
        given: impl Iterator<Item = Result<usize>>,
    ) -> Result<usize> {
        let list = self.next_list();
        for text in own {
            self.keep(text).and_then(|address| self.push(address))?;
        }
        given.chain([Ok(0)]).try_for_each(|address| self.push(address?))?;
        Ok(list)
    }
}

impl Launch {
    fn pack(call: &Call, plan: &Plan, given: Strings, environment: &Environment) -> Result<Launch> {
        const WORD: usize = size_of::<usize>();
        let leading = || plan.leading.iter().rev().flatten().map(|text| &**text);
        let own = leading().chain(environment.added()).chain(plan.path.as_deref());
        let words = given.iter().count() + environment.kept().count() + 2;
        let bytes = own.map(|text| text.len() + 1 + WORD).sum::<usize>() + words * WORD;
        let mut block = Scratch::take(bytes.next_power_of_two())?;
        let mut packer = Packer { lists_end: 0, strings_start: bytes, block: &mut block };

        let mut call = *call;
        let first = if call.number == libc::SYS_execveat { 2 } else { 1 };
        call.args[first + 1] = packer.push_list(environment.added(), environment.kept())?;
        if let Some(path) = plan.path.as_deref().filter(|_| plan.served) {
            let replaced = usize::from(plan.leading[0].is_some());
            let arguments = packer.push_list(leading(), given.iter().skip(replaced))?;
            let args = [packer.keep(path)?, arguments, call.args[first + 1], 0, 0, 0];
            call = Call { number: libc::SYS_execve, args };
        }
        Ok(Launch { call, block })
    }

    fn run(self) -> Result<usize> {
        // The child of a vfork leaves its parent's memory behind when it succeeds. The kernel
        // clears this word at that moment, and so gives the block back.
        let free_at_exec = |word: *mut u32| {
            if process::is_guest() {
                // SAFETY: the word is null or in a block, which is never unmapped.
                let _ = unsafe { sys!(SYS_set_tid_address, word) };
            }
        };
        free_at_exec(self.block.claim().as_ptr());
        let mut result = kernel::run(&self.call);
        // A process that forked while a copy was being written has it open until its own exec.
        for _ in 0..BUSY_ATTEMPTS_MAX {
            if result == Err(Errno::ETXTBSY) && self.runs_copy() {
                kernel::sleep(Duration::from_millis(10));
                result = kernel::run(&self.call);
            }
        }
        free_at_exec(core::ptr::null_mut());
        result
    }

    fn runs_copy(&self) -> bool {
        let path = crate::memory::path(self.call.args[0]);
        path.is_ok_and(|path| crate::stand_in::identify(path.to_bytes()).is_some())
    }
}
