// memcpy and its kin for the shim, hidden from the program. libc's use AVX registers, which the
// hook does not save, and a program may replace them with its own. These use nothing above SSE2.

.macro mayfly_routine name
.globl \name
.hidden \name
.type \name, @function
\name:
.endm

.pushsection .text.mayfly_memory_routines, "ax", @progbits
.p2align 4
mayfly_routine memcpy
mayfly_routine memmove
    .cfi_startproc
    mov rax, rdi
    cmp rdx, 16
    jb .Lmove_under_16
    mov rcx, rdi
    sub rcx, rsi
    cmp rcx, rdx
    jb .Lmove_backwards
    cmp rdx, 512
    jae .Lmove_long
    movups xmm1, [rsi + rdx - 16]
    sub rdx, 16
    xor ecx, ecx
.Lmove_forwards:
    movups xmm0, [rsi + rcx]
    movups [rdi + rcx], xmm0
    add rcx, 16
    cmp rcx, rdx
    jb .Lmove_forwards
    movups [rdi + rdx], xmm1
    ret
.Lmove_long:
    mov rcx, rdx
    rep movsb
    ret
.Lmove_backwards:
    movups xmm1, [rsi]
.Lmove_back_16:
    movups xmm0, [rsi + rdx - 16]
    movups [rdi + rdx - 16], xmm0
    sub rdx, 16
    cmp rdx, 16
    ja .Lmove_back_16
    movups [rdi], xmm1
    ret
.Lmove_under_16:
    cmp edx, 8
    jb .Lmove_under_8
    mov rcx, [rsi]
    mov rsi, [rsi + rdx - 8]
    mov [rdi], rcx
    mov [rdi + rdx - 8], rsi
    ret
.Lmove_under_8:
    cmp edx, 4
    jb .Lmove_under_4
    mov ecx, [rsi]
    mov esi, [rsi + rdx - 4]
    mov [rdi], ecx
    mov [rdi + rdx - 4], esi
    ret
.Lmove_under_4:
    test edx, edx
    jz .Lmove_done
    movzx ecx, byte ptr [rsi]
    movzx r8d, byte ptr [rsi + rdx - 1]
    mov r9d, edx
    shr r9d, 1
    movzx esi, byte ptr [rsi + r9]
    mov [rdi], cl
    mov [rdi + r9], sil
    mov [rdi + rdx - 1], r8b
.Lmove_done:
    ret
    .cfi_endproc

mayfly_routine memset
    .cfi_startproc
    mov r8, rdi
    lea rcx, [rdx - 16]
    cmp rcx, 512
    jae .Lset_string
    movzx esi, sil
    imul esi, esi, 0x01010101
    movd xmm0, esi
    pshufd xmm0, xmm0, 0
.Lset_16:
    movups [rdi + rcx], xmm0
    sub rcx, 16
    jg .Lset_16
    movups [rdi], xmm0
    mov rax, r8
    ret
.Lset_string:
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret
    .cfi_endproc

mayfly_routine memcmp
mayfly_routine bcmp
    .cfi_startproc
    xor ecx, ecx
.Lcompare_word:
    lea r8, [rcx + 8]
    cmp r8, rdx
    ja .Lcompare_byte
    mov rax, [rdi + rcx]
    cmp rax, [rsi + rcx]
    jne .Lcompare_byte
    mov rcx, r8
    jmp .Lcompare_word
.Lcompare_byte:
    xor eax, eax
    cmp rcx, rdx
    jae .Lcompare_done
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    jz .Lcompare_byte
.Lcompare_done:
    ret
    .cfi_endproc

// Reads aligned blocks, which never cross into a page that the string does not reach.
mayfly_routine strlen
    .cfi_startproc
    mov rax, rdi
    and rax, -16
    mov ecx, edi
    and ecx, 15
    pxor xmm1, xmm1
    movdqa xmm0, [rax]
    pcmpeqb xmm0, xmm1
    pmovmskb edx, xmm0
    shr edx, cl
    shl edx, cl
.Llength_block:
    test edx, edx
    jnz .Llength_done
    add rax, 16
    movdqa xmm0, [rax]
    pcmpeqb xmm0, xmm1
    pmovmskb edx, xmm0
    jmp .Llength_block
.Llength_done:
    bsf edx, edx
    add rax, rdx
    sub rax, rdi
    ret
    .cfi_endproc
.popsection
.purgem mayfly_routine
