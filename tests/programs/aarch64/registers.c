// The kernel changes only x0. So must a patched call, whether it is answered, passed through after
// a look, or of no interest.
#include <sys/stat.h>

#include "check.h"

struct state {
    unsigned long general[32], flags, status;
    unsigned char vectors[32][16];
};

// Loads `before`, makes the call, and stores `after`.
void probe(struct state *before, struct state *after);
__asm__(
    ".macro each operation, kind, base, start, bytes, numbers:vararg\n"
    "  .irp n, \\numbers\n  \\operation \\kind\\n, [\\base, #\\start + \\bytes * \\n]\n  .endr\n"
    ".endm\n"
    ".macro all operation, base\n"
    "  each \\operation, x, \\base, 0, 8, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,"
    "21,22,23,24,25,26,27,28,29\n"
    "  each \\operation, q, \\base, 272, 16, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,"
    "21,22,23,24,25,26,27,28,29,30,31\n"
    ".endm\n"
    "probe:\n"
    "  .cfi_startproc\n"
    "  sub sp, sp, #800\n  all str, sp\n  str x30, [sp, #240]\n"
    "  ldp x9, x10, [x0, #256]\n  msr nzcv, x9\n  msr fpsr, x10\n"
    "  mov x30, x0\n  all ldr, x30\n  ldr x30, [x30, #240]\n"
    "  svc 0\n"
    "  str x30, [sp, #248]\n  ldr x30, [sp, #8]\n  all str, x30\n"
    "  mrs x9, nzcv\n  mrs x10, fpsr\n  stp x9, x10, [x30, #256]\n"
    "  ldr x9, [sp, #248]\n  str x9, [x30, #240]\n"
    "  all ldr, sp\n  ldr x30, [sp, #240]\n  add sp, sp, #800\n"
    "  ret\n"
    "  .cfi_endproc\n");

// `request` has the call's number and arguments.
static void try(const long request[5]) {
    for (unsigned long flags = 0; flags < 16; flags++) {
        struct state before, after;
        for (size_t at = 0; at < sizeof before; at++) ((unsigned char *)&before)[at] = rand();
        memcpy(before.general, request + 1, 4 * sizeof *request);
        before.general[8] = request[0];
        before.flags = flags << 28;
        before.status = flags;
        probe(&before, &after);
        CHECK(after.general[0] == 0);
        CHECK(after.flags == before.flags && after.status == before.status);
        CHECK(memcmp(after.general + 1, before.general + 1, 30 * sizeof(long)) == 0);
        CHECK(memcmp(after.vectors, before.vectors, sizeof before.vectors) == 0);
    }
}

int main(int argc, char **argv) {
    static struct stat status;
    int folder = open("/", O_DIRECTORY);
    const long requests[][5] = {
        {SYS_faccessat, AT_FDCWD, (long)argv[1], F_OK},
        {SYS_faccessat, AT_FDCWD, (long)"/", F_OK},
        {SYS_lseek, folder, 0, SEEK_SET},
        {SYS_newfstatat, folder, (long)"usr/bin", (long)&status, AT_SYMLINK_NOFOLLOW},
        {SYS_sched_yield},
    };
    for (size_t n = 0; n < sizeof requests / sizeof *requests; n++) try(requests[n]);
}
