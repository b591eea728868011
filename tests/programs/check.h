// What the patcher's test programs share. Each is given the path of a file on the mount, which the
// kernel cannot see: a call that finds the file has been through the shim.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            dprintf(2, "%s, line %d: %s (errno %d)\n", __func__, __LINE__, #condition, errno); \
            _exit(1);                                                                     \
        }                                                                                 \
    } while (0)

// Whether the file says "hello". Safe in a signal handler and in a vfork child.
static inline int reads_hello(const char *path) {
    char text[8];
    int file = open(path, O_RDONLY);
    int matches = read(file, text, sizeof text) == 5 && memcmp(text, "hello", 5) == 0;
    return close(file) == 0 && matches;
}

// access(path, F_OK) without libc, as rustix makes its calls.
static inline long inline_access(const char *path) {
#ifdef __aarch64__
    register long result __asm__("x0") = AT_FDCWD, number __asm__("x8") = SYS_faccessat;
    register long name __asm__("x1") = (long)path, mode __asm__("x2") = F_OK;
    __asm__ volatile("svc 0" : "+r"(result) : "r"(number), "r"(name), "r"(mode) : "memory");
#else
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(SYS_access), "D"(path), "S"(F_OK)
                     : "rcx", "r11", "memory");
#endif
    return result;
}
