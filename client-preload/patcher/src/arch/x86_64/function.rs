//! One function, decoded: which bytes are instructions, which are padding or data, and where
//! control can enter.
//!
//! Moving an instruction is only sound if nothing jumps into the bytes that it leaves, so entries
//! are overestimated: direct jumps, jump tables, addresses taken, and jumps back from the parts
//! that the compiler has split off.

use alloc::vec::Vec;
use core::ops::Range;

use super::decode::{Effect, Instruction, Kind, Reference, decode};
use crate::elf::Object;
use crate::frames::{Frame, Frames};

/// How far past its recorded end a function is followed. glibc's `clone` ends its record just
/// before its `syscall`, so that the child has no caller.
pub(super) const MAX_OVERRUN_BYTES: usize = 64;

/// Marks on a byte. Something jumps here.
const TARGET: u8 = 1;
/// An operand points here: at data, or at a label for a computed jump.
const NAMED: u8 = 2;
/// Control is known to get here.
const REACHED: u8 = 4;
/// A patch already uses this byte.
const TAKEN: u8 = 8;
/// Control gets here other than by one of the function's own direct jumps.
const FOREIGN: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Code,
    /// Filler after a jump or return, which never runs.
    Padding,
    Data,
    /// Nothing shows whether it is code or data.
    Unsure,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) address: usize,
    pub(super) instruction: Instruction,
    pub(super) role: Role,
}

impl Step {
    pub(super) fn decode(code: &[u8], address: usize) -> Option<Self> {
        Some(Self { address, instruction: decode(code)?, role: Role::Unsure })
    }

    pub(super) fn end(&self) -> usize {
        self.address + usize::from(self.instruction.length)
    }

    pub(super) fn target(&self) -> Option<usize> {
        let Reference::Target(distance) = self.instruction.reference else { return None };
        Some(self.end().wrapping_add_signed(distance as isize))
    }

    pub(super) fn operand(&self) -> Option<usize> {
        let Reference::Operand { distance, .. } = self.instruction.reference else { return None };
        Some(self.end().wrapping_add_signed(distance as isize))
    }
}

/// The steps of `code`, up to the first bytes that are no instruction.
pub(super) fn steps(mut code: &[u8], mut address: usize) -> impl Iterator<Item = Step> {
    core::iter::from_fn(move || {
        let step = Step::decode(code, address)?;
        (code, address) = (&code[usize::from(step.instruction.length)..], step.end());
        Some(step)
    })
}

/// Reused from one function to the next, because the shim's allocations are slow.
#[derive(Default)]
pub(super) struct Function {
    pub(super) steps: Vec<Step>,
    start: usize,
    marks: Vec<u8>,
    /// Every byte decoded, and no jump led into the middle of an instruction.
    pub(super) clean: bool,
    pub(super) jumps_indirectly: bool,
}

impl Function {
    /// Decodes the function from its start. Roles are left for `trace`, which costs more.
    pub(super) fn sweep(&mut self, object: Object, frame: Frame) {
        let code = object.bytes_from(frame.start).unwrap_or_default();
        let limit = frame.limit.min(frame.end.saturating_add(MAX_OVERRUN_BYTES)).max(frame.end);
        let code = &code[..code.len().min(limit - frame.start)];
        self.steps.clear();
        self.marks.clear();
        self.marks.resize(code.len(), 0);
        (self.start, self.clean, self.jumps_indirectly) = (frame.start, true, false);

        let mut address = frame.start;
        // Whether control flows from the start, or from a jump seen so far, to `address`.
        let mut flowing = true;
        while let Some(rest) = code.get(address - frame.start..).filter(|rest| !rest.is_empty()) {
            flowing |= self.has(address, TARGET);
            let step = Step::decode(rest, address)
                .filter(|step| flowing || !self.is_entered(address + 1..step.end()));
            if address >= frame.end && !step.is_some_and(|step| self.continues(step, frame)) {
                break;
            }
            let Some(step) = step else {
                // Data in the text. The code goes on where a jump over it lands.
                self.clean = false;
                let next = (address + 1..address + rest.len()).find(|&next| self.has(next, TARGET));
                let Some(next) = next else { break };
                address = next;
                continue;
            };
            self.mark(step.target(), TARGET);
            self.mark(step.operand(), NAMED);
            self.jumps_indirectly |= step.instruction.kind == Kind::IndirectJump;
            flowing &= step.instruction.kind.falls_through();
            self.steps.push(step);
            address = step.end();
        }
    }

    /// Whether a step past the recorded end still belongs here: padding, or code that runs on.
    fn continues(&self, step: Step, frame: Frame) -> bool {
        let Some(last) = self.steps.last().map(|last| last.instruction.kind) else { return false };
        let runs_on = matches!(last, Kind::Plain | Kind::Syscall | Kind::Branch(_));
        (runs_on || step.instruction.kind == Kind::Filler) && step.end() <= frame.limit
    }

