// Uses the mount through an io_uring. `rings CASE SETUP` runs in the working directory.
#include <liburing.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "check.h"

#define PIECE (1 << 16)

static struct io_uring ring;
static char piece[PIECE];
static long results[4];

// Queues a request, whose result goes to `results[place]`.
#define QUEUE(place, sqe_flags, operation, ...)             \
    do {                                                    \
        struct io_uring_sqe *sqe = io_uring_get_sqe(&ring); \
        io_uring_prep_##operation(sqe, __VA_ARGS__);        \
        sqe->flags = sqe_flags;                             \
        sqe->user_data = place;                             \
    } while (0)

#define RUN(operation, ...) ({ QUEUE(0, 0, operation, __VA_ARGS__); finish(1); })

static long finish(int count) {
    CHECK(io_uring_submit_and_wait(&ring, count) == count);
    for (struct io_uring_cqe *completion; count-- > 0; io_uring_cqe_seen(&ring, completion)) {
        CHECK(io_uring_wait_cqe(&ring, &completion) == 0);
        results[completion->user_data] = completion->res;
    }
    return results[0];
}

// Works on a pipe while "large" and "log" are open, and uses those without the ring.
static void idle(void) {
    int large = open("large", O_RDONLY), log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0644);
    int ends[2];
    CHECK(large >= 0 && log >= 0 && pipe(ends) == 0);
    CHECK(RUN(write, ends[1], "pipe", 4, -1) == 4 && RUN(read, ends[0], piece, 9, -1) == 4);
    CHECK(read(large, piece, 1) == 1 && write(log, piece, 1) == 1);
    CHECK(write(1, "ready\n", 6) == 6 && read(0, piece, 1) == 0);
}

// Reads all of "large", and appends its first byte to "log".
static void stream(void) {
    int large = open("large", O_RDONLY), log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0644);
    long offset = 0;
    for (long length; (length = RUN(read, large, piece, PIECE, offset)) != 0; offset += length)
        CHECK(length > 0 && piece[0] == 'x' && piece[length - 1] == 'x');
    CHECK(offset == lseek(large, 0, SEEK_END) && RUN(write, log, piece, 1, 0) == 1);
    CHECK(write(1, "ready\n", 6) == 6 && read(0, piece, 1) == 0);
}

// This and the next two copy "from" to "to". The last read is short, which cancels its write.
static void linked(void) {
    int from = open("from", O_RDONLY), to = open("to", O_WRONLY | O_CREAT, 0644);
    long offset = 0;
    for (;; offset += PIECE) {
        QUEUE(0, IOSQE_IO_LINK, read, from, piece, PIECE, offset);
        QUEUE(1, 0, write, to, piece, PIECE, offset);
        if (finish(2) < PIECE) break;
        CHECK(results[1] == PIECE);
    }
    CHECK(results[0] > 0 && results[1] < 0 && lseek(to, 0, SEEK_END) == offset);
    struct iovec rest = {piece, results[0]};
    CHECK(RUN(writev, to, &rest, 1, offset) == (long)rest.iov_len && RUN(fsync, to, 0) == 0);
}

static void mixed(void) {
    int from = open("from", O_RDONLY), to = open("to", O_WRONLY | O_CREAT, 0644), ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    long size = lseek(from, 0, SEEK_END);
    for (long offset = 0; offset < size; offset += PIECE) {
        long length = size - offset < PIECE ? size - offset : PIECE;
        QUEUE(0, IOSQE_IO_LINK, read, from, piece, length, offset);
        QUEUE(1, IOSQE_IO_LINK, send, ends[0], piece, length, 0);
        QUEUE(2, IOSQE_IO_LINK, recv, ends[1], piece, length, MSG_WAITALL);
        QUEUE(3, 0, write, to, piece, length, offset);
        CHECK(finish(4) == length && results[3] == length);
    }
}

static void registered(void) {
    int files[] = {open("from", O_RDONLY), open("to", O_WRONLY | O_CREAT, 0644)};
    CHECK(io_uring_register_files(&ring, files, 2) == 0);
    for (long offset = 0, length = 1; length > 0; offset += length) {
        QUEUE(0, IOSQE_FIXED_FILE, read, 0, piece, PIECE, offset);
        CHECK((length = finish(1)) >= 0);
        QUEUE(0, IOSQE_FIXED_FILE, write, 1, piece, length, offset);
        CHECK(finish(1) == length);
    }
}

// Leaves "folder/final", which says "hello".
static void paths(void) {
    struct statx status;
    CHECK(RUN(mkdirat, AT_FDCWD, "folder", 0755) == 0);
    CHECK(RUN(openat, AT_FDCWD, "folder/missing", O_RDONLY, 0) == -ENOENT);
    int file = RUN(openat, AT_FDCWD, "folder/draft", O_WRONLY | O_CREAT, 0644);
    CHECK(file >= 0 && RUN(write, file, "hello", 5, -1) == 5 && RUN(read, file, piece, 1, 0) == -EBADF);
    CHECK(RUN(statx, file, "", AT_EMPTY_PATH, STATX_SIZE, &status) == 0 && status.stx_size == 5);
    CHECK(RUN(close, file) == 0 && fcntl(file, F_GETFD) == -1);
    CHECK(RUN(renameat, AT_FDCWD, "folder/draft", AT_FDCWD, "folder/final", 0) == 0);
    CHECK(RUN(unlinkat, AT_FDCWD, "folder/draft", 0) == -ENOENT && reads_hello("folder/final"));
}

// A chain that the kernel has to run, on a file that does not fit on the node.
static void too_large(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    QUEUE(0, IOSQE_IO_LINK, read, open("large", O_RDONLY), piece, 1, 0);
    QUEUE(1, 0, write, ends[1], piece, 1, -1);
    CHECK(finish(2) < 0 && results[1] == -ECANCELED);
}

// A library that probes for features closes its ring unmapped. The next file gets its number.
static void probe(void) {
    struct io_uring_params parameters = {.flags = IORING_SETUP_SQPOLL};
    static const char zeros[4096];
    int probed = syscall(SYS_io_uring_setup, 4, &parameters);
    CHECK(probed >= 0 && close(probed) == 0);
    CHECK(memfd_create("zeros", 0) == probed && ftruncate(probed, sizeof zeros) == 0);
    char *mapped = mmap(0, sizeof zeros, PROT_READ | PROT_WRITE, MAP_SHARED, probed, 0);
    CHECK(mapped != MAP_FAILED && memcmp(mapped, zeros, sizeof zeros) == 0);
}

int main(int count, char **words) {
    struct { const char *name; void (*run)(void); } cases[] = {
        {"idle", idle}, {"stream", stream}, {"linked", linked}, {"mixed", mixed},
        {"registered", registered}, {"paths", paths}, {"too-large", too_large},
        {"probe", probe},
    };
    CHECK(count == 3);
    CHECK(io_uring_queue_init(4, &ring, strcmp(words[2], "polled") ? 0 : IORING_SETUP_SQPOLL) == 0);
    if (strcmp(words[2], "indexed") == 0) CHECK(io_uring_register_ring_fd(&ring) == 1);
    if (strcmp(words[2], "duplicated") == 0) ring.enter_ring_fd = dup(ring.ring_fd);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(words[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}
