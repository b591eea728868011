// Uses the mount in the ways that a shim finds hard. `shim_io CASE` runs in the working directory.
#include <libaio.h>
#include <liburing.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

enum { RECORD = 1000, RECORDS = 1500, THREADS = 8, PAGE = 4096 };
static int shared_file;

static void put_record(char letter) {
    char record[RECORD];
    memset(record, letter, sizeof record);
    CHECK(write(shared_file, record, sizeof record) == sizeof record);
}

static void *put_records(void *letter) {
    for (int count = 0; count < RECORDS; count++) put_record(*(char *)letter);
    return NULL;
}

static void put_from_handler(int signal) {
    int saved = errno;
    put_record('!');
    errno = saved;
}

// Threads, a raw clone and a signal handler all write whole records through one description.
static void writers(void) {
    static char letters[] = "abcdefghz";
    shared_file = open("records", O_WRONLY | O_CREAT, 0644);
    put_record('!');
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        put_records(&letters[THREADS]);
        _exit(0);
    }
    CHECK(signal(SIGALRM, put_from_handler) != SIG_ERR);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL) == 0);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], 0, put_records, &letters[i]));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void *take_records(void *total) {
    char record[RECORD];
    while (read(shared_file, record, sizeof record) == sizeof record) *(long *)total += record[0];
    return NULL;
}

// Threads that share a description get each record once. Prints the sum of their first bytes.
static void readers(void) {
    shared_file = open("records", O_RDONLY);
    pthread_t threads[THREADS];
    long totals[THREADS] = {0}, sum = 0;
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], 0, take_records, &totals[i]));
    for (int i = 0; i < THREADS; i++) {
        CHECK(!pthread_join(threads[i], NULL));
        sum += totals[i];
    }
    printf("%ld\n", sum);
}

static void *open_fifo(void *path) {
    open(path, O_RDONLY);
    return NULL;
}

static void *wait_for_lock(void *path) {
    fcntl(open(path, O_RDWR), F_OFD_SETLKW, &(struct flock){.l_type = F_WRLCK});
    return NULL;
}

static void *write_for_ever(void *path) {
    for (;;) pwrite(shared_file, "x", 1, 0);
    return NULL;
}

static void cancel(void *(*wait)(void *), char *path, int after_us) {
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, wait, path));
    usleep(after_us);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

// Threads are cancelled in the shim's waits, and more of them than there are slots leak none.
static void cancellation(void) {
    CHECK(mkfifo("fifo", 0600) == 0 && mkfifo(getenv("OUTSIDE"), 0600) == 0);
    cancel(open_fifo, "fifo", 50000);
    cancel(open_fifo, getenv("OUTSIDE"), 50000);
    shared_file = open("held", O_RDWR | O_CREAT, 0644);
    CHECK(fcntl(shared_file, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0);
    cancel(wait_for_lock, "held", 50000);
    for (int round = 0; round < 100; round++) cancel(write_for_ever, NULL, 200);
    CHECK(close(shared_file) == 0);
}

static long finish_aio(io_context_t context, struct iocb *request) {
    struct io_event event;
    struct iocb before = *request;
    CHECK(io_submit(context, 1, &request) == 1 && io_getevents(context, 1, 1, &event, NULL) == 1);
    CHECK(event.obj == request && memcmp(&before, request, sizeof before) == 0);
    return event.res;
}

// This and the next copy "from" to "to".
static void aio(void) {
    static char piece[1 << 16];
    int from = open("from", O_RDONLY | O_DIRECT), to = open("to", O_WRONLY | O_CREAT, 0644);
    io_context_t context = 0;
    struct iocb request;
    CHECK(io_setup(4, &context) == 0);
    for (long offset = 0, length = 1; length > 0; offset += length) {
        io_prep_pread(&request, from, piece, sizeof piece, offset);
        CHECK((length = finish_aio(context, &request)) >= 0);
        io_prep_pwrite(&request, to, piece, length, offset);
        CHECK(finish_aio(context, &request) == length);
    }
    io_prep_fsync(&request, to);
    CHECK(finish_aio(context, &request) == 0);
}

static long finish_ring(struct io_uring *ring) {
    struct io_uring_cqe *completion;
    CHECK(io_uring_submit(ring) == 1 && io_uring_wait_cqe(ring, &completion) == 0);
    long result = completion->res;
    io_uring_cqe_seen(ring, completion);
    return result;
}

static void ring(void) {
    static char piece[1 << 16];
    struct io_uring ring;
    int from = open("from", O_RDONLY);
    int refusal = -io_uring_queue_init(4, &ring, 0);
    // Some kernels and containers have no rings.
    if (refusal == ENOSYS || refusal == EPERM) return aio();
    CHECK(refusal == 0);
    int to = open("to", O_WRONLY | O_CREAT, 0644);
    for (long offset = 0, length = 1; length > 0; offset += length) {
        io_uring_prep_read(io_uring_get_sqe(&ring), from, piece, sizeof piece, offset);
        CHECK((length = finish_ring(&ring)) >= 0);
        io_uring_prep_write(io_uring_get_sqe(&ring), to, piece, length, offset);
        CHECK(finish_ring(&ring) == length);
    }
    CHECK(close(to) == 0);

    // The shim does not see this close, and must not take the next descriptor for the old one.
    int ends[2];
    io_uring_prep_close(io_uring_get_sqe(&ring), from);
    CHECK(finish_ring(&ring) == 0 && pipe(ends) == 0 && ends[0] == from);
    CHECK(write(ends[1], "pipe", 4) == 4 && read(ends[0], piece, sizeof piece) == 4);
}

// So does this, through mappings that start small and read-only.
static void remap(void) {
    struct stat status;
    int from = open("from", O_RDONLY), to = open("to", O_RDWR | O_CREAT, 0644);
    CHECK(fstat(from, &status) == 0 && ftruncate(to, status.st_size) == 0);
    char *source = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, from, 0);
    char *copy = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, to, 0);
    CHECK(close(from) == 0 && close(to) == 0);
    CHECK(mprotect(copy, PAGE, PROT_READ | PROT_WRITE) == 0);
    CHECK((source = mremap(source, PAGE, status.st_size, MREMAP_MAYMOVE)) != MAP_FAILED);
    CHECK((copy = mremap(copy, PAGE, status.st_size, MREMAP_MAYMOVE)) != MAP_FAILED);
    memcpy(copy, source, status.st_size);
}

// And this, through a pipe that only this thread empties.
static void pipe_through(void) {
    int from = open("from", O_RDONLY), to = open("to", O_WRONLY | O_CREAT, 0644), ends[2];
    CHECK(pipe(ends) == 0);
    for (long length; (length = splice(from, NULL, ends[1], NULL, 1 << 20, 0)) != 0;)
        CHECK(length > 0 && splice(ends[0], NULL, to, NULL, 1 << 20, 0) == length);
}

int main(int count, char **words) {
    struct { const char *name; void (*run)(void); } cases[] = {
        {"writers", writers}, {"readers", readers}, {"cancellation", cancellation}, {"aio", aio},
        {"ring", ring}, {"remap", remap}, {"splice", pipe_through},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count == 2 && strcmp(words[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}
