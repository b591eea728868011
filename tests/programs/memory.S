// The shim's own memcpy and its kin, for memory.c to call.
#ifdef __aarch64__
#include "../../client-preload/src/arch/aarch64/memory.s"
#else
.intel_syntax noprefix
#include "../../client-preload/src/arch/x86_64/memory.s"
#endif
.section .note.GNU-stack, "", @progbits
