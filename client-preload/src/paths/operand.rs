//! Which arguments of a call name a file, and where that file is.

use mayfly_patcher::Call;

use super::location::Location;
use super::{mount_point, screening};
use crate::files::descriptors::{self, fact};
use crate::sys::memory;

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
        screening::starts_outside(self.directory, address).then_some(address)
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

    /// The address of the path, if that is one name in a directory outside. Tools walk trees so.
    #[inline(always)]
    pub(crate) fn name_outside(self, call: &Call) -> Option<usize> {
        let address = self.address(call)?;
        screening::is_name_outside(self.directory, address).then_some(address)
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
                mount_point::checked_descriptor(self.directory)
                    .filter(|found| !found.is(fact::PATH_ONLY))?;
                c""
            }
            Some(0) if self.may_be_empty => c"",
            Some(address) => {
                memory::path(address).ok().filter(|path| self.may_be_empty || !path.is_empty())?
            }
        };
        Some(Location::of_entry(self.directory, path, self.follow, self.is_entry))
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
