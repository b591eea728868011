"""Data is POSIX on one node, and committed across nodes."""

import fcntl
import mmap
import os
import threading

import pytest

from harness import wait_until
from harness.files import (
    CHUNK,
    FALLOC_FL_KEEP_SIZE,
    FALLOC_FL_PUNCH_HOLE,
    PAGE,
    error_of,
    libc,
    names,
    noise,
    read,
    write,
)


@pytest.mark.parametrize("size", [0, 1, PAGE + 1, CHUNK, 5 * CHUNK + 123])
def test_a_file_is_read_as_it_was_written(a, b, size):
    a(write, "file", noise(size))
    assert b(os.stat, "file").st_size == size
    assert b(read, "file") == noise(size)
    b(write, "file", noise(size // 2, seed=1))
    assert a(read, "file") == noise(size // 2, seed=1)


def test_a_write_is_seen_at_once_on_its_own_node(a, beside_a):
    writer = a(os.open, "file", os.O_CREAT | os.O_WRONLY)
    reader = beside_a(os.open, "file", os.O_RDONLY)
    for offset in (0, 3, 3 * CHUNK - 2, 4 * CHUNK):
        a(os.pwrite, writer, b"at %d" % offset, offset)
        assert beside_a(os.pread, reader, 100, offset) == b"at %d" % offset
        assert beside_a(os.stat, "file").st_size == offset + len(b"at %d" % offset)


@pytest.mark.parametrize("commit", ["close", "fsync", "fdatasync", "unlock", "exit"])
def test_a_commit_reaches_descriptors_that_are_already_open(beside_a, b, commit):
    old, new = noise(2 * CHUNK), noise(3 * CHUNK + 7, seed=1)
    b(write, "file", old)
    reader = b(os.open, "file", os.O_RDONLY)
    assert b(os.pread, reader, 4 * CHUNK, 0) == old

    writer = beside_a(os.open, "file", os.O_WRONLY)
    beside_a(fcntl.flock, writer, fcntl.LOCK_EX)
    beside_a(os.write, writer, new)
    if commit == "exit":
        beside_a.exit()
    elif commit == "unlock":
        beside_a(fcntl.flock, writer, fcntl.LOCK_UN)
    else:
        beside_a(getattr(os, commit), writer)
    assert b(os.pread, reader, 4 * CHUNK, 0) == new
    assert b(os.lseek, reader, 0, os.SEEK_END) == len(new)


def test_an_overwrite_that_keeps_size_and_mtime_is_seen(a, b):
    def overwrite(data):
        with open("file", "r+b") as file:
            file.write(data)
        os.utime("file", (1, 1))

    a(write, "file")
    for seed in range(5):
        a(overwrite, noise(PAGE, seed))
        assert b(read, "file") == noise(PAGE, seed)


def test_a_synchronous_write_is_committed_when_it_returns(a, b):
    writer = a(os.open, "file", os.O_CREAT | os.O_WRONLY | os.O_SYNC)
    for count in range(1, 4):
        a(os.write, writer, b"x")
        assert b(read, "file") == b"x" * count


def test_a_log_is_followed_from_another_node_while_it_is_open(a, b):
    writer = a(os.open, "log", os.O_CREAT | os.O_WRONLY)
    reader = b(os.open, "log", os.O_RDONLY)
    for line in (b"epoch 1\n", b"epoch 2\n"):
        a(os.write, writer, line)
        assert wait_until(lambda: b(os.read, reader, 100), "the line", timeout=10) == line


def test_a_reader_that_races_a_growing_file_gets_no_zeros(a, b):
    line, count = b"epoch 1\n", 200

    def follow():
        descriptor, seen = os.open("log", os.O_RDONLY), b""
        while len(seen) < len(line) * count:
            seen += os.read(descriptor, 100)
        return seen

    writer = a(os.open, "log", os.O_CREAT | os.O_WRONLY)
    following = b.start(follow)
    a(lambda: [(os.write(writer, line), os.fsync(writer)) for _ in range(count)])
    assert following.result() == line * count


def test_what_a_killed_writer_wrote_is_kept(beside_a, b):
    data = noise(2 * CHUNK + 5)
    beside_a(lambda: os.write(os.open("file", os.O_CREAT | os.O_WRONLY), data))
    beside_a.kill()
    wait_until(lambda: b(os.stat, "file").st_size == len(data), "the size")
    assert b(read, "file") == data


@pytest.mark.parametrize(("record", "count"), [(7, 1200), (47_008, 100)])
def test_ranks_write_interleaved_unaligned_ranges(a, b, record, count):
    expected = noise(record * count)

    def write_every_other(rank):
        descriptor = os.open("shared", os.O_CREAT | os.O_RDWR)
        for start in range(rank * record, len(expected), 2 * record):
            os.pwrite(descriptor, expected[start : start + record], start)
            if start % 5 == 0:
                os.pread(descriptor, PAGE, start)  # Caches the neighbour's bytes, as they are now.
        os.close(descriptor)

    for call in [a.start(write_every_other, 0), b.start(write_every_other, 1)]:
        call.result()
    assert a(read, "shared") == expected
    assert b(read, "shared") == expected


@pytest.mark.parametrize("set_later", [False, True], ids=["opened", "set-with-fcntl"])
def test_appends_are_atomic_across_nodes(a, b, set_later):
    def lines(writer):
        return [b"%s %d %s\n" % (writer, n, writer * (n * 131 % 9000)) for n in range(100)]

    def append_all(writer):
        flags = os.O_WRONLY if set_later else os.O_RDWR | os.O_APPEND
        descriptor = os.open("log", os.O_CREAT | flags)
        if set_later:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        for number, line in enumerate(lines(writer)):
            assert os.write(descriptor, line) == len(line)
            if number % 10 == 0:
                assert line in read("log")
        os.close(descriptor)

    for call in [a.start(append_all, b"a"), b.start(append_all, b"b")]:
        call.result()
    for node in (a, b):
        log = node(read, "log").splitlines(keepends=True)
        assert len(log) == 200
        for writer in (b"a", b"b"):
            assert [line for line in log if line.startswith(writer)] == lines(writer)


def test_o_append_set_on_a_readable_descriptor_overwrites_nothing(a, b):
    descriptors = {node: node(os.open, "log", os.O_CREAT | os.O_RDWR) for node in (a, b)}
    for line in range(6):
        node = (a, b)[line % 2]
        node(fcntl.fcntl, descriptors[node], fcntl.F_SETFL, os.O_APPEND)
        node(os.write, descriptors[node], b"%d" % line)
    assert a(read, "log") == b"012345"


def test_truncate_cuts_and_extends_everywhere(a, b):
    data = noise(3 * CHUNK)
    a(write, "file", data)
    reader = b(os.open, "file", os.O_RDONLY)
    assert b(os.pread, reader, 4 * CHUNK, 0) == data
    a(os.truncate, "file", CHUNK + 10)
    assert b(os.pread, reader, 4 * CHUNK, 0) == data[: CHUNK + 10]
    a(os.truncate, "file", 3 * CHUNK)
    assert b(os.pread, reader, 4 * CHUNK, 0) == data[: CHUNK + 10].ljust(3 * CHUNK, b"\0")


def test_a_remote_writer_carries_on_after_a_truncate(a, b):
    writer = b(os.open, "file", os.O_CREAT | os.O_WRONLY)
    b(os.write, writer, b"x" * (2 * CHUNK + 100))
    b(os.fsync, writer)
    a(os.truncate, "file", 10)
    b(os.pwrite, writer, b"after", 20)
    b(os.close, writer)
    assert a(read, "file") == b"x" * 10 + bytes(10) + b"after"


def test_truncate_comes_before_or_after_each_uncommitted_write(a, b):
    record = 60_000
    writer = b(os.open, "file", os.O_CREAT | os.O_WRONLY)
    b(lambda: [os.write(writer, b"x" * record) for _ in range(40)])
    a(os.truncate, "file", 0)
    b(os.close, writer)
    outcomes = [bytes(cut * record) + b"x" * ((40 - cut) * record) for cut in range(40)]
    assert a(read, "file") in [b"", *outcomes]
    assert a(read, "file") == b(read, "file")


def test_truncate_racing_a_remote_writer_leaves_zeros_then_an_unbroken_tail(a, b):
    record, count = 30 * PAGE, 40

    def write_records():
        descriptor = os.open("file", os.O_WRONLY)
        for number in range(1, count + 1):
            os.write(descriptor, bytes([number]) * record)
        os.close(descriptor)

    expected = b"".join(bytes([number]) * record for number in range(1, count + 1))
    for _ in range(5):
        a(write, "file")
        writer = b.start(write_records)
        while not writer.is_done(within=0.005):
            a(os.truncate, "file", 0)
        writer.result()
        data = a(read, "file")
        assert b(read, "file") == data
        tail = data.lstrip(b"\0")
        assert len(data) in (0, len(expected))
        assert expected.endswith(tail)


@pytest.mark.parametrize("remover", ["same node", "other node"])
@pytest.mark.parametrize("how", ["unlink", "replace", "rename"])
def test_an_open_file_outlives_its_name(a, b, how, remover):
    data = noise(3 * CHUNK)
    b(write, "file", data)
    b(write, "other", b"other")
    descriptor = a(os.open, "file", os.O_RDWR)
    change = {
        "unlink": (os.unlink, "file"),
        "replace": (os.replace, "other", "file"),
        "rename": (os.rename, "file", "moved"),
    }
    (a if remover == "same node" else b)(*change[how])

    assert a(os.fstat, descriptor).st_nlink == (1 if how == "rename" else 0)
    a(os.pwrite, descriptor, b"more", len(data))
    a(os.fsync, descriptor)
    assert a(os.pread, descriptor, 4 * CHUNK, 0) == data + b"more"
    a(os.ftruncate, descriptor, 5)
    a(os.close, descriptor)
    left = {
        "unlink": {"other": b"other"},
        "replace": {"file": b"other"},
        "rename": {"moved": data[:5], "other": b"other"},
    }
    assert b(lambda: {name: read(name) for name in names()}) == left[how]


def test_holes_take_no_space_and_can_be_found(a, b):
    far = 1 << 33
    descriptor = a(os.open, "sparse", os.O_CREAT | os.O_WRONLY)
    a(os.pwrite, descriptor, noise(PAGE), 0)
    a(os.pwrite, descriptor, noise(PAGE), far)
    a(os.close, descriptor)

    descriptor = b(os.open, "sparse", os.O_RDONLY)
    assert b(os.fstat, descriptor).st_blocks * 512 <= 2 * CHUNK
    assert b(os.pread, descriptor, 200, far - 100) == bytes(100) + noise(PAGE)[:100]
    hole = b(os.lseek, descriptor, 0, os.SEEK_HOLE)
    assert PAGE <= hole <= CHUNK
    assert b(os.lseek, descriptor, hole, os.SEEK_DATA) == far
    assert b(os.lseek, descriptor, far, os.SEEK_HOLE) == far + PAGE
    assert b(error_of, os.lseek, descriptor, far + PAGE, os.SEEK_DATA) == "ENXIO"


def test_fallocate_extends_keeps_and_punches(a, b):
    data = noise(3 * CHUNK)
    a(write, "file", data)
    assert b(read, "file") == data
    descriptor = a(os.open, "file", os.O_RDWR)
    a(libc, "fallocate", descriptor, 0, CHUNK, 3 * CHUNK)
    a(libc, "fallocate", descriptor, FALLOC_FL_KEEP_SIZE, 0, 6 * CHUNK)
    a(libc, "fallocate", descriptor, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, 100, 2 * CHUNK)
    a(os.close, descriptor)
    expected = data[:100] + bytes(2 * CHUNK) + data[2 * CHUNK + 100 :] + bytes(CHUNK)
    assert a(read, "file") == expected
    assert b(read, "file") == expected


def with_sendfile(source, target):
    while os.sendfile(target, source, None, 1 << 30):
        pass


def with_copy_file_range(source, target):
    while libc("copy_file_range", source, None, target, None, 1 << 30, 0):
        pass


@pytest.mark.parametrize("copy", [with_sendfile, with_copy_file_range])
def test_the_kernels_copy_calls_copy_a_remote_file(a, b, copy):
    data = noise(3 * CHUNK + 11)
    a(write, "source", data)
    source = b(os.open, "source", os.O_RDONLY)
    target = b(os.open, "target", os.O_CREAT | os.O_WRONLY)
    b(os.lseek, source, 5, os.SEEK_SET)
    b(copy, source, target)
    b(os.close, target)
    assert a(read, "target") == data[5:]


def test_sendfile_sends_what_another_node_added_after_the_open(a, b):
    def send_to_a_pipe(descriptor):
        outlet, inlet = os.pipe()
        received = []
        with open(outlet, "rb") as pipe:
            thread = threading.Thread(target=lambda: received.append(pipe.read()))
            thread.start()
            with_sendfile(descriptor, inlet)
            os.close(inlet)
            thread.join()
        return received[0]

    writer = a(os.open, "file", os.O_CREAT | os.O_WRONLY)
    reader = b(os.open, "file", os.O_RDONLY)
    for seed in range(3):
        a(os.write, writer, noise(CHUNK + 1, seed))
        a(os.fsync, writer)
        assert b(send_to_a_pipe, reader) == noise(CHUNK + 1, seed)


def test_o_direct(a, b):
    def write_direct(data):
        aligned = mmap.mmap(-1, len(data))
        aligned.write(data)
        descriptor = os.open("file", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
        assert os.write(descriptor, aligned) == len(data)
        os.close(descriptor)

    def read_direct(length):
        aligned = mmap.mmap(-1, length)
        return aligned[: os.readv(os.open("file", os.O_RDONLY | os.O_DIRECT), [aligned])]

    a(write_direct, noise(2 * CHUNK))
    assert b(read_direct, 3 * CHUNK) == noise(2 * CHUNK)


def test_a_descriptor_does_only_what_it_was_opened_for(a):
    a(write, "file", b"kept")
    reader, writer = a(os.open, "file", os.O_RDONLY), a(os.open, "file", os.O_WRONLY)
    assert a(error_of, os.write, reader, b"x") == "EBADF"
    assert a(error_of, os.ftruncate, reader, 0) == "EINVAL"
    assert a(error_of, os.read, writer, 1) == "EBADF"
    assert a(fcntl.fcntl, writer, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    assert a(error_of, os.open, ".", os.O_WRONLY) == "EISDIR"
    assert a(error_of, os.open, "file", os.O_DIRECTORY) == "ENOTDIR"
    assert a(read, "file") == b"kept"
