// memcpy and its kin for the shim, hidden from the program, which may replace libc's with its own.

.macro mayfly_routine name
.globl \name
.hidden \name
.type \name, @function
\name:
.endm

.pushsection .text.mayfly_memory_routines, "ax", @progbits
.p2align 4
// Each step loads before it stores, so it may overlap itself.
mayfly_routine memcpy
mayfly_routine memmove
    .cfi_startproc
    sub x3, x0, x1
    cmp x3, x2
    b.lo .Lmove_backwards
    mov x3, x0
    b 1f
0:  ldp q0, q1, [x1], #32
    ldp q2, q3, [x1], #32
    stp q0, q1, [x3], #32
    stp q2, q3, [x3], #32
1:  subs x2, x2, #64
    b.hs 0b
    add x2, x2, #64
    b 1f
0:  ldr x4, [x1], #8
    str x4, [x3], #8
1:  subs x2, x2, #8
    b.hs 0b
    adds x2, x2, #8
    b 1f
0:  ldrb w4, [x1], #1
    strb w4, [x3], #1
    subs x2, x2, #1
1:  b.ne 0b
    ret
.Lmove_backwards:
    b 1f
0:  sub x2, x2, #16
    ldr q0, [x1, x2]
    str q0, [x0, x2]
1:  cmp x2, #16
    b.hs 0b
    b 1f
0:  sub x2, x2, #1
    ldrb w4, [x1, x2]
    strb w4, [x0, x2]
1:  cbnz x2, 0b
    ret
    .cfi_endproc

mayfly_routine memset
    .cfi_startproc
    dup v0.16b, w1
    b 1f
0:  sub x2, x2, #16
    str q0, [x0, x2]
1:  cmp x2, #16
    b.hs 0b
    b 1f
0:  sub x2, x2, #1
    strb w1, [x0, x2]
1:  cbnz x2, 0b
    ret
    .cfi_endproc

mayfly_routine memcmp
mayfly_routine bcmp
    .cfi_startproc
    mov x3, x0
    mov w0, #0
0:  cbz x2, 1f
    ldrb w0, [x3], #1
    ldrb w4, [x1], #1
    sub x2, x2, #1
    subs w0, w0, w4
    b.eq 0b
1:  ret
    .cfi_endproc

mayfly_routine strlen
    .cfi_startproc
    add x1, x0, #1
0:  ldrb w2, [x0], #1
    cbnz w2, 0b
    sub x0, x0, x1
    ret
    .cfi_endproc
.popsection
