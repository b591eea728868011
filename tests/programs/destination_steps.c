/* Preloaded into daemons, this asks a test before each step that changes one folder.
 *
 *   STEPS_FOLDER  the folder: absolute, with no symbolic link in its path
 *   STEPS_SOCKET  gets a connection for each step, and a line with the call and the path
 *
 * The test answers with a byte: an errno to fail with, or zero. The connection stays open until
 * the step has been taken.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Returns the connection, or -1 if the descriptor lies elsewhere. */
static int ask(const char *call, int descriptor, const char *name, unsigned char *answer) {
    const char *folder = getenv("STEPS_FOLDER");
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (!folder || readlink(link, path, sizeof path - 1) < 0 ||
        strncmp(path, folder, strlen(folder)) != 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, getenv("STEPS_SOCKET"), sizeof address.sun_path - 1);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(connection, (struct sockaddr *)&address, sizeof address) == 0) {
        dprintf(connection, "%s %s/%s\n", call, path + strlen(folder), name);
        read(connection, answer, 1);
    }
    return connection;
}

#define STEP(type, call, parameters, arguments, descriptor, name)                                  \
    type call parameters {                                                                         \
        unsigned char answer = 0;                                                                  \
        int connection = ask(#call, descriptor, name, &answer);                                    \
        type(*real) parameters = dlsym(RTLD_NEXT, #call);                                          \
        type result = answer ? -1 : real arguments;                                                \
        int error = answer ? answer : errno;                                                       \
        if (connection >= 0)                                                                       \
            close(connection);                                                                     \
        errno = error;                                                                             \
        return result;                                                                             \
    }

STEP(int, renameat, (int a, const char *b, int c, const char *d), (a, b, c, d), c, d)
STEP(int, renameat2, (int a, const char *b, int c, const char *d, unsigned e), (a, b, c, d, e), c, d)
STEP(int, unlinkat, (int a, const char *b, int c), (a, b, c), a, b)
STEP(int, mkdirat, (int a, const char *b, mode_t c), (a, b, c), a, b)
STEP(ssize_t, pwrite64, (int a, const void *b, size_t c, off64_t d), (a, b, c, d), a, "")
