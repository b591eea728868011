// Handlers that interrupt patched calls anywhere, make calls themselves, and unwind the stack.
#include <execinfo.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>

#include "check.h"

#ifndef AT_MINSIGSTKSZ
#define AT_MINSIGSTKSZ 51
#endif

static const char *file;
static volatile sig_atomic_t handled;
static void *volatile outer_frame;

static void on(int number, void (*handler)(int), int flags) {
    CHECK(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, 0) == 0);
}

static void tick_every(long microseconds) {
    struct timeval interval = {.tv_usec = microseconds};
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL) == 0);
}

static void count(int number) { handled++; }

static void blocking_call_is_interrupted(void) {
    int ends[2];
    char byte;
    CHECK(pipe(ends) == 0);
    on(SIGALRM, count, 0);
    tick_every(1000);
    CHECK(read(ends[0], &byte, 1) == -1 && errno == EINTR);
    tick_every(0);
}

// As a profiler does. Wherever the signal lands, the trace has to get back to main.
static void trace(int number) {
    void *frames[64];
    int depth = backtrace(frames, 64);
    while (depth > 0 && frames[depth - 1] != outer_frame) depth--;
    CHECK(depth > 0);
    handled++;
}

static __attribute__((noinline)) void backtraces_cross_the_hook(void) {
    void *first[1];
    backtrace(first, 1);  // Loads the unwinder, which a handler must not.
    outer_frame = __builtin_return_address(0);
    on(SIGALRM, trace, SA_RESTART);
    int folder = open("/", O_DIRECTORY);
    tick_every(100);
    for (handled = 0; handled < 2000;) {
        CHECK(close(-1) == -1);
        CHECK(read(-1, NULL, 0) == -1);
        CHECK(fstatat(folder, "usr", &(struct stat){0}, AT_SYMLINK_NOFOLLOW) == 0);
        CHECK(syscall(SYS_getppid) > 0);
    }
    tick_every(0);
}

static void read_file(int number) {
    int saved = errno;
    CHECK(reads_hello(file));
    errno = saved;
    tick_every(++handled < 200 ? 300 : 0);
}

static void handlers_use_the_mount(void) {
    handled = 0;
    on(SIGALRM, read_file, SA_RESTART);
    tick_every(300);
    while (handled < 200) CHECK(reads_hello(file));
}

static void log_elsewhere(int number) {
    int log = open("/dev/null", O_WRONLY);
    handled = write(log, "crashed\n", 8) == 8 && close(log) == 0;
}

// What a crash handler does, with 2 KiB beyond the kernel's frame and a guard page below.
static void small_stack_is_enough(void) {
    size_t frame = getauxval(AT_MINSIGSTKSZ), size = (frame ? frame : 4096) + 2048;
    size_t page = getpagesize();
    char *guard = mmap(0, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(guard, page, PROT_NONE) == 0);
    CHECK(sigaltstack(&(stack_t){.ss_sp = guard + page, .ss_size = size}, NULL) == 0);
    on(SIGUSR1, log_elsewhere, SA_ONSTACK);
    CHECK(raise(SIGUSR1) == 0 && handled == 1);
}

int main(int argc, char **argv) {
    file = argv[1];
    blocking_call_is_interrupted();
    backtraces_cross_the_hook();
    handlers_use_the_mount();
    small_stack_is_enough();
}
