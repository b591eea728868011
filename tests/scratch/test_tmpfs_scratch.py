"""Scratch on tmpfs: long files lie in huge pages, and small ones in pages allocated ahead."""

import contextlib
import itertools
import mmap
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import compile_c, wait_until
from harness.faults import check, daemon_pid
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


def allocated_bytes(instance, pattern="images/*"):
    total = 0
    for image in instance.scratch.rglob(pattern):
        # The image of an empty file goes soon after its close.
        with contextlib.suppress(FileNotFoundError):
            total += image.stat().st_blocks * 512
    return total


def image_of(ino):
    return f"images/{ino:016x}i"


def wait_in_spare_moments(node, condition, what):
    def holds():
        # On a busy machine, only some calls are followed by a spare moment.
        node(os.path.exists, "missing")
        return condition()

    wait_until(holds, what)


def prepare_spare(instance, node, rank, name):
    """Writes small files until the next id of `rank` has pages. Returns those born there."""
    born, numbers = [], itertools.count()

    def has_spare():
        if born and allocated_bytes(instance, image_of(born[-1] + 1)):
            return True
        path = f"{name}-{next(numbers)}"
        node(write, path, noise(25 * PAGE))
        if (ino := node(os.stat, path).st_ino) >> 48 == rank:
            born.append(ino)
        return False

    wait_until(has_spare, "a spare image")
    return born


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


def test_no_spare_passes_the_capacity(up):
    instance = up("--capacity", "4M", nodes=1)
    node = instance.agent()
    prepare_spare(instance, node, 0, "first")
    for number in itertools.count():
        error = node(error_of, write, f"more-{number}", noise(25 * PAGE))
        assert allocated_bytes(instance) <= 4 * CHUNK
        if error:
            break
    assert (error, len(node(os.listdir, "."))) == ("ENOSPC", 4 * CHUNK // (25 * PAGE) + 1)


def test_a_new_file_with_pages_on_loan_keeps_what_a_program_stores_in_it(up, tmp_path):
    source = '#include <stdio.h>\nint main(void) { return fputs("static", stdout) < 0; }'
    static = compile_c(source, tmp_path / "static", "-static")
    instance = up(nodes=1)
    node, small_files = instance.agent(), []

    def create_on_loan(name):
        small_files.extend(prepare_spare(instance, node, 0, name))
        descriptor = node(os.open, name, os.O_RDWR | os.O_CREAT)
        assert allocated_bytes(instance, image_of(node(os.stat, name).st_ino))
        return descriptor

    def outlast_the_loan(name):
        for number in range(40):
            write(f"{name}-empty-{number}", b"")

    def store_by_mapping(descriptor):
        os.ftruncate(descriptor, 6)
        with mmap.mmap(descriptor, 0) as view:
            view[:] = b"mapped"
            outlast_the_loan("mapped")

    def store_by_program(descriptor):
        subprocess.run([static], stdout=descriptor, check=True)
        outlast_the_loan("static")

    for name, store in [("mapped", store_by_mapping), ("static", store_by_program)]:
        descriptor = create_on_loan(name)
        node(store, descriptor)
        node(os.close, descriptor)
        assert node(read, name) == name.encode()
    create_on_loan("empty")
    node(outlast_the_loan, "empty")
    stored = (len(small_files) * 25 + 2) * PAGE
    wait_in_spare_moments(node, lambda: allocated_bytes(instance) == stored, "the loans' end")
    check(instance)


@pytest.mark.parametrize("ending", ["births", "kill"])
def test_no_spare_outlives_its_use(up, ending):
    instance = up()
    other, home = instance.agent(0), instance.agent(1)
    born = prepare_spare(instance, home, 1, "small")
    if ending == "kill":
        os.kill(daemon_pid(instance, 1), signal.SIGKILL)
    else:
        # Nothing on their home opens these, so no last close removes their images.
        for number in range(60):
            other(os.mkdir, f"folder-{number}")
            other(write, f"empty-{number}", b"")

    def only_files_have_images():
        images = instance.scratch.rglob("images/0001*i")
        return sorted(f"images/{image.name}" for image in images) == list(map(image_of, born))

    wait_in_spare_moments(home, only_files_have_images, "the spares' end")
    assert allocated_bytes(instance, "images/0001*i") == len(born) * 25 * PAGE
    check(instance)
