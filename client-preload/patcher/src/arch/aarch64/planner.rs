//! Finds an object's `svc` instructions.
//!
//! Read-only data shares a segment with code here. So a word with those bits is a site only inside
//! a function that the unwind tables know, and only if the function does not read it.

use alloc::vec::Vec;

use super::site::{Form, SVC, Site, WORD, cancellable, words};
use crate::elf::Object;
use crate::frames::Frames;
use crate::numbers::Numbers;

/// The register that holds a call's number.
const NUMBER: u32 = 8;
/// How many instructions before a site its number is looked for.
const SETUP_WORDS_MAX: usize = 16;

/// The sites that may make one of the `wanted` calls, in the order of their addresses.
pub(crate) fn find_sites(object: Object, wanted: &Numbers) -> Vec<Site> {
    let frames = Frames::of(object);
    let plan = |address: usize| {
        let Some(frame) = frames.before(address).filter(|frame| address < frame.end) else {
            let setup = object.bytes(address.saturating_sub(SETUP_WORDS_MAX * WORD)..address)?;
            let (number, _) = constant_number(setup)?;
            return wanted.contains(number).then_some(Site { address, form: Form::Unpatchable });
        };
        let start = frame.start.next_multiple_of(WORD);
        let code = object.bytes(start..frame.end).filter(|_| !frame.returns_from_signal)?;
        Some(Site { address, form: choose_form(code, address.checked_sub(start)?, wanted)? })
    };
    candidates(object).filter_map(plan).collect()
}

/// The address of every word with the bits of `svc 0` in executable segments.
pub(crate) fn candidates(object: Object<'_>) -> impl Iterator<Item = usize> {
    object.code().flat_map(|(load, code)| {
        let start = (load.p_vaddr as usize).next_multiple_of(WORD);
        let code = code.get(start - load.p_vaddr as usize..).unwrap_or_default();
        (start..).step_by(WORD).zip(words(code)).filter(|(_, word)| *word == SVC).map(|(at, _)| at)
    })
}

/// For the word at `offset` in a function. `None` if it is to be left alone.
fn choose_form(function: &[u8], offset: usize, wanted: &Numbers) -> Option<Form> {
    let before = &function[..offset];
    let references =
        || (0..).step_by(WORD).zip(words(function)).filter_map(|(at, word)| reference(at, word));
    if references().any(|it| matches!(it, Reference::Reads(start) if (start..start + 16).contains(&(offset as isize)) && !is_reached(before, start, offset))) {
        return None;
    }
    if before.last_chunk::<{ cancellable::BYTES }>().is_some_and(|code| cancellable::matches(code))
    {
        return Some(Form::Cancellable);
    }
    // Each patched page is a private copy, and many of libc's have only futex calls.
    let is_of_no_interest = constant_number(before).is_some_and(|(number, set)| {
        let may_skip = |reference| match reference {
            Reference::Jumps(target) => (set as isize + 1..=offset as isize).contains(&target),
            Reference::JumpsAnywhere => true,
            Reference::Reads(_) => false,
        };
        !wanted.contains(number) && !references().any(may_skip)
    });
    (!is_of_no_interest).then_some(Form::Plain)
}

/// A literal pool begins after a jump. Control runs into `offset` only if `start` does not.
fn is_reached(before: &[u8], start: isize, offset: usize) -> bool {
    let pool = usize::try_from(start).ok().and_then(|start| before.get(..start.min(offset)));
    let is_padding = |word: &u32| matches!(word, 0 | 0xd503_201f);
    pool.and_then(|code| words(code).rfind(|word| !is_padding(word)))
        .is_some_and(|word| !leaves(word))
}

/// The number that the end of `code` leaves in its register, and the offset at which it is set.
fn constant_number(code: &[u8]) -> Option<(i64, usize)> {
    for (back, word) in (1..=SETUP_WORDS_MAX).zip(words(code).rev()) {
        // movz, of either width and with no shift.
        if word & 0x7fe0_001f == 0x5280_0000 | NUMBER {
            return Some(((word >> 5 & 0xffff).into(), code.len() - back * WORD));
        }
        // Any of an instruction's four fields may name a register that it writes.
        if leaves(word) || [0, 5, 10, 16].into_iter().any(|field| word >> field & 31 == NUMBER) {
            return None;
        }
    }
    None
}

/// Whether it is a call, a return or a jump with no condition.
fn leaves(word: u32) -> bool {
    word & 0x7c00_0000 == 0x1400_0000 || word & 0xfe00_0000 == 0xd600_0000
}

/// What an instruction refers to, as an offset in its function.
enum Reference {
    Jumps(isize),
    JumpsAnywhere,
    Reads(isize),
}

fn reference(at: isize, word: u32) -> Option<Reference> {
    let target = |first: u32, bits: u32| {
        at + ((word << (32 - first - bits)) as i32 >> (32 - bits)) as isize * WORD as isize
    };
    Some(match word {
        // b
        _ if word & 0xfc00_0000 == 0x1400_0000 => Reference::Jumps(target(0, 26)),
        // b.cond; cbz and cbnz
        _ if word >> 24 == 0x54 || word & 0x7e00_0000 == 0x3400_0000 => {
            Reference::Jumps(target(5, 19))
        }
        // tbz and tbnz
        _ if word & 0x7e00_0000 == 0x3600_0000 => Reference::Jumps(target(5, 14)),
        // br, with or without authentication
        _ if word & 0xfeff_0000 == 0xd61f_0000 => Reference::JumpsAnywhere,
        // ldr of a literal; adr
        _ if word & 0x3b00_0000 == 0x1800_0000 || word & 0x9f00_0000 == 0x1000_0000 => {
            Reference::Reads(target(5, 19))
        }
        _ => return None,
    })
}
