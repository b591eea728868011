// `svc` instructions in awkward places. Each function is long f(AT_FDCWD, path, F_OK, way) and
// returns the result of faccessat; `way` is 0 or 1 and picks the route to the call.
#include <sys/syscall.h>

.macro function name
.globl \name
.type \name, @function
\name:
    .cfi_startproc
.endm

.macro end
    ret
    .cfi_endproc
.endm

.text
function constant_number
    mov x8, #SYS_faccessat
    svc 0
end

// The number that comes last in the text is of no interest.
function number_depends_on_the_route
    mov w8, #SYS_faccessat
    tbz x3, #7, 0f
    mov w8, #SYS_getpid
0:  svc 0
end

function number_is_changed
    mov x8, #SYS_getpid
    sub x8, x8, #SYS_getpid - SYS_faccessat
    svc 0
end

function number_is_loaded_second
    mov x9, #SYS_faccessat
    stp xzr, x9, [sp, #-16]!
    mov x8, #SYS_getpid
    ldp x9, x8, [sp], #16
    svc 0
end

function jump_table
    mov x8, #SYS_faccessat
    adr x9, 0f
    br x9
    mov x8, #SYS_getpid
0:  svc 0
end

function signed_return_address
    hint #25                                // paciasp
    mov x8, #SYS_faccessat
    svc 0
    hint #29                                // autiasp
end

// It fails if its constant, which has the bits of `svc 0`, has changed.
function data_in_text
    mov x8, #SYS_faccessat
    svc 0
    ldr x9, 0f
    mov w10, #0xd4000000
    eor x9, x10, x9, lsr #32
    cmp x9, #1
    csinv x0, x0, xzr, eq
    ret
    .p2align 3
0:  .word 0, 0xd4000001
end

.section .note.GNU-stack, "", @progbits
