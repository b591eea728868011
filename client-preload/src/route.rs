//! Sends a call to the daemon or the kernel, by where its file is.

use core::hint::cold_path;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use crate::client::{Stop, Target};
use crate::descriptors::{self, Descriptor, fact};
use crate::kernel::{self, Result};
use crate::location::{self, Location};
use crate::{memory, mount_point};

/// What became of a call.
pub(crate) enum Outcome {
    /// It is none of Mayfly's, and the program makes it as usual.
    Pass,
    /// It is none of Mayfly's, but the shim had to make it.
    Native(Result<usize>),
    Served(Result<usize>),
}

/// Which arguments of a call name a file.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    directory: i32,
    /// The index of the path, unless the call is on `directory` itself.
    path: Option<u8>,
    follow: bool,
    is_entry: bool,
    may_be_empty: bool,
}

impl Operand {
    pub(crate) fn path(index: u8) -> Operand {
        Operand {
            directory: libc::AT_FDCWD,
            path: Some(index),
            follow: true,
            is_entry: false,
            may_be_empty: false,
        }
    }

    /// A directory descriptor at `index`, and the path after it.
    pub(crate) fn at(call: &Call, index: u8) -> Operand {
        Operand { directory: call.args[usize::from(index)] as i32, ..Operand::path(index + 1) }
    }

    /// The descriptor in the first argument.
    pub(crate) fn descriptor(call: &Call) -> Operand {
        Operand { path: None, ..Operand::at(call, 0) }
    }

    pub(crate) fn no_follow(self) -> Operand {
        Operand { follow: false, ..self }
    }

    /// For a call that makes, moves or removes the last name, which not even a slash has it follow.
    pub(crate) fn entry(self) -> Operand {
        Operand { is_entry: true, ..self.no_follow() }
    }

    /// Applies `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH`.
    pub(crate) fn with(self, flags: usize) -> Operand {
        let has = |flag: i32| flags as i32 & flag != 0;
        let follow = self.follow && !has(libc::AT_SYMLINK_NOFOLLOW);
        Operand { follow, may_be_empty: has(libc::AT_EMPTY_PATH), ..self }
    }

    pub(crate) fn follows(self) -> bool {
        self.follow
    }

    pub(crate) fn directory(self) -> i32 {
        self.directory
    }

    pub(crate) fn address(self, call: &Call) -> Option<usize> {
        self.path.map(|index| call.args[usize::from(index)])
    }

    /// The address of the path, if that is sure to start outside the mount.
    #[inline(always)]
    pub(crate) fn starting_outside(self, call: &Call) -> Option<usize> {
        let address = self.address(call)?;
        location::starts_outside(self.directory, address).then_some(address)
    }

    /// Whether it is plain that the kernel will find the right file by itself.
    #[inline(always)]
    pub(crate) fn is_for_kernel(self, call: &Call) -> bool {
        match self.path {
            None => descriptors::is_elsewhere(self.directory),
            Some(_) if self.name_outside(call).is_some() => {
                !self.follow || mount_point::kernel_finds_way()
            }
            Some(_) => mount_point::kernel_finds_way() && self.starting_outside(call).is_some(),
        }
    }

    /// The address of the path, if that is one name in a folder outside. Tools walk trees so.
    #[inline(always)]
    pub(crate) fn name_outside(self, call: &Call) -> Option<usize> {
        let address = self.address(call)?;
        location::is_name_outside(self.directory, address).then_some(address)
    }

    /// The descriptor that the call is on, if it has no path.
    #[inline(always)]
    pub(crate) fn lone_descriptor(self, call: &Call) -> Option<i32> {
        let empty = |address| address == 0 || memory::load(address) == Ok(0u8);
        let lone = self.address(call).is_none_or(|address| self.may_be_empty && empty(address));
        (lone && self.directory != libc::AT_FDCWD).then_some(self.directory)
    }

    /// Returns `None` for arguments that the kernel will refuse, wherever the file is.
    #[inline(always)]
    pub(crate) fn locate(self, call: &Call) -> Option<Location<'_>> {
        let path = match self.address(call) {
            None => {
                mount_point::mended(self.directory).filter(|found| !found.is(fact::PATH_ONLY))?;
                c""
            }
            Some(0) if self.may_be_empty => c"",
            Some(address) => {
                memory::path(address).ok().filter(|path| self.may_be_empty || !path.is_empty())?
            }
        };
        let mut location = Location::new(self.directory, path, self.follow);
        location.is_entry = self.is_entry;
        Some(location)
    }

    /// The call, with its path replaced by what the location has come to.
    pub(crate) fn redirect(self, call: &Call, location: &Location) -> Call {
        let mut call = *call;
        if let Some(index) = self.path.filter(|_| location.is_rewritten()) {
            call.args[usize::from(index)] = location.path().as_ptr() as usize;
        }
        call
    }
}

