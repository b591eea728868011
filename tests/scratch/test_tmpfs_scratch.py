"""Scratch on tmpfs: long files lie in huge pages."""

import contextlib
import itertools
import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.faults import check
from harness.files import (
    CHUNK,
    FALLOC_FL_KEEP_SIZE,
    FALLOC_FL_PUNCH_HOLE,
    PAGE,
    error_of,
    libc,
    noise,
    read,
    write,
)


@pytest.fixture(autouse=True)
def scratch_on_tmpfs(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")


def write_in_calls(path, data, call_bytes):
    with open(path, "wb", buffering=0) as file:
        for start in range(0, len(data), call_bytes):
            file.write(data[start : start + call_bytes])


def read_mapped(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        return view[:]


def allocated_bytes(instance):
    total = 0
    for backing_file in instance.scratch.rglob("backing/*"):
        # The backing file of an empty file goes soon after its close.
        with contextlib.suppress(FileNotFoundError):
            total += backing_file.stat().st_blocks * 512
    return total


@pytest.mark.parametrize("call_bytes", [70_001, 3 * CHUNK])
def test_a_long_file_takes_its_own_size_and_can_be_punched_and_cut_anywhere(up, call_bytes):
    instance = up()
    writer, other = instance.agent(0), instance.agent(1)
    data = noise(20 * CHUNK + 5)
    writer(write_in_calls, "long", data, call_bytes)
    assert allocated_bytes(instance) == 20 * CHUNK + PAGE
    assert other(read, "long") == data

    hole, end = 9 * CHUNK + 7, 13 * CHUNK - 11
    descriptor = other(os.open, "long", os.O_RDWR)
    other(libc, "fallocate", descriptor, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, hole, CHUNK)
    other(os.ftruncate, descriptor, end)
    other(os.ftruncate, descriptor, 16 * CHUNK)
    other(os.close, descriptor)
    expected = (data[:hole] + bytes(CHUNK) + data[hole + CHUNK : end]).ljust(16 * CHUNK, b"\0")
    for program in (writer, other):
        assert program(read, "long") == expected
        assert program(read_mapped, "long") == expected
    check(instance)


def write_from_threads(names, data, call_bytes):
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(write_in_calls, names, itertools.repeat(data), call_bytes))


def test_threads_write_long_files_at_once_in_calls_of_different_sizes(up):
    instance = up()
    names, data = ["a", "b", "c"], noise(40 * CHUNK + 5)
    instance.agent(0)(write_from_threads, names, data, [5000, 70_001, CHUNK])
    other = instance.agent(1)
    assert [name for name in names if other(read, name) != data] == []
    check(instance)


def test_no_huge_page_passes_the_capacity(up):
    instance = up("--capacity", "19M", nodes=1)
    assert instance.agent()(error_of, write, "long", noise(30 * CHUNK)) == "ENOSPC"
    assert 18 * CHUNK <= allocated_bytes(instance) <= 19 * CHUNK
