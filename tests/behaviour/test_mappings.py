"""mmap: private, shared, writable, executable, and past the end of the file."""

import ctypes
import fcntl
import mmap
import os
import re
import shutil
import subprocess

import pytest

from harness import compile_c, wait_until
from harness.files import (
    CHUNK,
    FALLOC_FL_KEEP_SIZE,
    FALLOC_FL_PUNCH_HOLE,
    PAGE,
    libc,
    map_file,
    noise,
    read,
    store,
    write,
)

# Until then, Linux counts a page as written once it has queued a copy for the daemon.
MUNMAP_WAITS_FOR_FUSE = [int(it) for it in re.findall(r"\d+", os.uname().release)[:2]] >= [6, 16]


def map_bytes(descriptor, length, protection):
    """Maps any length, keeps no descriptor, and returns the address."""
    arguments = (None, length, protection, mmap.MAP_SHARED, descriptor, 0)
    return libc("mmap", *arguments, returns=ctypes.c_long)


def test_a_private_mapping_reads_the_file_and_keeps_its_changes(a, b):
    data = noise(3 * CHUNK + 5)
    a(write, "file", data)
    view = b.keep(map_file, "file", mmap.ACCESS_COPY)
    assert b(bytes, view) == data
    b(store, view, CHUNK, b"private")
    b(lambda: view.close())
    assert a(read, "file") == b(read, "file") == data


def test_a_shared_mapping_shows_what_another_node_commits(a, b):
    a(write, "file", noise(2 * CHUNK))
    view = b.keep(map_file, "file", mmap.ACCESS_READ)
    writer = a(os.open, "file", os.O_WRONLY)
    for seed in range(1, 4):
        b(bytes, view)
        a(os.pwrite, writer, noise(2 * CHUNK, seed), 0)
        a(os.fsync, writer)
        assert b(bytes, view) == noise(2 * CHUNK, seed)


@pytest.mark.parametrize("access", [os.O_RDWR, os.O_WRONLY], ids=["read-write", "write-only"])
def test_mappings_and_descriptors_are_coherent_on_one_node(a, beside_a, access):
    a(write, "file", bytes(2 * CHUNK))
    first = a.keep(map_file, "file", mmap.ACCESS_WRITE)
    second = beside_a.keep(map_file, "file", mmap.ACCESS_WRITE)
    reader, writer = (beside_a(os.open, "file", flags) for flags in (os.O_RDONLY, access))
    a(store, first, CHUNK - 3, b"mapped")
    assert beside_a(lambda: second[CHUNK - 3 : CHUNK + 3]) == b"mapped"
    assert beside_a(os.pread, reader, 6, CHUNK - 3) == b"mapped"
    beside_a(os.pwrite, writer, b"written", CHUNK + 3)
    assert a(lambda: first[CHUNK - 3 : CHUNK + 10]) == b"mappedwritten"


@pytest.mark.parametrize("commit", ["msync", "munmap", "unlock", "close", "exit"])
def test_a_writable_mapping_commits(places, beside_a, b, commit):
    size, new = 2 * CHUNK + 100, noise(CHUNK + 100, seed=1)
    b(write, "file", noise(size))
    reader = b(os.open, "file", os.O_RDONLY)
    b(os.pread, reader, size, 0)

    descriptor = beside_a(os.open, "file", os.O_RDWR)
    address = beside_a(map_bytes, descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE)
    beside_a(fcntl.flock, descriptor, fcntl.LOCK_EX)
    beside_a(lambda: ctypes.memmove(address + CHUNK, new, len(new)))
    ms_sync = 4
    {
        "msync": lambda: beside_a(libc, "msync", address, size, ms_sync),
        "munmap": lambda: beside_a(libc, "munmap", address, size),
        "unlock": lambda: beside_a(fcntl.flock, descriptor, fcntl.LOCK_UN),
        "close": lambda: beside_a(os.close, descriptor),
        "exit": beside_a.exit,
    }[commit]()
    is_committed = lambda: b(os.pread, reader, 2 * size, 0) == noise(size)[:CHUNK] + new  # noqa: E731
    if commit == "munmap" and places[0].front == "fuse" and not MUNMAP_WAITS_FOR_FUSE:
        wait_until(is_committed, "the pages that munmap has sent")
    assert is_committed()


@pytest.mark.parametrize("zeroing", ["punch", "truncate"])
def test_a_mapping_puts_back_bytes_that_were_zeroed(a, b, zeroing):
    a(write, "file", b"x" * PAGE)
    descriptor = a(os.open, "file", os.O_RDWR)
    view = a.keep(mmap.mmap, descriptor, 0)
    assert a(bytes, view) == b"x" * PAGE
    if zeroing == "punch":
        a(libc, "fallocate", descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 10, PAGE)
    else:
        a(lambda: [os.ftruncate(descriptor, size) for size in (10, PAGE)])
    a(store, view, 20, b"xy")
    a(mmap.mmap.flush, view)
    assert b(read, "file") == (b"x" * 10 + bytes(10) + b"xy").ljust(PAGE, b"\0")


def test_a_mapping_is_written_after_its_descriptor_is_closed(a, b):
    a(write, "file", bytes(PAGE))
    descriptor = a(os.open, "file", os.O_RDWR)
    address = a(map_bytes, descriptor, PAGE, mmap.PROT_READ | mmap.PROT_WRITE)
    a(os.close, descriptor)
    a(lambda: ctypes.memmove(address, b"late", 4))
    a(libc, "munmap", address, PAGE)
    assert b(read, "file") == b"late".ljust(PAGE, b"\0")


@pytest.mark.parametrize("grower", ["same node", "other node"])
def test_a_file_grows_into_a_mapping_past_its_end(a, beside_a, b, grower):
    """LMDB maps its largest size once, and writes with pwrite."""
    node = a if grower == "same node" else b
    writer = node(os.open, "store", os.O_CREAT | os.O_WRONLY)
    node(os.write, writer, noise(PAGE))
    node(os.fsync, writer)
    address = beside_a(lambda: map_bytes(os.open("store", os.O_RDONLY), 1 << 36, mmap.PROT_READ))
    for offset in (PAGE, CHUNK + PAGE, 5 * CHUNK):
        node(os.pwrite, writer, noise(PAGE, offset), offset)
        node(os.fsync, writer)
        assert beside_a(ctypes.string_at, address + offset, PAGE) == noise(PAGE, offset)


@pytest.mark.parametrize("remove", ["unlink", "replace"])
def test_a_mapping_outlives_its_files_name_and_descriptor(beside_a, b, remove):
    data = noise(3 * CHUNK)
    b(write, "weights", data)
    descriptor = beside_a(os.open, "weights", os.O_RDONLY)
    address = beside_a(map_bytes, descriptor, len(data), mmap.PROT_READ)
    beside_a(os.close, descriptor)
    if remove == "unlink":
        b(os.unlink, "weights")
    else:
        b(write, "newer", noise(CHUNK, seed=1))
        b(os.replace, "newer", "weights")
    assert beside_a(lambda: ctypes.string_at(address, len(data))) == data


def test_a_library_and_a_program_from_another_node_run(beside_a, b, tmp_path):
    library = compile_c("int answer(void) { return 42; }", tmp_path / "l.so", "-shared", "-fPIC")
    b(shutil.copy, library, "library.so")
    assert beside_a(lambda: ctypes.CDLL("./library.so").answer()) == 42

    for status in (3, 4):
        program = compile_c(f"int main(void) {{ return {status}; }}", tmp_path / "program")
        b(shutil.copy, program, "program")
        assert beside_a(subprocess.call, ["./program"]) == status
