// Each routine is a `Shortcut`: it may change rax, rcx, r11 and the arithmetic flags, and sets al if
// the call can go straight to the kernel.

.macro mayfly_shortcut name
    .pushsection .text.mayfly_shortcuts, "ax", @progbits
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
    endbr64
.endm

// A routine says yes by running on to its end, and no by a jump to label 0.
.macro mayfly_end name
    mov al, 1
    ret
0:  xor eax, eax
    ret
    .cfi_endproc
    .size \name, . - \name
    .popsection
.endm

// As `descriptors::is_elsewhere`, for any fact.
.macro mayfly_need_fact fact, fd=edi
    cmp \fd, {rows}
    jae 0f
    // The child of a vfork shares the table, but has descriptors of its own.
    cmp qword ptr [rip + {process} + {spawning}], 0
    jne 0f
    imul ecx, \fd, {row_bytes}
    lea r11, [rip + {table}]
    test dword ptr [r11 + rcx + {state}], \fact
    jz 0f
.endm

mayfly_shortcut mayfly_if_foreign
    mayfly_need_fact {foreign}
mayfly_end mayfly_if_foreign

mayfly_shortcut mayfly_if_first_and_third_foreign
    mayfly_need_fact {foreign}
    mayfly_need_fact {foreign}, edx
mayfly_end mayfly_if_first_and_third_foreign

mayfly_shortcut mayfly_if_elsewhere
    mayfly_need_fact {elsewhere}
mayfly_end mayfly_if_elsewhere

mayfly_shortcut mayfly_if_elsewhere_and_not_copied
    cmp esi, {duplicate}
    je 0f
    cmp esi, {duplicate_cloexec}
    je 0f
    mayfly_need_fact {elsewhere}
mayfly_end mayfly_if_elsewhere_and_not_copied
