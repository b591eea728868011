// loading FILE PLUGIN: loads and unloads plugin.c, near libc and far from it, while a thread calls.
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "check.h"

static atomic_int stop;

static void *keep_calling(void *file) {
    while (!stop) CHECK(access(file, F_OK) == 0);
    return NULL;
}

static void use(void *library) {
    CHECK(library != NULL);
    CHECK(*(long *)dlsym(library, "found_by_constructor") == 0);
    CHECK(dlclose(library) == 0);
}

static size_t executable_bytes(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    size_t start, end, total = 0;
    char access[5];
    while (fscanf(maps, "%zx-%zx %4s%*[^\n]", &start, &end, access) == 3) {
        CHECK(!(access[1] == 'w' && access[2] == 'x'));
        if (access[2] == 'x') total += end - start;
    }
    fclose(maps);
    return total;
}

static void reload(const char *plugin) {
    size_t before = executable_bytes();
    for (int round = 0; round < 50; round++) use(dlopen(plugin, RTLD_NOW));
    CHECK(executable_bytes() == before);
}

// Takes all free addresses around libc, so that the next library lands out of a jump's reach.
static void crowd_out(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *edge = mmap(NULL, 8ul << 30, PROT_NONE, flags, -1, 0);
    CHECK(edge != MAP_FAILED);
    while ((char *)mmap(NULL, 16 << 10, PROT_NONE, flags, -1, 0) > edge) continue;
}

int main(int argc, char **argv) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, keep_calling, argv[1]) == 0);
    CHECK(dlopen(argv[1], RTLD_NOW) == NULL);
    dlopen(argv[0], RTLD_NOW);  // Newer versions of ld.so map a program and then refuse it.
    reload(argv[2]);
    crowd_out();
    reload(argv[2]);
    use(dlmopen(LM_ID_NEWLM, argv[2], RTLD_NOW));
    stop = 1;
    CHECK(pthread_join(thread, NULL) == 0);
}
