// The shim's own memcpy and its kin, for memory.c to call.
.intel_syntax noprefix
#include "../../client-preload/src/arch/x86_64/memory.s"
.section .note.GNU-stack, "", @progbits
