//! Makes an exec with other arguments or another environment than the program gave.

use core::time::Duration;

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::environment::{Environment, Strings};
use super::invocation::Invocation;
use crate::files::placeholder;
use crate::process::fork;
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory;
use crate::sys::temp_buffer::TempBuffer;

const BUSY_ATTEMPTS_MAX: usize = 100;

/// A call of exec, with all that it points to and the program does not own in one block.
pub(crate) struct Launch {
    call: Call,
    block: TempBuffer,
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
        let space = self.block[self.lists_end..self.strings_start].first_chunk_mut();
        *space.ok_or(Errno::E2BIG)? = address.to_ne_bytes();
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
    pub(crate) fn pack(
        call: &Call,
        invocation: &Invocation,
        given: Strings,
        environment: &Environment,
    ) -> Result<Launch> {
        const WORD: usize = size_of::<usize>();
        let leading = || invocation.leading.iter().rev().flatten().map(|text| &**text);
        let own = leading().chain(environment.added()).chain(invocation.path.as_deref());
        let words = given.iter().count() + environment.kept().count() + 2;
        let bytes = own.map(|text| text.len() + 1 + WORD).sum::<usize>() + words * WORD;
        let mut block = TempBuffer::take(bytes.next_power_of_two())?;
        let mut packer = Packer { lists_end: 0, strings_start: bytes, block: &mut block };

        let mut call = *call;
        let first = if call.number == libc::SYS_execveat { 2 } else { 1 };
        call.args[first + 1] = packer.push_list(environment.added(), environment.kept())?;
        if let Some(path) = invocation.path.as_deref().filter(|_| invocation.served) {
            let replaced = usize::from(invocation.leading[0].is_some());
            let arguments = packer.push_list(leading(), given.iter().skip(replaced))?;
            let args = [packer.keep(path)?, arguments, call.args[first + 1], 0, 0, 0];
            call = Call { number: libc::SYS_execve, args };
        }
        Ok(Launch { call, block })
    }

    pub(crate) fn run(self) -> Result<usize> {
        // The child of a vfork leaves its parent's memory behind when it succeeds. The kernel
        // clears this word at that moment, and so gives the block back.
        let free_at_exec = |word: *mut u32| {
            if fork::is_vfork_child() {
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
        let path = memory::path(self.call.args[0]);
        path.is_ok_and(|path| placeholder::identify(path.to_bytes()).is_some())
    }
}
