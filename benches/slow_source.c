/* Preloaded, this makes one folder behave like a busy parallel file system, and can log its use.
 *
 *   SLOW_SOURCE               the folder: absolute, with no symbolic link in its path
 *   SLOW_SOURCE_MICROSECONDS  what each operation waits
 *   SLOW_SOURCE_LOG           gets a line for each: process, operation, bytes, path
 *
 * An operation is what would go to a server: an open, a stat by name, a read, or a page of a
 * listing. Operations do not wait for each other.
 */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NAMES_PER_PAGE 512

#define REAL(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *real;                                                             \
        real ? real : (real = dlsym(RTLD_NEXT, #name));                                            \
    })

static const char *source;
static long microseconds;
static const char *log_path;

__attribute__((constructor)) static void configure(void) {
    const char *delay = getenv("SLOW_SOURCE_MICROSECONDS");
    microseconds = delay ? atol(delay) : 0;
    log_path = getenv("SLOW_SOURCE_LOG");
    source = getenv("SLOW_SOURCE");
}

static void charge(const char *operation, int descriptor, const char *name, long bytes) {
    char link[32], folder[PATH_MAX] = "";
    int saved_errno = errno;
    if (!source)
        return;
    if (name[0] != '/' && descriptor != AT_FDCWD) {
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        syscall(SYS_readlinkat, AT_FDCWD, link, folder, sizeof folder - 1);
    }
    if (strncmp(*folder ? folder : name, source, strlen(source)) == 0) {
        if (log_path) {
            int log = syscall(SYS_openat, AT_FDCWD, log_path, O_WRONLY | O_APPEND | O_CREAT, 0666);
            dprintf(log, "%d %s %ld %s%s%s\n", getpid(), operation, bytes, folder,
                    *folder && *name ? "/" : "", name);
            close(log);
        }
        if (microseconds)
            usleep(microseconds);
    }
    errno = saved_errno;
}

#define OPEN(function, descriptor, parameters, ...)                                                \
    int function parameters {                                                                      \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        int has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;                      \
        mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                                         \
        va_end(rest);                                                                              \
        charge("open", descriptor, path, 0);                                                       \
        return REAL(function)(__VA_ARGS__, flags, mode);                                           \
    }
OPEN(open, AT_FDCWD, (const char *path, int flags, ...), path)
OPEN(open64, AT_FDCWD, (const char *path, int flags, ...), path)
OPEN(openat, at, (int at, const char *path, int flags, ...), at, path)
OPEN(openat64, at, (int at, const char *path, int flags, ...), at, path)

#define STAT(function, descriptor, parameters, ...)                                                \
    int function parameters {                                                                      \
        int result = REAL(function)(__VA_ARGS__);                                                  \
        /* Rust probes statx with a null path. */                                                  \
        if ((result == 0 || errno != EFAULT) && *path)                                             \
            charge("stat", descriptor, path, 0);                                                   \
        return result;                                                                             \
    }
STAT(stat, AT_FDCWD, (const char *path, struct stat *to), path, to)
STAT(stat64, AT_FDCWD, (const char *path, struct stat64 *to), path, to)
STAT(lstat, AT_FDCWD, (const char *path, struct stat *to), path, to)
STAT(lstat64, AT_FDCWD, (const char *path, struct stat64 *to), path, to)
STAT(fstatat, at, (int at, const char *path, struct stat *to, int how), at, path, to, how)
STAT(fstatat64, at, (int at, const char *path, struct stat64 *to, int how), at, path, to, how)
STAT(statx, at, (int at, const char *path, int how, unsigned mask, struct statx *to), at, path, how,
     mask, to)

/* A client knows a file's size, so the read that only finds the end is free. */
#define READ(function, parameters, ...)                                                            \
    ssize_t function parameters {                                                                  \
        ssize_t bytes = REAL(function)(from, __VA_ARGS__);                                         \
        if (bytes > 0)                                                                             \
            charge("read", from, "", bytes);                                                       \
        return bytes;                                                                              \
    }
READ(read, (int from, void *to, size_t count), to, count)
READ(pread, (int from, void *to, size_t count, off_t offset), to, count, offset)
READ(pread64, (int from, void *to, size_t count, off64_t offset), to, count, offset)
READ(copy_file_range, (int from, off64_t *in, int to, off64_t *out, size_t count, unsigned how), in,
     to, out, count, how)

#define LIST(function, entry)                                                                      \
    struct entry *function(DIR *folder) {                                                          \
        static __thread unsigned names;                                                            \
        struct entry *found = REAL(function)(folder);                                              \
        if (!found || ++names % NAMES_PER_PAGE == 0)                                               \
            charge("list", dirfd(folder), "", 0);                                                  \
        return found;                                                                              \
    }
LIST(readdir, dirent)
LIST(readdir64, dirent64)
