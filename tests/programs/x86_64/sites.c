// Calls each function of sites.S by both routes, on the mount and off it.
#include "check.h"

#define SITES(X)                                                                     \
    X(constant_number) X(short_neighbours) X(rip_relative_before) X(rip_relative_after) \
    X(jump_to_the_syscall) X(number_depends_on_the_route) X(branches_are_moved)      \
    X(only_padding_is_free) X(jump_table) X(cold_part) X(stack_moves) X(data_in_text)

typedef long site(const char *path, long mode, long number, long way);
#define DECLARE(name) site name;
SITES(DECLARE)

static void try(const char *name, site *call, const char *file) {
    dprintf(1, "%s\n", name);
    for (int way = 0; way < 2; way++) {
        CHECK(call(file, F_OK, SYS_access, way) == 0);
        CHECK(call("/", F_OK, SYS_access, way) == 0);
        CHECK(call("/no/such/file", F_OK, SYS_access, way) == -ENOENT);
    }
}

int main(int argc, char **argv) {
    CHECK(errno == 0);
#define TRY(name) try(#name, name, argv[1]);
    SITES(TRY)
    CHECK(inline_access(argv[1]) == 0);
    CHECK(syscall(SYS_access, argv[1], F_OK) == 0);
    CHECK(syscall(SYS_getpid) == getpid());
    CHECK(errno == 0);
    CHECK(syscall(100000) == -1 && errno == ENOSYS);
}
