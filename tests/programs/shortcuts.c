// Calls that look like those that the shim passes on at a glance, but lead into the mount. Its arguments are
// the file on the mount, and a folder with the link `top` to the mount.
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "check.h"

static int same(struct stat *a, struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

// The first try teaches the shim what its fast paths need to know.
static int leads_to(int folder, const char *path, int flags, struct stat *expected) {
    struct stat found[2];
    return fstatat(folder, path, found, flags) == 0 && same(found, expected) &&
           fstatat(folder, path, found + 1, flags) == 0 && same(found + 1, expected);
}

static void names_lead_in(int top, const char *name, const char *linking) {
    struct stat mount, file;
    char path[300];
    CHECK(fstat(top, &mount) == 0 && fstatat(top, "hello", &file, 0) == 0);
    int parent = openat(top, "..", O_DIRECTORY), folder = open(linking, O_DIRECTORY);
    CHECK(leads_to(parent, name, AT_SYMLINK_NOFOLLOW, &mount));
    snprintf(path, sizeof path, "%s/hello", name);
    CHECK(leads_to(parent, path, AT_SYMLINK_NOFOLLOW, &file));
    CHECK(leads_to(folder, "top", 0, &mount) && leads_to(folder, "top", AT_EMPTY_PATH, &mount));
    CHECK(leads_to(folder, "top/", AT_SYMLINK_NOFOLLOW, &mount));

    CHECK(symlinkat("top/hello", folder, "file") == 0);
    for (mode_t mode = 0640; mode <= 0644; mode++) {
        CHECK(faccessat(folder, "file", F_OK, 0) == 0 && fchmodat(folder, "file", mode, 0) == 0);
        CHECK(fstatat(top, "hello", &file, 0) == 0 && (file.st_mode & 0777) == mode);
    }
}

static void absolute_paths_lead_in(const char *hello, const char *linking) {
    int opened = open(hello, O_RDONLY);
    struct stat file;
    char path[300];
    CHECK(fstat(opened, &file) == 0 && access("/usr", F_OK) == 0);
    snprintf(path, sizeof path, "%s/top/hello", linking);
    CHECK(leads_to(AT_FDCWD, path, 0, &file) && leads_to(AT_FDCWD, hello, 0, &file));
    for (mode_t mode = 0600; mode < 0604; mode++) {
        snprintf(path, sizeof path, mode % 2 ? "/proc/self/fd/%d" : "/dev/fd/%d", opened);
        CHECK(leads_to(AT_FDCWD, path, 0, &file) && chmod(path, mode) == 0);
        CHECK(stat(hello, &file) == 0 && (file.st_mode & 0777) == mode);
    }
}

// The child of `vfork` shares what the shim knows of the descriptor, but not the descriptor.
static void a_child_replaces_a_descriptor(const char *hello) {
    int other = open("/dev/null", O_RDWR), file = open(hello, O_RDONLY), status;
    struct stat expected, found;
    CHECK(fstat(file, &expected) == 0 && fstat(other, &found) == 0);
    pid_t child = vfork();
    if (child == 0)
        _exit(dup2(file, other) < 0 || fstat(other, &found) < 0 || !same(&found, &expected));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void a_name_is_unmapped(void) {
    int folder = open("/", O_DIRECTORY);
    char *page = mmap(0, 2 * getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct stat usr;
    CHECK(munmap(page + getpagesize(), getpagesize()) == 0 && lstat("/usr", &usr) == 0);
    for (int left = 4; left < 40; left++)
        CHECK(leads_to(folder, strcpy(page + getpagesize() - left, "usr"), AT_SYMLINK_NOFOLLOW, &usr));
    CHECK(munmap(page, getpagesize()) == 0);
    CHECK(fstatat(folder, page, &usr, AT_SYMLINK_NOFOLLOW) == -1 && errno == EFAULT);
}

int main(int argc, char **argv) {
    char *mount = strndup(argv[1], strrchr(argv[1], '/') - argv[1]);
    names_lead_in(open(mount, O_DIRECTORY), strrchr(mount, '/') + 1, argv[2]);
    absolute_paths_lead_in(argv[1], argv[2]);
    a_child_replaces_a_descriptor(argv[1]);
    a_name_is_unmapped();
    // Only the low bits of this number are those of `read`.
    CHECK(syscall(1 << 16 | SYS_read, open(argv[1], O_RDONLY), mount, 1) == -1 && errno == ENOSYS);
}
