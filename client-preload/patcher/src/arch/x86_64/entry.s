// Where every stub jumps, with the registers of a system call and the stub's `done` in r11.
// Only rcx and r11 may change, and rax if the call is answered. Flags are kept, as the kernel
// keeps them. Saving xmm0-15 keeps all vector state, because the shim has only SSE instructions,
// and those leave the upper halves, the AVX-512 registers and the masks alone.

.pushsection .text.mayfly_entry, "ax", @progbits
.globl mayfly_entry
.hidden mayfly_entry
.type mayfly_entry, @function
.p2align 4
mayfly_entry:
    .cfi_startproc
    // The caller is the site: its stack is ours, and its address is in the stub that r11 is in.
    // DW_CFA_expression rip: (r11 & -STUB_BYTES) + RETURN_ADDRESS_OFFSET
    .cfi_def_cfa rsp, 0
    .cfi_escape 0x10, 16, 7, 0x7b, 0, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}
    endbr64
    lea rsp, [rsp - 128]                    // the red zone
    .cfi_def_cfa_offset 128
    push r11
    .cfi_def_cfa_offset 136
    .cfi_remember_state
    // The same rule, with r11 read from CFA - 136.
    .cfi_escape 0x10, 16, 9, 0x08, 136, 0x1c, 0x06, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}

    // Most calls leave here. None of these instructions touches the flags.
    movzx ecx, ax
    lea r11, [rip + {routes}]
    mov rcx, [r11 + 8 * rcx]
    jrcxz .Lunwanted
    jmp .Lwanted
.Lunwanted:
    mov r11, [rsp]
    lea r11, [r11 + {pass}]
    .cfi_restore_state
    lea rsp, [rsp + 136]
    .cfi_def_cfa_offset 0
    jmp r11

.Lwanted:
    .cfi_def_cfa_offset 136
    .cfi_escape 0x10, 16, 9, 0x08, 136, 0x1c, 0x06, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}
    push rax                                // the rax to go back with
    .cfi_def_cfa_offset 144
    // The arithmetic flags. `pushfq` and `popfq` are slow.
    lahf
    seto al
    push rax
    .cfi_def_cfa_offset 152
    cmp rcx, {straight}
    je .Lhandle
    call rcx
    test al, al
    jnz .Lpass

.Lhandle:
    push rbp
    .cfi_def_cfa_offset 160
    .cfi_offset rbp, -160
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    push r9
    push r8
    push r10
    push rdx
    push rsi
    push rdi
    mov eax, [rbp + 16]                     // the kernel ignores the upper half
    push rax                                // rbp - 56: a `Call`
    // `scasb` steps rdi the way that the direction flag says.
    mov rdi, rsp
    scasb
    sub rdi, rsp
    push rdi                                // rbp - 64: negative if that flag was set
    jns .Lcleared
    cld
.Lcleared:
    sub rsp, 16 * 16
    and rsp, -16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rsp + 16 * \n], xmm\n
    .endr

    lea rdi, [rbp - 56]
    mov rsi, [rbp + 24]
    call qword ptr [rip + {hook}]

    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    cmp qword ptr [rbp - 64], 0
    jns .Lupwards
    std
.Lupwards:
    lea rsp, [rbp - 48]
    pop rdi
    pop rsi
    pop rdx
    pop r10
    pop r8
    pop r9
    pop rbp
    .cfi_def_cfa rsp, 152
    .cfi_restore rbp
    mov rcx, {passed}
    cmp rax, rcx
    je .Lpass
    mov [rsp + 8], rax
    jmp .Lreturn

.Lpass:
    add qword ptr [rsp + 16], {pass}
.Lreturn:
    pop rax
    .cfi_def_cfa_offset 144
    add al, 0x7f                            // overflows if the overflow flag was set
    sahf
    pop rax
    .cfi_def_cfa_offset 136
    pop r11
    .cfi_def_cfa_offset 128
    .cfi_escape 0x10, 16, 7, 0x7b, 0, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}
    lea rsp, [rsp + 128]
    .cfi_def_cfa_offset 0
    jmp r11
    .cfi_endproc
.size mayfly_entry, . - mayfly_entry
.popsection

// Space for stubs inside the shim's own image, where unwinders find the rule for them.
.pushsection .bss.mayfly_stubs, "aw", @nobits
.globl mayfly_stubs
.hidden mayfly_stubs
.p2align 12
mayfly_stubs:
    .cfi_startproc
    // DW_CFA_expression rip: (rip & -STUB_BYTES) + RETURN_ADDRESS_OFFSET
    .cfi_def_cfa rsp, 0
    .cfi_escape 0x10, 16, 7, 0x80, 0, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}
    .zero {reserve_bytes}
    .cfi_endproc
.size mayfly_stubs, . - mayfly_stubs
.popsection
