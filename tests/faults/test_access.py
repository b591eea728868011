"""Who gets in, what bad input costs, and the limits."""

import ctypes
import errno
import os
import resource
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from harness import clean_environment, compile_c, wait_until
from harness.faults import daemon_log, daemon_pid, descriptor_count, private_bytes, stopped
from harness.files import CHUNK, error_of, noise, read, write


@pytest.mark.needs_root
def test_a_process_of_another_user_gets_no_session(up, ordinary_mayfly):
    instance = up(nodes=1, mayfly=ordinary_mayfly)
    directory = Path(instance.exec("printenv", "MAYFLY_NODE_DIR").stdout.strip())
    assert directory.stat().st_mode & 0o077 == 0
    with socket.socket(socket.AF_UNIX) as attach:
        attach.settimeout(20)
        attach.connect(str(directory / "attach"))
        assert struct.unpack("<q", attach.recv(8)) == (-errno.EACCES,)


def scribble_on_the_session(seed):
    """Fills this process's slots and posted writes with noise, and spares the header."""
    os.stat(".")
    (line,) = (line for line in open("/proc/self/maps") if "/sessions/" in line)
    arena_bytes = 16 << 20
    start = int(line.split("-")[0], 16) + arena_bytes
    words = bytearray(noise(64 << 10, seed))
    for offset in range(0, len(words), 8):
        # The state that says "posted" of a write, and "requested" of a slot.
        if words[offset] < 128:
            words[offset : offset + 4] = struct.pack("<I", 2)
    words[168:172] = words[192:196] = bytes(4)
    ctypes.memmove(start + 24, bytes(words[24:]), len(words) - 24)
    return error_of(os.stat, "file")


def test_garbage_in_shared_memory_ends_only_that_session(up):
    instance = up(nodes=1)
    bystander, pid = instance.agent(), daemon_pid(instance, 0)
    descriptor = bystander(os.open, "file", os.O_RDWR | os.O_CREAT)
    bystander(os.write, descriptor, b"before ")
    for seed in range(3):
        culprit = instance.agent()
        assert culprit(scribble_on_the_session, seed) == "EIO"
        assert f"ended the session of process {culprit.pid}" in daemon_log(instance).read_text()
    bystander(os.write, descriptor, b"after")
    assert bystander(read, "file") == b"before after"
    assert daemon_pid(instance, 0) == pid


CROWD = r"""
#include <fcntl.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

// A thousand processes write a file each, and keep it open until the standard input ends.
int main(void) {
    int written[2], status, failed = 0;
    char name[16], byte = 0;
    pipe(written);
    for (int number = 0; number < 1000; number++) {
        if (fork() == 0) {
            int length = sprintf(name, "%d", number), file = creat(name, 0600);
            int ok = write(file, name, length) == length;
            write(written[1], &byte, 1);
            read(0, &byte, 1);
            _exit(!ok || close(file));
        }
    }
    for (int number = 0; number < 1000; number++) read(written[0], &byte, 1);
    write(1, "all in\n", 7);
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
"""


def test_a_thousand_clients_cost_little_and_leave_nothing(instance, tmp_path):
    crowd, pid = compile_c(CROWD, tmp_path / "crowd"), daemon_pid(instance, 0)
    command = [*instance.prefix(0), "sh", "-c", f'cd "$MAYFLY_MOUNT" && exec {crowd}']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as process:
        assert process.stdout.readline() == b"all in\n"
        assert private_bytes(pid) < 64 * CHUNK
        assert descriptor_count(pid) < 1000 + 250
    assert process.returncode == 0
    assert instance.agent(1)(lambda: all(read(str(n)) == b"%d" % n for n in range(1000)))
    wait_until(lambda: descriptor_count(pid) < 250, "the sessions to be cleared away")


def pour(path, chunks):
    with open(path, "wb", buffering=0) as file:
        for _ in range(chunks):
            file.write(bytes([1]) * CHUNK)


def test_a_slow_peer_holds_up_its_writers_and_not_their_bytes(instance):
    writers, pid = [instance.agent(0) for _ in range(2)], daemon_pid(instance, 0)
    with stopped(daemon_pid(instance, 1)):
        pouring = [writer.start(pour, str(n), 100) for n, writer in enumerate(writers)]
        time.sleep(2)
        assert not any(call.is_done() for call in pouring)
        assert private_bytes(pid) < 48 * CHUNK
    for number, call in enumerate(pouring):
        call.result()
        assert writers[0](os.stat, str(number)).st_size == 100 * CHUNK


def test_a_stalled_client_holds_up_nobody(instance):
    def read_and_write_for_ever():
        while True:
            write("copy", read("file"))

    stalled, neighbour, remote = instance.agent(0), instance.agent(0), instance.agent(1)
    remote(write, "file", noise(8 * CHUNK))
    stalled.start(read_and_write_for_ever)
    wait_until(lambda: remote(os.path.exists, "copy"), "the client to be at work")
    for seed in range(4):
        time.sleep(0.05)
        with stopped(stalled.pid):
            remote(write, "file", noise(8 * CHUNK, seed))
            assert neighbour(read, "file") == noise(8 * CHUNK, seed)
            remote(os.truncate, "copy", 0)
    assert private_bytes(daemon_pid(instance, 0)) < 64 * CHUNK


def test_what_is_beyond_a_limit_is_refused(instance):
    program, largest = instance.agent(), (1 << 44) - CHUNK
    assert program(error_of, write, "n" * 255) is None
    assert program(error_of, write, "n" * 256) == "ENAMETOOLONG"
    assert program(error_of, os.stat, "./" * 2048) == "ENAMETOOLONG"
    assert program(error_of, os.symlink, "t" * 4096, "link") == "ENAMETOOLONG"
    descriptor = program(os.open, "file", os.O_RDWR | os.O_CREAT)
    assert program(error_of, os.setxattr, "file", "user.a", bytes(65537)) == "E2BIG"
    assert program(error_of, os.ftruncate, descriptor, largest + 1) == "EFBIG"
    assert program(error_of, os.pwrite, descriptor, b"x", largest) == "EFBIG"
    program(os.pwrite, descriptor, b"x", largest - 1)
    program(os.close, descriptor)
    other = instance.agent(1)
    assert other(os.pread, other(os.open, "file", os.O_RDONLY), 9, largest - 2) == b"\0x"


def test_open_files_count_against_the_programs_limit_and_not_the_daemons(instance):
    def open_until_it_fails():
        resource.setrlimit(resource.RLIMIT_NOFILE, (600, 600))
        for number in range(600):
            if error := error_of(os.open, str(number), os.O_RDWR | os.O_CREAT):
                return error, number

    error, count = instance.agent()(open_until_it_fails)
    assert error == "EMFILE" and count > 580
    assert descriptor_count(daemon_pid(instance, 0)) < 250
