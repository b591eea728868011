//! Finds an object's `syscall` instructions and chooses how to patch each.
//!
//! The bytes `0F 05` are only a candidate: most lie inside another instruction or in data. One
//! becomes a site when decoding its function from the start lands on it, in code. One that looks
//! like a call but cannot be confirmed is listed as unpatchable, and its bytes are left alone.

use alloc::vec::Vec;
use core::arch::x86_64::{_mm_and_si128, _mm_cmpeq_epi8, _mm_loadu_si128};
use core::arch::x86_64::{_mm_movemask_epi8, _mm_set1_epi8};

use super::call_number::{self, Search};
use super::decode::Kind;
use super::function::{Function, MAX_OVERRUN_BYTES, Role, Step};
use super::site::{Form, JUMP_BYTES, SYSCALL, Site, cancellable};
use crate::elf::Object;
use crate::frames::Frames;
use crate::numbers::Numbers;

/// The sites that may make one of the `wanted` calls, in the order of their addresses.
pub(crate) fn find_sites(object: Object, wanted: &Numbers) -> Vec<Site> {
    let frames = Frames::of(object);
    let mut function = Function::default();
    let mut search = Search::default();
    let (mut swept, mut traced) = (None, None);
    let mut sites = Vec::new();
    for address in candidates(object) {
        let frame = frames.before(address);
        let frame = frame.filter(|frame| address.saturating_sub(frame.end) < MAX_OVERRUN_BYTES);
        let mut confirmed = None;
        if let Some(frame) = frame.filter(|frame| !frame.returns_from_signal) {
            if swept.replace(frame) != Some(frame) {
                function.sweep(object, frame);
            }
            if let Some(index) = function.step_at(address) {
                let step = function.steps[index];
                let is_syscall = step.instruction.kind == Kind::Syscall && step.address == address;
                if !is_syscall && function.clean {
                    continue;
                }
                if traced.replace(frame) != Some(frame) {
                    function.trace(object, &frames, frame);
                }
                match function.steps[index].role {
                    Role::Code if is_syscall => confirmed = Some(index),
                    Role::Unsure => {}
                    _ => continue,
                }
            }
        }
        let form = match confirmed {
            Some(index) => (search.may_be_wanted(&function, index, wanted))
                .then(|| choose_form(object, &mut function, index)),
            None => call_number::looks_wanted(object, address, wanted).then_some(Form::Unpatchable),
        };
        sites.extend(form.map(|form| Site { address, form }));
    }
    sites
}

/// The address of every `0F 05` in executable segments.
pub(crate) fn candidates(object: Object<'_>) -> impl Iterator<Item = usize> {
    let mut segments = object.code();
    let (mut start, mut code, mut offset) = (0, &[][..], 0);
    core::iter::from_fn(move || {
        loop {
            if let Some(found) = find_syscall_bytes(code, offset) {
                offset = found + SYSCALL.len();
                return Some(start + found);
            }
            let (load, bytes) = segments.next()?;
            (start, code, offset) = (load.p_vaddr as usize, bytes, 0);
        }
    })
}

fn find_syscall_bytes(code: &[u8], mut offset: usize) -> Option<usize> {
    while let Some(block) = code.get(offset..offset + 17) {
        // SAFETY: every x86-64 processor has SSE2, and both loads stay inside the block.
        let found = unsafe {
            let equal = |at: usize| {
                let bytes = _mm_loadu_si128(block.as_ptr().add(at).cast());
                _mm_cmpeq_epi8(bytes, _mm_set1_epi8(SYSCALL[at] as i8))
            };
            _mm_movemask_epi8(_mm_and_si128(equal(0), equal(1)))
        };
        if found != 0 {
            return Some(offset + found.trailing_zeros() as usize);
        }
        offset += 16;
    }
    code.get(offset..)?.windows(2).position(|pair| pair == SYSCALL).map(|found| offset + found)
}

