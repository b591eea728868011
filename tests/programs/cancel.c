// cancel FILE FIFO: pthread_cancel, wherever it finds a thread. Built with -fexceptions, so that a
// cleanup runs only if the unwinder reaches its frame, as with a C++ destructor.
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "check.h"

static const char *file, *fifo;
static int silent[2], contender;
static struct flock everything = {.l_type = F_WRLCK};
static atomic_int started, cleaned;

static void block_in_read(void) { read(silent[0], &(char){0}, 1); }
static void block_in_poll(void) { poll(&(struct pollfd){silent[0], POLLIN}, 1, -1); }
static void block_in_open(void) { open(fifo, O_RDONLY); }
static void block_in_lock(void) { fcntl(contender, F_OFD_SETLKW, &everything); }
static void pass_through(void) { read(-1, NULL, 0); }
// It fails with ENOTDIR, so that a cancelled call leaves no descriptor behind.
static void use_the_mount(void) { open(file, O_RDONLY | O_DIRECTORY); }

static void clean_up(int *unused) { cleaned = 1; }

static void *repeat(void *work) {
    int guard __attribute__((cleanup(clean_up))) = 0;
    for (started = 1;;) ((void (*)(void))work)();
    return NULL;
}

static void cancel_during(void (*work)(void), int rounds) {
    for (int round = 0; round < rounds; round++) {
        pthread_t thread;
        void *result;
        started = cleaned = 0;
        CHECK(pthread_create(&thread, NULL, repeat, work) == 0);
        while (!started) sched_yield();
        // Some requests race with the way into the call, and some find the thread waiting.
        if (round % 4 == 0) usleep(200);
        CHECK(pthread_cancel(thread) == 0);
        CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
        CHECK(cleaned);
    }
}

int main(int argc, char **argv) {
    file = argv[1];
    CHECK(pipe(silent) == 0);
    cancel_during(block_in_read, 200);
    cancel_during(block_in_poll, 20);
    fifo = argv[2];
    CHECK(mkfifo(fifo, 0600) == 0);
    cancel_during(block_in_open, 20);
    CHECK(fcntl(open(file, O_RDWR), F_OFD_SETLK, &everything) == 0);
    CHECK((contender = open(file, O_RDWR)) >= 0);
    cancel_during(block_in_lock, 5);
    cancel_during(pass_through, 100);
    cancel_during(use_the_mount, 50);
    CHECK(reads_hello(file));
}
