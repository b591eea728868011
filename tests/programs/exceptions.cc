// C++ unwinding through patched calls: an exception from a signal handler, and cancellation.
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>

#include <fstream>
#include <string>

#include "check.h"

static int silent[2], destroyed;

struct Guard {
    ~Guard() { destroyed++; }
};

static void *block(void *) {
    Guard guard;
    char byte;
    read(silent[0], &byte, 1);
    return nullptr;
}

int main(int argc, char **argv) {
    std::string word;
    std::ifstream(argv[1]) >> word;
    CHECK(word == "hello");

    CHECK(pipe(silent) == 0);
    signal(SIGALRM, [](int number) { throw number; });
    try {
        ualarm(200000, 0);
        block(nullptr);
    } catch (int number) {
        CHECK(number == SIGALRM);
    }
    CHECK(destroyed == 1);

    pthread_t thread;
    CHECK(pthread_create(&thread, nullptr, block, nullptr) == 0);
    usleep(10000);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, nullptr) == 0);
    CHECK(destroyed == 2);
}
