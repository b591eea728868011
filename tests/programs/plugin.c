// A library whose constructor makes a call of its own, without libc.
#include "check.h"

long found_by_constructor = -1;

__attribute__((constructor)) static void look(int argc, char **argv) {
    found_by_constructor = inline_access(argv[1]);
}
