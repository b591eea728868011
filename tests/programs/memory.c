// Holds the routines of memory.S against plain loops, at every length, alignment and overlap.
#include "check.h"

enum { LONGEST = 600, SHIFTS = 40, SIZE = LONGEST + 2 * SHIFTS };
static unsigned char actual[SIZE], expected[SIZE];

static void reset(void) {
    for (int at = 0; at < SIZE; at++) actual[at] = expected[at] = 1 + at % 251;
}

static void check_equal(void) {
    for (int at = 0; at < SIZE; at++) CHECK(actual[at] == expected[at]);
}

int main(void) {
    for (int length = 0; length < LONGEST; length++) {
        for (int to = 0; to < 2 * SHIFTS; to++) {
            reset();
            CHECK(memmove(actual + to, actual + SHIFTS, length) == actual + to);
            for (int at = 0; at < length; at++) expected[to + at] = 1 + (SHIFTS + at) % 251;
            check_equal();

            CHECK(memset(actual + to, 0x1ab, length) == actual + to);
            for (int at = 0; at < length; at++) expected[to + at] = 0xab;
            check_equal();

            actual[to + length] = 0;
            if (to > 0) actual[to - 1] = 0;
            CHECK(strlen((char *)actual + to) == length);
            CHECK(memcmp(actual + to, expected + to, length) == 0);
            CHECK(memcmp(actual + to, expected + to, SIZE - to) < 0);
            CHECK(memcmp(expected + to, actual + to, length + 1) > 0);
        }
    }
}
