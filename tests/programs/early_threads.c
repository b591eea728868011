// A library whose constructor starts threads that never stop calling. On glibc 2.28 it runs before
// the shim's, so libc is patched under their feet.
#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

static int ends[2];
static atomic_long rounds;

static void *keep_calling(void *unused) {
    for (char byte;; rounds++) {
        int file = open("/dev/zero", O_RDONLY);
        CHECK(read(file, &byte, 1) == 1 && lseek(file, 0, SEEK_SET) == 0 && close(file) == 0);
        CHECK(syscall(SYS_getppid) > 0);
    }
    return NULL;
}

static void *wait_in_read(void *unused) {
    CHECK(read(ends[0], &(char){0}, 1) == 1);
    return NULL;
}

static pthread_t waiter;

__attribute__((constructor)) static void start(void) {
    pthread_t caller;
    CHECK(pipe(ends) == 0 && pthread_create(&waiter, NULL, wait_in_read, NULL) == 0);
    CHECK(pthread_create(&caller, NULL, keep_calling, NULL) == 0);
    while (rounds < 10) usleep(100);
}

__attribute__((destructor)) static void finish(void) {
    CHECK(write(ends[1], "", 1) == 1 && pthread_join(waiter, NULL) == 0);
    for (long enough = rounds + 10; rounds < enough;) usleep(100);
}
