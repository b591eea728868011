//! The decoder against iced-x86.

use std::vec::Vec;

use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, OpAccess};

use super::{loaded_library, noise};
use crate::arch::native::decode::Kind;
use crate::arch::native::function::Step;
use crate::elf::Object;

const ADDRESS: usize = 1 << 40;

/// Compares the instruction that `code` starts with, if it is one, and returns its length.
fn compare(code: &[u8], factory: &mut InstructionInfoFactory) -> Option<usize> {
    let theirs = Decoder::with_ip(64, code, ADDRESS as u64, DecoderOptions::NONE).decode();
    if theirs.is_invalid() {
        return None;
    }
    let bytes = &code[..theirs.len()];
    let ours = Step::decode(code, ADDRESS).unwrap_or_else(|| panic!("{bytes:02x?}"));
    assert_eq!(ours.end(), ADDRESS + theirs.len(), "{bytes:02x?}");

    let flow = theirs.flow_control();
    let is_jump = matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch);
    if is_jump {
        assert_eq!(ours.target(), Some(theirs.near_branch_target() as usize), "{bytes:02x?}");
    }
    if ours.instruction.kind != Kind::Pinned {
        let operand = theirs.is_ip_rel_memory_operand().then(|| theirs.ip_rel_memory_address());
        assert_eq!(ours.operand(), operand.map(|address| address as usize), "{bytes:02x?}");
    }
    if ours.instruction.kind == Kind::Plain && !theirs.is_privileged() {
        assert_eq!(flow, FlowControl::Next, "{bytes:02x?}");
    }
    for used in factory.info(&theirs).used_registers() {
        let reads = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
        if used.register().is_gpr() && !reads && flow == FlowControl::Next {
            let register = used.register().full_register().number() as u8;
            assert!(ours.instruction.effect.may_write(register), "{bytes:02x?}: {used:?}");
        }
    }
    Some(theirs.len())
}

#[test]
fn agrees_on_all_of_libc() {
    let file = loaded_library("/libc.so");
    let mut factory = InstructionInfoFactory::new();
    let mut count = 0;
    for (_, mut code) in Object::from_file(&file).unwrap().code() {
        while !code.is_empty() {
            code = &code[compare(code, &mut factory).unwrap_or(1)..];
            count += 1;
        }
    }
    assert!(count > 100_000);
}

#[test]
fn agrees_on_random_instructions_of_every_map() {
    let mut factory = InstructionInfoFactory::new();
    let starts: [&[u8]; 13] = [
        b"",
        b"\x66",
        b"\x49",
        b"\x0f",
        b"\x4d\x0f",
        b"\x66\x0f",
        b"\xf3\x0f",
        b"\x66\x0f\x38",
        b"\x66\x0f\x3a",
        b"\xc4",
        b"\xc5",
        b"\x62",
        b"\x8f",
    ];
    for (seed, start) in starts.into_iter().enumerate() {
        let mut noise = noise(seed as u64);
        let valid = (0..20_000).filter_map(|_| {
            let code: Vec<u8> = start.iter().copied().chain(noise.by_ref().take(15)).collect();
            compare(&code, &mut factory)
        });
        assert!(valid.count() > 10, "{start:02x?}");
    }
}