/// Serves a call on one path. `outside` returns `None` if it found a way into the mount.
#[inline(always)]
pub(crate) fn route(
    call: &Call,
    operand: Operand,
    mut outside: impl FnMut(&Call, &mut Location) -> Option<Outcome>,
    mut inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let Some(mut location) = operand.locate(call) else { return Outcome::Pass };
    loop {
        let escape = match location.target().map(&mut inside) {
            Some(Ok(value)) => return Outcome::Served(Ok(value)),
            Some(Err(Stop::Failed(error))) => return Outcome::Served(Err(error)),
            Some(Err(Stop::Escaped { path, .. })) => location.escape(path),
            None => match outside(&operand.redirect(call, &location), &mut location) {
                Some(outcome) => return outcome,
                None => Ok(()),
            },
        };
        if let Err(error) = escape {
            return Outcome::Served(Err(error));
        }
    }
}

/// For calls that fail on what the kernel cannot see. They are tried first, which is free.
#[inline(always)]
pub(crate) fn try_first(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    match operand.is_for_kernel(call) {
        true => Outcome::Pass,
        false => try_with_care(call, operand, None, is_unseen, inside),
    }
}

/// Whether a call has failed as it would on something in the mount.
#[inline(always)]
pub(crate) fn is_unseen(result: Result<usize>) -> bool {
    matches!(result, Err(Errno::ENOENT | Errno::EACCES | Errno::EROFS))
        && !mount_point::kernel_finds_way()
}

/// Tries a call before most of its path has been looked at. So it must do no harm to the real folder
/// at the mount's path, and `suspect` must tell if that has given a wrong result.
///
/// Unless that settles it, `go_on` gets the kernel's result, if it was asked.
#[inline(always)]
pub(crate) fn try_at_once(
    call: &Call,
    operand: Operand,
    suspect: impl Fn(Result<usize>) -> bool,
    go_on: impl FnOnce(Option<Result<usize>>) -> Outcome,
) -> Outcome {
    if !operand.follow && operand.name_outside(call).is_some() {
        return Outcome::Pass;
    }
    match operand.starting_outside(call).map(|_| kernel::run(call)) {
        Some(result) if !suspect(result) => Outcome::Native(result),
        tried => {
            cold_path();
            go_on(tried)
        }
    }
}

/// As [`try_first`]. `tried` is the kernel's result for the path as it was given.
#[inline(never)]
pub(crate) fn try_with_care(
    call: &Call,
    operand: Operand,
    tried: Option<Result<usize>>,
    suspect: impl Fn(Result<usize>) -> bool,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let outside = |call: &Call, location: &mut Location| {
        let tried = tried.filter(|_| !location.is_rewritten());
        let result = tried.unwrap_or_else(|| kernel::run(call));
        (!(suspect(result) && location.follow_links())).then_some(Outcome::Native(result))
    };
    route(call, operand, outside, inside)
}

/// For calls that would succeed on the real folder at the mount's path, or create something in it.
#[inline(never)]
pub(crate) fn look_first(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let outside = |call: &Call, location: &mut Location| {
        (!location.follow_links()).then(|| leave_to_kernel(call, location.is_rewritten()))
    };
    route(call, operand, outside, inside)
}

/// For calls that create a name.
#[inline(always)]
pub(crate) fn to_new(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let operand = operand.entry();
    if operand.is_for_kernel(call) { Outcome::Pass } else { look_first(call, operand, inside) }
}

/// For calls that create nothing, but would succeed on the real folder at the mount's path.
#[inline(always)]
pub(crate) fn to_existing(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    if operand.is_for_kernel(call) {
        return Outcome::Pass;
    }
    let path = || memory::path(operand.address(call)?).ok();
    match operand.follow
        || path().is_some_and(|path| location::may_name_mount_point(path.to_bytes()))
    {
        true => look_first(call, operand, inside),
        false => try_with_care(call, operand, None, is_unseen, inside),
    }
}

pub(crate) fn leave_to_kernel(call: &Call, rewritten: bool) -> Outcome {
    if rewritten { Outcome::Native(kernel::run(call)) } else { Outcome::Pass }
}

/// Serves a call whose first argument is a descriptor of which one of `facts` holds.
#[inline]
pub(crate) fn on_descriptor(
    call: &Call,
    facts: u64,
    serve: impl FnOnce(Descriptor) -> Result<usize>,
) -> Outcome {
    match descriptors::get(call.args[0] as i32) {
        Some(descriptor) if descriptor.is(facts) => Outcome::Served(serve(descriptor)),
        _ => Outcome::Pass,
    }
}

/// As [`on_descriptor`], for calls that would go wrong on the real folder at the mount's path.
pub(crate) fn on_mended_descriptor(
    call: &Call,
    facts: u64,
    serve: impl FnOnce(Descriptor) -> Result<usize>,
) -> Outcome {
    let descriptor = mount_point::mended(call.args[0] as i32).filter(|found| found.is(facts));
    descriptor.map_or(Outcome::Pass, |descriptor| Outcome::Served(serve(descriptor)))
}
