// `syscall` instructions in awkward places. Each function is long f(path, 0, SYS_access, way) and
// returns the result of access(path, F_OK); `way` is 0 or 1 and picks the route to the call.
// Functions are packed without padding, except where padding is the point.
.intel_syntax noprefix

.macro function name
.globl \name
.type \name, @function
\name:
    .cfi_startproc
.endm

.macro end
    .cfi_endproc
.endm

.text
function constant_number
    endbr64
    mov eax, 21
    syscall
    ret
end

function short_neighbours
    mov eax, edx
    syscall
    xchg rax, rdx
    mov rax, rdx
    ret
end

function rip_relative_before
    mov eax, [rip + access_number]
    syscall
    ret
end

// The displacement is not the instruction's last field.
function rip_relative_after
    mov eax, edx
    jmp 1f
1:  syscall
    cmp dword ptr [rip + access_number], 21
    jne 2f
    ret
2:  ud2
end

function jump_to_the_syscall
    mov eax, edx
    test ecx, ecx
    jnz 1f
    mov eax, 21
1:  syscall
    mov rdx, rax
    mov rax, rdx
    ret
end

// One route sets a number of no interest, and the other jumps past that.
function number_depends_on_the_route
    mov eax, edx
    cmp ecx, 2
    jne 1f
    mov eax, 39
1:  mov r8, rcx
    mov r9, rcx
    syscall
    ret
end

function branches_are_moved
    mov eax, edx
    test ecx, ecx
    jmp 1f
1:  jnz 3f
    syscall
    jz 2f
    ud2
2:  ret
3:  mov eax, 21
    syscall
    ret
end

function only_padding_is_free
    mov eax, edx
    test ecx, ecx
    js 2f
    jmp 1f
1:  syscall
2:  ret
    .nops 7
end

function jump_table
    mov eax, edx
    lea r8, [rip + cases]
    movsxd r9, dword ptr [r8 + 4 * rcx]
    add r9, r8
    jmp r9
.Lcase_0:
    mov r8, rcx
.Lcase_1:
    mov r9, rcx
    syscall
    ret
end

function cold_part
    mov eax, edx
    test ecx, ecx
    jnz .Lcold
    mov r8, rcx
.Lback:
    mov r9, rcx
    syscall
    ret
end
function cold_part.cold
.Lcold:
    jmp .Lback
end

function stack_moves
    push rdx
    .cfi_adjust_cfa_offset 8
    push rbx
    .cfi_adjust_cfa_offset 8
    pop rbx
    .cfi_adjust_cfa_offset -8
    pop rax
    .cfi_adjust_cfa_offset -8
    syscall
    ret
end

// Bytes that read as a call, but are data: inside a function, and inside an instruction.
function data_in_text
    mov r8, [rip + 1f]
    movabs r9, 0xc3050f00000015b8
    cmp r8, r9
    jne 3f
    xor r9d, 0x15b8
    shr r8, 40
    cmp r8d, 0xc3050f
    jne 3f
    test r9d, r9d
    jz 2f
3:  ud2
1:  .quad 0xc3050f00000015b8
    .byte 0x06, 0xe8
2:  mov eax, 21
    syscall
    ret
end

.section .rodata
access_number: .long 21
cases: .long .Lcase_0 - cases, .Lcase_1 - cases

.section .note.GNU-stack, "", @progbits
