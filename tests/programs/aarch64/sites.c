// Calls each function of sites.S by both routes, on the mount and off it.
#include "check.h"

#define SITES(X)                                                                  \
    X(constant_number) X(number_depends_on_the_route) X(number_is_changed)        \
    X(number_is_loaded_second) X(jump_table) X(signed_return_address) X(data_in_text)

typedef long site(long folder, const char *path, long mode, long way);
#define DECLARE(name) site name;
SITES(DECLARE)

static void try(const char *name, site *call, const char *file) {
    dprintf(1, "%s\n", name);
    for (int way = 0; way < 2; way++) {
        CHECK(call(AT_FDCWD, file, F_OK, way) == 0);
        CHECK(call(AT_FDCWD, "/", F_OK, way) == 0);
        CHECK(call(AT_FDCWD, "/no/such/file", F_OK, way) == -ENOENT);
    }
}

int main(int argc, char **argv) {
    CHECK(errno == 0);
#define TRY(name) try(#name, name, argv[1]);
    SITES(TRY)
    CHECK(inline_access(argv[1]) == 0);
    CHECK(syscall(SYS_faccessat, AT_FDCWD, argv[1], F_OK) == 0);
    CHECK(syscall(SYS_getpid) == getpid());
    CHECK(errno == 0);
    CHECK(syscall(100000) == -1 && errno == ENOSYS);
}
