// What every stub calls, with the registers of a system call, and x16 and x30 on the stack.
// It returns with zero in x16 if the stub is to pass the call on, and else with the result in x0.
// Nothing else changes, as the kernel keeps it all but for what SVE has beyond the q registers.

.macro mayfly_pairs operation
    \operation x0, x1, [sp, #80]
    \operation x2, x3, [sp, #96]
    \operation x4, x5, [sp, #112]
    \operation x6, x7, [sp, #128]
    \operation x8, x9, [sp, #144]
    \operation x10, x11, [sp, #160]
    \operation x12, x13, [sp, #176]
    \operation x14, x15, [sp, #192]
    \operation x17, x18, [sp, #208]
.endm

.macro mayfly_vectors operation
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \operation q\n, [sp, #224 + 16 * \n]
    .endr
.endm

// The caller is the site, whose address is in the stub. x30 must reach the site as it was, so x16
// stands for the return address. DW_CFA_expression x16: x30 + done_to_return_address
.macro mayfly_done_is_in_x30
    .cfi_escape 0x10, 16, 2, 0x8e, {done_to_return_address}
.endm

.pushsection .text.mayfly_entry, "ax", @progbits
.globl mayfly_entry
.hidden mayfly_entry
.type mayfly_entry, @function
.p2align 4
mayfly_entry:
    .cfi_startproc
    .cfi_return_column x16
    .cfi_def_cfa_offset 16
    .cfi_offset x30, -8
    mayfly_done_is_in_x30
    hint #34                                // bti c
    // Most calls leave here. None of these instructions touches the flags.
    ldr w16, [x30, #{done_to_call}]
    tbz w16, #30, .Lhandle                  // `svc` has this bit, and the cancellable form has not
    lsr w16, w8, #{number_bits}
    cbnz w16, .Lpass
    adrp x16, {wanted}
    add x16, x16, :lo12:{wanted}
    ldrb w16, [x16, w8, uxtw]
    cbnz w16, .Lhandle

    // A call that may block is made here, where every unwinder knows the way. One that returns on
    // another stack, or needs the site's, is left to the stub.
.Lpass:
    sub w16, w8, #{clone}
    cbz w16, .Lreturn
    sub w16, w8, #{clone3}
    cbz w16, .Lreturn
    sub w16, w8, #{sigreturn}
    cbz w16, .Lreturn
    svc 0
.Lreturn:
    ret

    // The frame: a `Call` at 0, the flags at 64, registers from 80, and a frame record at 736.
.Lhandle:
    .cfi_remember_state
    stp x29, x30, [sp, #-16]!
    .cfi_def_cfa_offset 32
    .cfi_offset x29, -32
    // The same rule, with x30 read from CFA - 24.
    .cfi_escape 0x10, 16, 5, 0x48, 0x1c, 0x06, 0x23, {done_to_return_address}
    mov x29, sp
    .cfi_def_cfa_register x29
    sub sp, sp, #736
    mayfly_pairs stp
    mayfly_vectors str
    mrs x9, nzcv
    mrs x10, fpsr
    stp x9, x10, [sp, #64]

    ldr w16, [x30, #{done_to_call}]
    tbz w16, #30, .Lunshuffled
    mov w8, w8                              // the kernel ignores the upper half
    stp x8, x0, [sp]
    stp x1, x2, [sp, #16]
    stp x3, x4, [sp, #32]
    str x5, [sp, #48]
    b .Lcall
.Lunshuffled:
    stp x1, x2, [sp]
    stp x3, x4, [sp, #16]
    stp x5, x6, [sp, #32]
    str x7, [sp, #48]
.Lcall:
    mov x0, sp
    mov x1, x30
    adrp x16, {hook}
    ldr x16, [x16, :lo12:{hook}]
    blr x16

    eor x16, x0, #{passed}
    cbz x16, .Lrestore
    str x0, [sp, #80]
.Lrestore:
    ldp x9, x10, [sp, #64]
    msr nzcv, x9
    msr fpsr, x10
    mayfly_vectors ldr
    mayfly_pairs ldp
    mov sp, x29
    ldp x29, x30, [sp], #16
    .cfi_restore_state
    cbnz x16, .Lreturn
    ldr w16, [x30, #{done_to_call}]
    tbnz w16, #30, .Lpass
    mov x16, #0
    ret
    .cfi_endproc
.size mayfly_entry, . - mayfly_entry
.popsection

// Space for stubs inside the shim's own image, where unwinders find the rule for them. The entry's
// rule skips the stub, so this one is needed only under a signal. It goes by the interrupted
// address, which libgcc keeps as register 96. Other unwinders refuse that number, and stop here.
.pushsection .bss.mayfly_stubs, "aw", @nobits
.globl mayfly_stubs
.hidden mayfly_stubs
.p2align 16
mayfly_stubs:
    .cfi_startproc
    .cfi_return_column 96
    // DW_CFA_expression 96: (pc & -STUB_BYTES) + RETURN_ADDRESS_OFFSET
    .cfi_escape 0x10, 96, 8, 0x92, 96, 0, 0x09, {stub_mask}, 0x1a, 0x23, {return_address}
    // Both of the next begin with: pushed = PUSHED_WORDS >> (pc >> 2 & 15) & 1
    // DW_CFA_def_cfa_expression: sp + (pushed << 4)
    .cfi_escape 0x0f, 18, 0x92, 96, 0, 0x32, 0x25, 0x3f, 0x1a, 0x08, {pushed_words}, 0x16, 0x25, 0x31, 0x1a
    .cfi_escape 0x34, 0x24, 0x8f, 0, 0x22
    // DW_CFA_val_expression x30: pushed ? [sp + 8] : x30
    .cfi_escape 0x16, 30, 24, 0x92, 96, 0, 0x32, 0x25, 0x3f, 0x1a, 0x08, {pushed_words}, 0x16, 0x25, 0x31, 0x1a
    .cfi_escape 0x28, 5, 0, 0x8e, 0, 0x2f, 3, 0, 0x8f, 8, 0x06
    .zero {reserve_bytes}
    .cfi_endproc
.size mayfly_stubs, . - mayfly_stubs
.popsection