fn choose_form(object: Object, function: &mut Function, index: usize) -> Form {
    let address = function.steps[index].address;
    let is_cancellable = (object.bytes(address.wrapping_sub(cancellable::BYTES)..address))
        .is_some_and(|code| cancellable::cancel_distance(code).is_some());

    // The safest first. Moving one instruction, or none, cannot hurt an entry that was missed or a
    // thread that is passing through; where the `syscall` stays, so does a thread blocked in it.
    let several = if function.jumps_indirectly { 1 } else { JUMP_BYTES };
    let form = (is_cancellable.then_some(Form::Cancellable))
        .or_else(|| before(object, function, index, several))
        .or_else(|| hop(function, index))
        .or_else(|| before(object, function, index, JUMP_BYTES))
        .or_else(|| around(object, function, index))
        .unwrap_or(Form::Unpatchable);
    let site = Site { address, form };
    if site.is_patchable() {
        function.take(site.window());
        function.take(site.jump());
    }
    form
}

/// The steps before the site that can be moved, last first.
fn movable_before<'a>(
    object: Object<'a>,
    function: &'a Function,
    index: usize,
) -> impl Iterator<Item = &'a Step> + Clone {
    function.run_before(index).take_while(move |step| is_movable(object, function, step))
}

fn is_movable(object: Object, function: &Function, step: &Step) -> bool {
    const BREAKPOINT: &[u8] = &[0xcc];
    let range = step.address..step.end();
    let is_breakpoint = step.role == Role::Code && object.bytes(range.clone()) == Some(BREAKPOINT);
    !matches!(step.instruction.kind, Kind::Pinned | Kind::Syscall | Kind::Trap)
        && matches!(step.role, Role::Code | Role::Padding)
        && !is_breakpoint
        && !function.is_taken(range)
}

fn before(object: Object, function: &Function, index: usize, max_steps: usize) -> Option<Form> {
    let address = function.steps[index].address;
    movable_before(object, function, index)
        .take(max_steps)
        .take_while(|step| !step.instruction.effect.changes_frame())
        .map(|step| address - step.address)
        .find(|&bytes| bytes >= JUMP_BYTES)
        .map(|bytes| Form::Before(bytes as u8))
}

fn hop(function: &Function, index: usize) -> Option<Form> {
    let from = function.steps[index].end();
    let is_free = |address| {
        function.step_at(address).is_some_and(|index| function.steps[index].role == Role::Padding)
            && !function.is_taken(address..address + 1)
            && !function.is_entered(address..address + 1)
    };
    let fits = |&distance: &i8| {
        let start = from.wrapping_add_signed(distance.into());
        (0..JUMP_BYTES).all(|offset| is_free(start.wrapping_add(offset)))
    };
    (i8::MIN..=i8::MAX).find(fits).map(Form::Hop)
}

fn around(object: Object, function: &Function, index: usize) -> Option<Form> {
    let site = function.steps[index];
    let needed = JUMP_BYTES - SYSCALL.len();
    let movable_after = function.steps[index..].windows(2).map_while(|pair| {
        let joined = pair[0].end() == pair[1].address
            && (pair[0].instruction.kind.falls_through() || pair[1].role == Role::Padding)
            && (pair[0].role == Role::Code || pair[1].role == Role::Padding)
            && !function.is_entered(pair[1].address..pair[1].end());
        (joined && is_movable(object, function, &pair[1])).then_some(pair[1].end() - site.end())
    });
    let befores = movable_before(object, function, index).map(|step| site.address - step.address);
    // As much as possible from before: a thread blocked in the call returns to what follows it.
    [0].into_iter().chain(movable_after).take(needed + 1).find_map(|after| {
        let before =
            [0].into_iter().chain(befores.clone()).find(|bytes| bytes + after >= needed)?;
        Some(Form::Around { before: before as u8, after: after as u8 })
    })
}
