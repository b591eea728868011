// The shim's own memcpy and its kin, for memory.c to call.
.intel_syntax noprefix
#include "../../client-preload/src/memory_x86_64.s"
.section .note.GNU-stack, "", @progbits
