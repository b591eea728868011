// Every way to start a thread or a process, while other threads keep calling.
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "check.h"

static const char *file;
static atomic_int stop;

static void *keep_reading(void *unused) {
    do {
        CHECK(reads_hello(file));
        free(malloc(1 << 20));
    } while (!stop);
    return NULL;
}

static void succeeds(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static int cloned(void *unused) { return !reads_hello(file); }

static void start_children(char **again) {
    pid_t child = fork();
    if (child == 0) _exit(!reads_hello(file));
    succeeds(child);

    child = vfork();
    if (child == 0) _exit(access(file, F_OK) || execv(again[0], again));
    succeeds(child);

    CHECK(posix_spawn(&child, again[0], NULL, NULL, again, environ) == 0);
    succeeds(child);

    static char stack[1 << 16] __attribute__((aligned(16)));
    succeeds(clone(cloned, stack + sizeof stack, SIGCHLD, NULL));

    // Through libc's generic wrapper, whose site is patched for all numbers.
    child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) _exit(access(file, F_OK));
    succeeds(child);
}

int main(int argc, char **argv) {
    file = argv[1];
    if (argc > 2) return !reads_hello(file);

    pthread_t threads[3];
    for (int n = 0; n < 3; n++) CHECK(pthread_create(&threads[n], NULL, keep_reading, NULL) == 0);
    for (int round = 0; round < 5; round++) start_children((char *[]){argv[0], argv[1], "child", 0});
    stop = 1;
    for (int n = 0; n < 3; n++) CHECK(pthread_join(threads[n], NULL) == 0);
}
