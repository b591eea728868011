//! Which sites are found, and how each is to be patched.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::vec::Vec;

use super::{library, link, loaded_library, noise};
use crate::arch::native::site::Form::{self, Around, Before, Cancellable, Hop, Unpatchable};
use crate::arch::{build_stub, find_sites};
use crate::elf::Object;
use crate::numbers::Numbers;
use crate::survey::{survey, survey_bytes};
use crate::{Survey, SurveyError};

/// The forms chosen when every call but `futex` (202) is wanted.
fn forms(assembly: &str) -> Vec<Form> {
    let file = library(assembly);
    let wanted = Numbers::matching(|number| number != libc::SYS_futex);
    find_sites(Object::from_file(&file).unwrap(), &wanted).iter().map(|site| site.form).collect()
}

#[test]
fn the_syscall_stays_where_there_is_space_before_it() {
    assert_eq!(forms("{ endbr64; mov eax, 1; syscall; ret }"), [Before(5)]);
    assert_eq!(forms("{ mov rax, rdi; mov rdi, rsi; syscall; ret }"), [Before(6)]);
    assert_eq!(forms("{ test esi, esi; jz 1f; mov eax, edi; syscall; 1: ret }"), [Before(6)]);
}

#[test]
fn nothing_that_is_jumped_to_is_moved() {
    let after = Around { before: 0, after: 3 };
    assert_eq!(forms("{ jz 1f; mov eax, 1; 1: syscall; mov rdx, rax; ret }"), [after]);
    assert_eq!(forms("{ jz 1f; js 2f; mov eax, 1; 1: syscall; 2: ret; .nops 5 }"), [Hop(1)]);
    assert_eq!(forms("{ jz 1f; js 2f; mov eax, 1; 1: syscall; 2: ret }"), [Unpatchable]);
    assert_eq!(
        forms("{ jz 2f; mov eax, 1; 1: syscall; mov rdx, rax; ret } { 2: jmp 1b }"),
        [after]
    );
    let table = "{ lea rcx, [rip + 2f]; jmp rdx; 0: mov eax, 1; 1: syscall; mov rdx, rax; ret }
                 .section .rodata; 2: .long 0b - 2b, 1b - 2b";
    assert_eq!(forms(table), [after]);
}

#[test]
fn calls_and_breakpoints_are_not_moved() {
    assert_eq!(forms("{ call 1f; syscall; call 1f; ret } { 1: ret }"), [Unpatchable]);
    assert_eq!(forms("{ mov eax, 1; int3; syscall; int3; ret }"), [Unpatchable]);
}

#[test]
fn neighbours_do_not_share_bytes() {
    let twins = "{ jz 1f; js 2f; 1: syscall; 2: syscall; ret; .nops 10 }";
    assert_eq!(forms(twins), [Hop(3), Hop(6)]);
}

#[test]
fn a_site_is_skipped_only_if_every_route_is_unwanted() {
    assert_eq!(forms("{ mov eax, 202; lea rdi, [rsp + 8]; syscall; ret }"), []);
    assert_eq!(forms("{ mov ebx, 202; 1: call 2f; mov eax, ebx; syscall; jmp 1b } { 2: ret }"), []);
    for wanted in [
        "{ mov r8d, 202; jz 1f; mov r8d, 1; 1: mov eax, r8d; syscall; ret }",
        "{ mov r8d, 202; 1: mov eax, r8d; syscall; inc r8d; jmp 1b }",
        "{ mov r8d, 202; call 2f; mov eax, r8d; syscall; ret } { 2: ret }",
        "{ mov eax, 202; mov ah, 0; syscall; ret }",
    ] {
        assert_eq!(forms(wanted).len(), 1, "{wanted}");
    }
}

