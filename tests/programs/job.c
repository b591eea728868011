// A job for a machine that has nothing but glibc: copies data/input to ckpt/output, by rename.
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
    if (chdir(getenv("MAYFLY_MOUNT")) || mkdir("ckpt", 0755)) return 1;
    FILE *input = fopen("data/input", "r"), *output = fopen("ckpt/partial", "w");
    if (!input || !output) return 2;
    for (int byte; (byte = getc(input)) != EOF;) putc(byte, output);
    if (ferror(input) || fclose(output) || rename("ckpt/partial", "ckpt/output")) return 3;
    puts(gnu_get_libc_version());
    return 0;
}
