// Each routine is a `Shortcut`: it may change rax, rcx, r11 and the arithmetic flags, and sets al if
// the call can go straight to the kernel.

.macro mayfly_routine name
    .pushsection .text.mayfly_shortcuts, "ax", @progbits
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
    endbr64
.endm

// Label 1 says yes, and label 0 says no.
.macro mayfly_end name
1:  mov al, 1
    ret
0:  xor eax, eax
    ret
    .cfi_endproc
    .size \name, . - \name
    .popsection
.endm

// The child of a vfork shares what the shim knows, but none of that need hold for it.
.macro mayfly_need_own_memory
    cmp qword ptr [rip + {process} + {spawning}], 0
    jne 0f
.endm

// As `descriptors::is_elsewhere`, for any fact.
.macro mayfly_need_fact fact, fd=edi
    cmp \fd, {rows}
    jae 0f
    mayfly_need_own_memory
    imul ecx, \fd, {row_bytes}
    lea r11, [rip + {table}]
    test dword ptr [r11 + rcx + {state}], \fact
    jz 0f
.endm

// As `mount_point::kernel_finds_way`, where that has nothing left to find out. FUSE must also have
// the device number that the process knows.
.macro mayfly_need_fuse
    mayfly_need_own_memory
    mov eax, [rip + {seen_minor}]
    cmp eax, {not_fuse}
    jae 0f
    mov rcx, [rip + {fuse_minor}]
    test rcx, rcx
    jz 0f
    cmp eax, [rcx]
    jne 0f
    mov ecx, [rip + {shown_minor}]
    jrcxz 2f
    cmp eax, ecx
    jne 0f
2:  cmp qword ptr [rip + {working_directory}], {outside}
    jne 0f
    mov eax, {foreign}
    .irp stream, 0, 1, 2
    and eax, [rip + {table} + \stream * {row_bytes} + {state}]
    .endr
    jz 0f
.endm

// As `memory::peek`, for the first 32 bytes of a path.
.macro mayfly_need_readable path
    mov rax, \path
    and eax, {page_bytes} - 1
    cmp eax, {page_bytes} - 32
    ja 0f
    mov rcx, \path
    sub rcx, rax
    mov eax, [rip + {era}]
    and eax, {page_bytes} - 1
    or eax, 1
    or rax, rcx
    shr ecx, {page_bits}
    and ecx, {pages_kept} - 1
    lea r11, [rip + {readable}]
    cmp rax, [r11 + 8 * rcx]
    jne 0f
.endm

// As `location::starts_outside`, for a path that is known to be readable and absolute. Of `/dev`, only
// `shm` passes.
.macro mayfly_need_outside path
    cmp dword ptr [\path + 1], {proc}
    je 0f
    cmp dword ptr [\path + 1], {dev}
    jne 2f
    cmp dword ptr [\path + 4], {shm}
    jne 0f
2:  mov rax, \path
    and eax, {page_bytes} - 1
    mov ecx, [rip + {mount_bytes}]
    add eax, ecx
    cmp eax, {page_bytes}
    ja 0f
    movzx eax, word ptr [\path + rcx - 2]
    cmp ax, [rip + {mount_end}]
    je 0f
.endm

// Starts a routine for a folder and a path. What follows it is for a path that is not absolute.
.macro mayfly_routine_at name
mayfly_routine \name
    mayfly_need_readable rsi
    cmp byte ptr [rsi], '/'
    je mayfly_if_absolute_at
.endm

// Sets a bit in `mask` for each zero and each slash among 16 bytes of the path.
.macro mayfly_find_ends mask, offset
    movups xmm0, [rsi + \offset]
    pcmpeqb xmm0, [rip + .Lzeros]
    pmovmskb \mask, xmm0
    movups xmm0, [rsi + \offset]
    pcmpeqb xmm0, [rip + .Lslashes]
    pmovmskb r11d, xmm0
    or \mask, r11d
.endm