#[test]
fn data_and_operands_are_not_sites() {
    assert_eq!(forms("{ mov eax, 0x050f; ret }"), []);
    assert_eq!(forms("{ lea rax, [rip + 1f]; ret; 1: mov eax, 1; syscall; ret }"), []);
    assert_eq!(forms("{ ret } .byte 1, 2, 3, 0x0f, 0x05"), []);
    assert_eq!(
        forms("{ jmp 1f; .byte 0x0f, 0x05, 0xe8; 1: mov eax, 1; syscall; ret }"),
        [Before(5)]
    );
}

#[test]
fn a_call_that_cannot_be_confirmed_is_reported() {
    assert_eq!(forms("mov eax, 1; syscall; ret"), [Unpatchable]);
    assert_eq!(forms("mov rax, rdi; mov rdi, rsi; mov rsi, rdx; syscall; ret"), [Unpatchable]);
    assert_eq!(forms("{ ret; mov eax, 1; syscall; ret }"), [Unpatchable]);
    assert_eq!(forms("mov eax, 202; syscall; ret"), []);
}

#[test]
fn glibcs_special_sites_are_known() {
    let restorer = "nop; { .cfi_signal_frame; mov rax, 15; syscall }";
    assert_eq!(forms(restorer), []);
    let clone = "{ mov eax, 56 } syscall; test rax, rax; ret";
    assert_eq!(forms(clone), [Before(5)]);
    let cancellable = "{ test byte ptr [rdi], 8; .byte 0x0f, 0x85; .long 1f - . - 4
        mov r11, rdi; mov rax, rsi; mov rdi, rdx; mov rsi, rcx; mov rdx, r8; mov r10, r9
        mov r8, [rsp + 8]; mov r9, [rsp + 16]; mov [rsp + 8], r11; syscall; ret } { 1: ud2 }";
    assert_eq!(forms(cancellable), [Cancellable]);
}

#[test]
fn every_site_of_libc_gets_a_stub() {
    let file = loaded_library("/libc.so");
    let object = Object::from_file(&file).unwrap();
    let sites = find_sites(object, &Numbers::matching(|_| true));
    assert!(sites.len() > 300);
    for site in sites {
        assert!(build_stub(object, 0, site, 1 << 30, 0).is_some(), "{site:x?}");
        assert!(build_stub(object, 0, site, 1 << 32, 0).is_none(), "{site:x?}");
    }
}

#[test]
fn a_survey_tells_static_from_dynamic() {
    let code = "{ mov eax, 1; syscall; ret } mov eax, 2; syscall";
    for (flag, dynamic) in
        [("-shared", true), ("-pie", true), ("-static", false), ("-static-pie", false)]
    {
        let expected = Survey { dynamic, sites: 2, unpatchable: 1 };
        assert_eq!(survey_bytes(&link(code, &[flag])), Some(expected), "{flag}");
    }
}

#[test]
fn a_survey_refuses_what_is_no_program() {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, "#!/bin/sh\n").unwrap();
    let script = CString::new(script.path().as_os_str().as_bytes()).unwrap();
    assert_eq!(survey(&script), Err(SurveyError::NotElf));
    assert_eq!(survey(c"/"), Err(SurveyError::NotElf));
    assert_eq!(survey(c"/no/such/file"), Err(SurveyError::Unreadable(libc::ENOENT)));
    assert!(survey(c"/bin/sh").unwrap().dynamic);
}

#[test]
fn a_damaged_file_causes_no_panic() {
    let code = "{ lea rcx, [rip + 1f]; jz 2f; mov eax, 1; syscall; jmp rdx; 1: syscall; ret }
                { 2: mov eax, edi; syscall; jmp 1b }";
    let file = link(code, &["-shared", "-Wl,-z,noseparate-code"]);
    let mut noise = noise(0);
    let mut next = || usize::from(noise.next().unwrap());
    let surveyed = (0..20_000).filter_map(|_| {
        let mut damaged = file.clone();
        for _ in 0..8 {
            damaged[(next() << 8 | next()) % 1024] = [0, 0xff, next() as u8][next() % 3];
        }
        survey_bytes(&damaged)
    });
    assert!(surveyed.count() > 10_000);
}
