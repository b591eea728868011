//! Which calls a site can make, so that a site of no interest is left alone.
//!
//! Each patched page is a private copy that every process pays for as it starts, and half of
//! libc's pages with a site have only futex calls. In doubt, a site counts as wanted.

use alloc::vec::Vec;

use super::decode::{Effect, Kind, RAX, Register, Registers};
use super::function::{self, Function, Step};
use super::site::JUMP_BYTES;
use crate::elf::Object;
use crate::numbers::Numbers;

/// How many steps one search may visit.
const MAX_VISITS: usize = 2048;
/// How far back from an unconfirmed candidate its arguments are looked for.
const MAX_SETUP_BYTES: usize = 48;

/// Where a register's value comes from, one step further back.
enum Source {
    Constant(i32),
    Register(Register),
    Unknown,
}

fn source(step: &Step, register: Register) -> Source {
    match step.instruction.effect {
        effect if !effect.may_write(register) => Source::Register(register),
        Effect::Sets(_, number) => Source::Constant(number),
        Effect::Copies { from, .. } => Source::Register(from),
        _ => Source::Unknown,
    }
}

/// Follows `rax` back from a site along every route. It is reused, to spare allocations.
#[derive(Default)]
pub(super) struct Search {
    /// Steps, each with a register whose value before it is still to be found.
    open: Vec<(usize, Register)>,
    /// For each step, the registers that have been followed through it.
    followed: Vec<Registers>,
}

impl Search {
    pub(super) fn may_be_wanted(
        &mut self,
        function: &Function,
        site: usize,
        wanted: &Numbers,
    ) -> bool {
        self.followed.clear();
        self.followed.resize(function.steps.len(), 0);
        self.open.clear();
        self.open.push((site, RAX));
        for _ in 0..MAX_VISITS {
            let Some((index, register)) = self.open.pop() else { return false };
            let Some(predecessors) = function.predecessors(index) else { return true };
            for previous in predecessors {
                match source(&function.steps[previous], register) {
                    Source::Constant(number) if !wanted.contains(number.into()) => {}
                    Source::Constant(_) | Source::Unknown => return true,
                    Source::Register(from) if self.followed[previous] >> from & 1 != 0 => {}
                    Source::Register(from) => {
                        self.followed[previous] |= 1 << from;
                        self.open.push((previous, from));
                    }
                }
            }
        }
        true
    }
}

/// For a candidate in no known function: whether the bytes before it read as the setup of a wanted
/// call. Random data hardly ever does.
pub(super) fn looks_wanted(object: Object, address: usize, wanted: &Numbers) -> bool {
    let is_move = |step: &Step| {
        step.instruction.kind == Kind::Plain
            && !matches!(step.instruction.effect, Effect::Clobbers(_) | Effect::MovesStack(_))
    };
    let mut run = Vec::new();
    for length in JUMP_BYTES..=MAX_SETUP_BYTES.min(address) {
        let Some(code) = object.bytes(address - length..address) else { break };
        let moves = || function::steps(code, address - length).take_while(is_move);
        if moves().last().is_none_or(|last| last.end() != address) {
            continue;
        }
        run.clear();
        run.extend(moves());
        let number = run.iter().rev().fold(Source::Register(RAX), |so_far, step| match so_far {
            Source::Register(register) => source(step, register),
            settled => settled,
        });
        match number {
            Source::Constant(number) => return wanted.contains(number.into()),
            // A wrapper that takes the number as an argument.
            Source::Register(from) if from != RAX && run.len() >= 3 => return true,
            _ => {}
        }
    }
    false
}