// As `location::is_name_outside`, but an empty path says yes at once. No branch depends on the length
// of a short name, which the processor could not guess.
.macro mayfly_need_name
    mayfly_need_fact {elsewhere}
    cmp byte ptr [rsi], 0
    je 1f
    movups [rsp - 16], xmm0                 // in the red zone
    mayfly_find_ends eax, 0
    mayfly_find_ends ecx, 16
    movups xmm0, [rsp - 16]
    shl ecx, 16
    or eax, ecx
    jz 0f
    tzcnt ecx, eax                          // `bsf` to an old processor, with the same result
    cmp byte ptr [rsi + rcx], 0
    jne 0f
    movzx eax, byte ptr [rsi]
    cmp al, '.'
    je 0f
    shl ecx, 8
    or eax, ecx
    cmp eax, [rip + {mount_name}]
    je 0f
.endm

.macro mayfly_absolute name, paths:vararg
mayfly_routine \name
    mayfly_need_fuse
    .irp path, \paths
    mayfly_need_readable \path
    cmp byte ptr [\path], '/'
    jne 0f
    mayfly_need_outside \path
    .endr
mayfly_end \name
.endm

.macro mayfly_unfollowed name, flags
mayfly_routine_at \name
    test \flags, {no_follow} | {empty_path}
    jz 0f
    mayfly_need_name
    test \flags, {no_follow}
    jz 0f
mayfly_end \name
.endm

mayfly_routine mayfly_if_foreign
    mayfly_need_fact {foreign}
mayfly_end mayfly_if_foreign

// As `descriptors::forget_if_foreign`. Finding the fact leaves the row's address in r11 + rcx.
mayfly_routine mayfly_forget_if_foreign
    mayfly_need_fact {foreign}
    mov rax, [r11 + rcx + {state}]
    xor rax, {foreign}
    test eax, {foreign} | {busy}
    jnz 0f
    and rax, ~{facts}
    add rax, {change}
    mov [r11 + rcx + {state}], rax
mayfly_end mayfly_forget_if_foreign

mayfly_routine mayfly_if_first_and_third_foreign
    mayfly_need_fact {foreign}
    mayfly_need_fact {foreign}, edx
mayfly_end mayfly_if_first_and_third_foreign

mayfly_routine mayfly_if_elsewhere
    mayfly_need_fact {elsewhere}
mayfly_end mayfly_if_elsewhere

mayfly_routine mayfly_if_elsewhere_and_not_copied
    cmp esi, {duplicate}
    je 0f
    cmp esi, {duplicate_cloexec}
    je 0f
    mayfly_need_fact {elsewhere}
mayfly_end mayfly_if_elsewhere_and_not_copied

mayfly_absolute mayfly_if_absolute, rdi
mayfly_absolute mayfly_if_both_absolute, rdi, rsi
mayfly_absolute mayfly_if_both_absolute_at, rsi, r10

mayfly_routine mayfly_if_absolute_at
    mayfly_need_fuse
    mayfly_need_outside rsi
mayfly_end mayfly_if_absolute_at

mayfly_routine_at mayfly_if_entry_outside
    mayfly_need_name
mayfly_end mayfly_if_entry_outside

mayfly_routine_at mayfly_if_left_to_fuse
    mayfly_need_fuse
    mayfly_need_name
mayfly_end mayfly_if_left_to_fuse

mayfly_routine mayfly_if_pathless_or_unfollowed
    test rsi, rsi
    jz mayfly_if_elsewhere
    jmp mayfly_if_unfollowed_by_fourth
mayfly_end mayfly_if_pathless_or_unfollowed

mayfly_unfollowed mayfly_if_unfollowed_by_third, edx
mayfly_unfollowed mayfly_if_unfollowed_by_fourth, r10d
mayfly_unfollowed mayfly_if_unfollowed_by_fifth, r8d

.pushsection .rodata.mayfly_shortcuts, "a", @progbits
.p2align 5
.Lzeros:
    .fill 16, 1, 0
.Lslashes:
    .fill 16, 1, '/'
.popsection
