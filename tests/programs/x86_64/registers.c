// The kernel changes only rax, rcx and r11. So must a patched call, whether it is answered, passed
// through after a look or by a shortcut, or of no interest.
#include <sys/stat.h>

#include "check.h"

struct state {
    unsigned char vectors[32][64];
    unsigned long general[12], red_zone[16], flags, result;
};

// Loads `before`, makes the call, and stores `after`. `general` starts with its arguments.
typedef void probe(struct state *before, struct state *after, long number);
probe probe_xmm, probe_ymm, probe_zmm;
__asm__(
    ".intel_syntax noprefix\n"
    ".macro each_general operation\n"
    "  .set slot, 2048\n"
    "  .irp r, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15\n"
    "    \\operation \\r\n"
    "    .set slot, slot + 8\n"
    "  .endr\n"
    ".endm\n"
    ".macro load r\n  mov \\r, [r11 + slot]\n.endm\n"
    ".macro store r\n  mov [r11 + slot], \\r\n.endm\n"
    ".macro probe kind, move, numbers:vararg\n"
    "probe_\\kind:\n"
    "  .cfi_startproc\n"
    "  .irp r, rbx, rbp, r12, r13, r14, r15, rsi\n  push \\r\n  .endr\n"
    "  mov r11, rdi\n  mov rax, rdx\n"
    "  .irp n, \\numbers\n  \\move \\kind\\n, [r11 + 64 * \\n]\n  .endr\n"
    "  push [r11 + 2272]\n  popfq\n"
    "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    "    mov rcx, [r11 + 2144 + 8 * \\n]\n  mov [rsp - 128 + 8 * \\n], rcx\n"
    "  .endr\n"
    "  each_general load\n"
    "  syscall\n"
    "  mov r11, [rsp]\n"
    "  each_general store\n"
    "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    "    mov rcx, [rsp - 128 + 8 * \\n]\n  mov [r11 + 2144 + 8 * \\n], rcx\n"
    "  .endr\n"
    "  pushfq\n  pop [r11 + 2272]\n  cld\n  mov [r11 + 2280], rax\n"
    "  .irp n, \\numbers\n  \\move [r11 + 64 * \\n], \\kind\\n\n  .endr\n"
    "  .irp r, rsi, r15, r14, r13, r12, rbp, rbx\n  pop \\r\n  .endr\n"
    "  ret\n"
    "  .cfi_endproc\n"
    ".endm\n"
    "probe xmm, movups, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    "probe ymm, vmovups, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    "probe zmm, vmovups, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
    "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".att_syntax\n");

// `request` has the call's number and arguments.
static void try(probe *call, int vectors, int vector_bytes, const long request[5]) {
    // Carry, parity, adjust, zero, sign, direction and overflow: in every combination.
    const unsigned long always = 0x202, changeable = 0xcd5;
    for (unsigned long set = 0; set <= changeable; set++) {
        if (set & ~changeable) continue;
        struct state before, after;
        for (size_t at = 0; at < sizeof before; at++) ((unsigned char *)&before)[at] = rand();
        memcpy(before.general, request + 1, 4 * sizeof *request);
        before.flags = always | set;
        call(&before, &after, request[0]);
        CHECK(after.result == 0);
        CHECK(after.flags == before.flags);
        CHECK(memcmp(after.general, before.general, sizeof before.general) == 0);
        CHECK(memcmp(after.red_zone, before.red_zone, sizeof before.red_zone) == 0);
        for (int n = 0; n < vectors; n++)
            CHECK(memcmp(after.vectors[n], before.vectors[n], vector_bytes) == 0);
    }
}

static void try_each_route(probe *call, int vectors, int vector_bytes, const char *file) {
    static struct stat status;
    static const char name[32] __attribute__((aligned(32))) = "usr", path[32] = "usr/bin";
    int folder = open("/", O_DIRECTORY);
    const long requests[][5] = {
        {SYS_access, (long)file, F_OK},
        {SYS_access, (long)"/", F_OK},
        {SYS_lseek, folder, 0, SEEK_SET},
        {SYS_newfstatat, folder, (long)name, (long)&status, AT_SYMLINK_NOFOLLOW},
        {SYS_newfstatat, folder, (long)path, (long)&status, AT_SYMLINK_NOFOLLOW},
        {SYS_sched_yield},
        {SYS_munlockall},
    };
    for (size_t n = 0; n < sizeof requests / sizeof *requests; n++)
        try(call, vectors, vector_bytes, requests[n]);
}

int main(int argc, char **argv) {
    // The widest first: the first call on the mount also attaches, which runs the most code.
    if (__builtin_cpu_supports("avx512f")) try_each_route(probe_zmm, 32, 64, argv[1]);
    if (__builtin_cpu_supports("avx")) try_each_route(probe_ymm, 16, 32, argv[1]);
    try_each_route(probe_xmm, 16, 16, argv[1]);
}
