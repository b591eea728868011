//! An `svc` instruction, which a branch of the same length replaces.

use core::ops::Range;

pub(super) const SVC: u32 = 0xd400_0001;
pub(super) const WORD: usize = 4;

/// glibc 2.41 makes every cancellable call in one function. It tests a flag, and its signal handler
/// cancels a thread only between that test and the `svc`, which therefore has to stay.
pub(super) mod cancellable {
    /// `ldr w0, [x0]`
    pub(crate) const LOAD: u32 = 0xb940_0000;
    /// `tbnz w0, #3`, less its target.
    const TEST: u32 = 0x3718_0000;
    const TARGET: u32 = 0x3fff << 5;
    /// `mov x8, x1`, and six moves that follow it.
    pub(crate) const SHUFFLE: [u32; 7] =
        [0xaa01_03e8, 0xaa02_03e0, 0xaa03_03e1, 0xaa04_03e2, 0xaa05_03e3, 0xaa06_03e4, 0xaa07_03e5];
    pub(crate) const BYTES: usize = (2 + SHUFFLE.len()) * super::WORD;

    pub(crate) fn matches(code: &[u8]) -> bool {
        let mut words = super::words(code);
        words.next() == Some(LOAD)
            && words.next().is_some_and(|it| it & !TARGET == TEST)
            && words.eq(SHUFFLE)
    }

    /// The test, for one word further on.
    pub(crate) fn moved_test(test: u32) -> u32 {
        TEST | test.wrapping_sub(1 << 5) & TARGET
    }
}

pub(super) fn words(code: &[u8]) -> impl DoubleEndedIterator<Item = u32> + Clone {
    code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Unpatchable,
    /// The branch replaces the `svc`.
    Plain,
    /// The branch comes before the test for cancellation.
    Cancellable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// The address of the `svc` in its object.
    pub(crate) address: usize,
    pub(super) form: Form,
}

impl Site {
    pub(crate) const RECORD_BYTES: usize = 9;

    pub(crate) fn is_patchable(&self) -> bool {
        self.form != Form::Unpatchable
    }

    pub(crate) fn given_up(self) -> Self {
        Self { form: Form::Unpatchable, ..self }
    }

    /// Every byte that the patch reads or writes. The branch goes at its start.
    pub(crate) fn extent(&self) -> Range<usize> {
        let before = if self.form == Form::Cancellable { cancellable::BYTES } else { 0 };
        self.address.wrapping_sub(before)..self.address.wrapping_add(WORD)
    }

    pub(crate) fn to_record(self) -> [u8; Self::RECORD_BYTES] {
        let mut record = [self.form as u8; Self::RECORD_BYTES];
        record[..8].copy_from_slice(&self.address.to_le_bytes());
        record
    }

    pub(crate) fn from_record(&[address @ .., form]: &[u8; Self::RECORD_BYTES]) -> Self {
        let known = [Form::Plain, Form::Cancellable].into_iter().find(|it| *it as u8 == form);
        Self { address: usize::from_le_bytes(address), form: known.unwrap_or(Form::Unpatchable) }
    }
}