    /// Finds the remaining entries, and gives every step its role.
    pub(super) fn trace(&mut self, object: Object, frames: &Frames, frame: Frame) {
        self.mark(Some(frame.start), TARGET | REACHED | FOREIGN);
        for index in 0..self.steps.len() {
            let step = self.steps[index];
            if self.jumps_indirectly {
                self.enter_from_table(object, step);
            }
            if let Some(outside) = step.target().filter(|&to| to < frame.start || to >= frame.end) {
                self.enter_from_part(object, frames.before(outside), frame);
            }
        }
        while self.spread() {}

        // Handlers and computed jumps enter code that no instruction names.
        let hidden_entries = self.clean && (frame.catches_exceptions || self.jumps_indirectly);
        let mut role = Role::Code;
        for index in 0..self.steps.len() {
            let Step { address, instruction, .. } = self.steps[index];
            let after_stop = index > 0 && !self.steps[index - 1].instruction.kind.falls_through();
            role = match role {
                _ if self.has(address, REACHED) => Role::Code,
                _ if self.has(address, NAMED) && self.jumps_indirectly => Role::Unsure,
                _ if self.has(address, NAMED) => Role::Data,
                Role::Data | Role::Unsure => role,
                Role::Code if !after_stop => role,
                _ if instruction.kind == Kind::Filler && !self.has(address, TARGET) => {
                    Role::Padding
                }
                _ if hidden_entries => Role::Code,
                _ => Role::Unsure,
            };
            self.steps[index].role = role;
        }
    }

    /// Takes whatever `step` points at for a jump table, for as long as its entries lead to code.
    fn enter_from_table(&mut self, object: Object, step: Step) {
        let (table, base, stride) = match (step.operand(), step.instruction) {
            (Some(table), Instruction { effect: Effect::Writes(_), .. }) => (table, table, 4),
            (_, Instruction { reference: Reference::Table(table), .. }) => (table as usize, 0, 8),
            _ => return,
        };
        let entries = object.bytes_from(table).unwrap_or_default().as_chunks().0;
        for entry in entries.iter().step_by(stride / 4) {
            let target = base.wrapping_add_signed(i32::from_le_bytes(*entry) as isize);
            let is_code = |(load, code): (&libc::Elf64_Phdr, &[u8])| {
                target.wrapping_sub(load.p_vaddr as usize) < code.len()
            };
            if target == table || !object.code().any(is_code) {
                break;
            }
            self.mark(Some(target), TARGET | REACHED | FOREIGN);
        }
    }

    /// Notes where another function, which this one jumps to, jumps back.
    fn enter_from_part(&mut self, object: Object, part: Option<Frame>, frame: Frame) {
        let Some(part) = part.filter(|part| part.start != frame.start) else { return };
        for step in steps(object.bytes(part.start..part.end).unwrap_or_default(), part.start) {
            self.mark(step.target(), TARGET | REACHED | FOREIGN);
        }
    }

    /// Carries `REACHED` along the flow once; tells whether a backward jump calls for more.
    fn spread(&mut self) -> bool {
        let mut again = false;
        for index in 0..self.steps.len() {
            let step = self.steps[index];
            if !self.has(step.address, REACHED) {
                continue;
            }
            if step.instruction.kind.falls_through() {
                self.mark(Some(step.end()), REACHED);
            }
            if let Some(target) = step.target() {
                again |= (self.start..step.address).contains(&target) && !self.has(target, REACHED);
                self.mark(Some(target), REACHED);
            }
        }
        again
    }

    /// The steps that always run just before step `index`, last first.
    pub(super) fn run_before(&self, index: usize) -> impl Iterator<Item = &Step> + Clone {
        self.steps[..=index].windows(2).rev().map_while(|pair| {
            let joined = pair[0].end() == pair[1].address
                && pair[0].role == Role::Code
                && pair[0].instruction.kind.falls_through()
                && !self.is_entered(pair[0].address + 1..pair[1].address + 1);
            joined.then_some(&pair[0])
        })
    }

    /// The steps that can run just before step `index`; `None` if there may be others.
    pub(super) fn predecessors(&self, index: usize) -> Option<impl Iterator<Item = usize>> {
        let step = self.steps[index];
        if self.has(step.address, FOREIGN | NAMED) || self.is_entered(step.address + 1..step.end())
        {
            return None;
        }
        let falls_in = index.checked_sub(1).filter(|&previous| {
            let previous = self.steps[previous];
            previous.instruction.kind.falls_through() && previous.role != Role::Padding
        });
        let jumpers = if self.has(step.address, TARGET) { 0..self.steps.len() } else { 0..0 };
        let is_known = self.clean && (falls_in.is_some() || !jumpers.is_empty());
        let jumps_in = jumpers.filter(move |&from| self.steps[from].target() == Some(step.address));
        is_known.then(|| falls_in.into_iter().chain(jumps_in))
    }

    /// The index of the step that holds `address`.
    pub(super) fn step_at(&self, address: usize) -> Option<usize> {
        let index = self.steps.partition_point(|step| step.end() <= address);
        self.steps.get(index).filter(|step| step.address <= address).map(|_| index)
    }

    pub(super) fn is_entered(&self, mut range: Range<usize>) -> bool {
        range.any(|address| self.has(address, TARGET | NAMED))
    }

    pub(super) fn is_taken(&self, mut range: Range<usize>) -> bool {
        range.any(|address| self.has(address, TAKEN))
    }

    pub(super) fn take(&mut self, range: Range<usize>) {
        range.for_each(|address| self.mark(Some(address), TAKEN));
    }

    fn has(&self, address: usize, marks: u8) -> bool {
        self.marks.get(address.wrapping_sub(self.start)).is_some_and(|byte| byte & marks != 0)
    }

    fn mark(&mut self, address: Option<usize>, marks: u8) {
        let offset = address.map(|address| address.wrapping_sub(self.start));
        if let Some(byte) = offset.and_then(|offset| self.marks.get_mut(offset)) {
            *byte |= marks;
        }
    }
}
