//! A `syscall` instruction, and the way chosen to get a 5-byte jump out of its 2 bytes.

use core::ops::Range;

pub(super) const SYSCALL: [u8; 2] = [0x0f, 0x05];
pub(super) const JUMP_BYTES: usize = 5;

/// glibc 2.41 makes every cancellable call in one function. It tests a flag, and its signal handler
/// cancels a thread only between that test and the `syscall`. These are the function's bytes from
/// the test to the `syscall`, less the target of the `jne` that follows the test.
pub(super) mod cancellable {
    /// `test byte [rdi], 8` and `jne`.
    pub(crate) const TEST: [u8; 5] = [0xf6, 0x07, 0x08, 0x0f, 0x85];
    /// Six moves between registers; the first puts the flag's address in `r11`.
    pub(crate) const SHUFFLE: [u8; 18] = *b"\x49\x89\xfb\x48\x89\xf0\x48\x89\xd7\
                                            \x48\x89\xce\x4c\x89\xc2\x4d\x89\xca";
    /// Two loads from the stack, and `mov [rsp + 8], r11`. The patch replaces these.
    pub(crate) const WINDOW: [u8; 15] = *b"\x4c\x8b\x44\x24\x08\x4c\x8b\x4c\x24\x10\
                                           \x4c\x89\x5c\x24\x08";
    pub(crate) const BYTES: usize = TEST.len() + 4 + SHUFFLE.len() + WINDOW.len();

    /// The target of the `jne`, as a distance from the `syscall`, if `code` is that function.
    pub(crate) fn cancel_distance(code: &[u8]) -> Option<i32> {
        let field = code.strip_prefix(&TEST)?.strip_suffix(&WINDOW)?.strip_suffix(&SHUFFLE)?;
        i32::from_le_bytes(field.try_into().ok()?)
            .checked_sub((SHUFFLE.len() + WINDOW.len()) as i32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// The jump replaces this many bytes before the `syscall`, which stays and makes the call.
    Before(u8),
    /// The jump replaces the `syscall` and its neighbours, and the stub makes the call.
    Around {
        before: u8,
        after: u8,
    },
    /// A short jump replaces the `syscall`, and leads this far to a long one in padding.
    Hop(i8),
    /// Like `Before`, with the test for cancellation repeated after the hook.
    Cancellable,
    Unpatchable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// The address of the `syscall` in its object.
    pub(crate) address: usize,
    pub(super) form: Form,
}

impl Site {
    pub(crate) const RECORD_BYTES: usize = 11;

    pub(crate) fn is_patchable(&self) -> bool {
        self.form != Form::Unpatchable
    }

    pub(crate) fn given_up(self) -> Self {
        Self { form: Form::Unpatchable, ..self }
    }

    /// The instructions that the stub stands in for, the `syscall` among them.
    pub(super) fn window(&self) -> Range<usize> {
        let (before, after) = match self.form {
            Form::Before(before) => (before, 0),
            Form::Around { before, after } => (before, after),
            Form::Cancellable => (cancellable::WINDOW.len() as u8, 0),
            Form::Hop(_) | Form::Unpatchable => (0, 0),
        };
        self.address.wrapping_sub(before.into())..self.end().wrapping_add(after.into())
    }

    /// Where the jump to the stub goes.
    pub(super) fn jump(&self) -> Range<usize> {
        let start = match self.form {
            Form::Hop(distance) => self.end().wrapping_add_signed(distance.into()),
            _ => self.window().start,
        };
        start..start.wrapping_add(JUMP_BYTES)
    }

    /// Every byte that the patch reads or writes, and any between them.
    pub(crate) fn extent(&self) -> Range<usize> {
        let (window, jump) = (self.window(), self.jump());
        match self.form {
            Form::Hop(_) => window.start.min(jump.start)..window.end.max(jump.end),
            Form::Cancellable => self.address.wrapping_sub(cancellable::BYTES)..window.end,
            _ => window,
        }
    }

    pub(super) fn end(&self) -> usize {
        self.address.wrapping_add(SYSCALL.len())
    }

    pub(crate) fn to_record(self) -> [u8; Self::RECORD_BYTES] {
        let mut record = [0; Self::RECORD_BYTES];
        record[..8].copy_from_slice(&self.address.to_le_bytes());
        record[8..].copy_from_slice(&match self.form {
            Form::Unpatchable => [0, 0, 0],
            Form::Before(before) => [1, before, 0],
            Form::Around { before, after } => [2, before, after],
            Form::Hop(distance) => [3, distance as u8, 0],
            Form::Cancellable => [4, 0, 0],
        });
        record
    }

    pub(crate) fn from_record(record: &[u8; Self::RECORD_BYTES]) -> Self {
        let [address @ .., form, first, second] = *record;
        let form = match form {
            1 => Form::Before(first),
            2 => Form::Around { before: first, after: second },
            3 => Form::Hop(first as i8),
            4 => Form::Cancellable,
            _ => Form::Unpatchable,
        };
        Self { address: usize::from_le_bytes(address), form }
    }
}
