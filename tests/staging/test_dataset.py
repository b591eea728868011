"""`--dataset`: a read-only view that loads as it is used."""

import mmap
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from harness.files import CHUNK, error_of, names, noise, read, write
from harness.trees import (
    WatchedSource,
    contents,
    describe,
    lose_node,
    make_awkward_tree,
    make_files,
)

FRONTS = ["preload", pytest.param("fuse", marks=pytest.mark.needs_root)]


@pytest.fixture
def source(tmp_path):
    return WatchedSource(tmp_path)


@pytest.fixture
def attach(up, source):
    def start(*options, **keywords):
        return up("--dataset", source.path, "data", *options, env=source.environment, **keywords)

    return start


def read_all(files, seed=0):
    """One epoch. `files` maps each path to the seed and size of its noise."""
    order = list(files)
    random.Random(seed).shuffle(order)
    return [path for path in order if read(f"data/{path}") != noise(*files[path])]


def make_samples(top, count, size, directories=1):
    return {
        name: (size, int(name.split("/")[1])) for name in make_files(top, count, size, directories)
    }


@pytest.mark.parametrize("access", FRONTS)
def test_the_view_matches_its_source(up, tmp_path, access):
    make_awkward_tree(tmp_path / "source")
    os.truncate(tmp_path / "source/sparse", 20 * CHUNK)
    instance = up("--dataset", tmp_path / "source", "sets/one", access=access)
    expected = describe(tmp_path / "source", hard_links=False)
    for node in (instance.agent(0), instance.agent(1)):
        for _ in ("cold", "warm"):
            assert node(describe, "sets/one", hard_links=False) == expected
        assert node(read, "sets/one/inward/c/../dash") == b"dash"
        assert node(error_of, os.stat, "sets/one/missing") == "ENOENT"
        assert node(names, "sets/one/a/../..") == ["one"]
    assert instance.shell("cd sets/one/a/b; /bin/pwd -P").endswith("/sets/one/a/b\n")
    instance.mayfly("stage-out", "sets", tmp_path / "out")
    assert describe(tmp_path / "out/one", hard_links=False) == expected


@pytest.mark.parametrize("access", FRONTS)
def test_nothing_in_it_can_change(attach, source, access):
    make_files(source.path, 1, 10)
    node = attach(access=access).agent()
    node(write, "mine")
    changes = [
        (os.open, "data/0/0", os.O_WRONLY),
        (os.open, "data/0/0", os.O_RDONLY | os.O_TRUNC),
        (os.open, "data/new", os.O_WRONLY | os.O_CREAT),
        (os.truncate, "data/0/0", 0),
        (os.chmod, "data/0/0", 0o600),
        (os.utime, "data"),
        (os.mkdir, "data/new"),
        (os.symlink, "0", "data/new"),
        (os.remove, "data/0/0"),
        (os.rename, "data/0/0", "taken"),
        (os.rename, "mine", "data/new"),
        (os.link, "data/0/0", "taken"),
        (os.setxattr, "data/0/0", "user.a", b"b"),
        (os.rename, "data", "moved"),
        (os.rmdir, "data"),
    ]
    for change in changes:
        assert node(error_of, *change) in ("EROFS", "EXDEV", "EBUSY"), change
    assert node(contents, "data") == contents(source.path)


def test_each_byte_is_read_once_and_later_epochs_leave_the_source_alone(attach, source):
    files = make_samples(source.path, 300, 5000) | {"large": (8 * CHUNK + 1, 0)}
    write(source.path / "large", noise(*files["large"]))
    instance = attach(nodes=3)
    nodes = [instance.agent(rank) for rank in range(3)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda node: node(read_all, files), nodes)) == [[], [], []]
    assert len(nodes[0](contents, "data")) == len(files)
    assert source.bytes_read() == sum(size for size, _ in files.values())
    assert sum(node["staging"]["dataset_source_bytes"] for node in instance.status()["nodes"]) == (
        source.bytes_read()
    )

    source.path.rename(source.path.with_name("gone"))
    for path in source.path.with_name("gone").rglob("*"):
        if path.is_file():
            path.unlink()
    for node in nodes:
        assert node(read_all, files, seed=1) == []
        assert len(node(contents, "data")) == len(files)


def test_it_loads_unasked_while_there_is_space(attach, source):
    make_files(source.path, 200, 1000, directories=5)
    write(source.path / "large", noise(5 * CHUNK))
    attach()
    wait_until(lambda: source.bytes_read() == 200_000 + 5 * CHUNK, "the background load")


def test_a_sample_does_not_wait_for_the_listing(up, tmp_path):
    source = WatchedSource(tmp_path, microseconds=500_000)
    make_files(source.path, 10_000, 0)
    write(source.path / "0/sample", b"sample")
    instance = up("--dataset", source.path, "data", env=source.environment)
    assert instance.shell("cat data/0/sample") == "sample"
    assert len(source.operations("list")) < 10_000 // 512


def test_a_dataset_twice_the_pool_still_gives_hits(attach, source):
    files = make_samples(source.path, 256, 128 << 10)
    instance = attach("--capacity", "8M")
    nodes = [instance.agent(0), instance.agent(1)]
    nodes[0](write, "precious", noise(CHUNK))
    for epoch in range(3):
        before = source.bytes_read()
        assert nodes[epoch % 2](read_all, files, seed=epoch) == []
    # Evicting the least recently used would miss 85% of the time.
    assert source.bytes_read() - before < 0.7 * 32 * CHUNK

    make_space = {f"written-{number}": noise(CHUNK // 4, number) for number in range(32)}
    for name, data in make_space.items():
        nodes[1](write, name, data)
    assert nodes[1](read_all, files) == []
    assert nodes[0](lambda: {name: read(name) for name in make_space}) == make_space
    assert nodes[1](read, "precious") == noise(CHUNK)
    on_disk = sum(path.stat().st_blocks for path in instance.scratch.rglob("*i")) * 512
    assert on_disk <= 16 * CHUNK


def test_one_file_larger_than_the_pool_can_be_read_and_mapped(up, tmp_path):
    data = noise(40 * CHUNK)
    write(tmp_path / "huge", data)
    node = up("--capacity", "8M", "--dataset", tmp_path / "huge", "sets/file").agent()
    assert node(read, "sets/file") == data
    file = node(os.open, "sets/file", os.O_RDONLY)
    view = node.keep(mmap.mmap, file, CHUNK, prot=mmap.PROT_READ, offset=3 * CHUNK)
    assert node(read, "sets/file") == data
    assert node(lambda: view[:]) == data[3 * CHUNK : 4 * CHUNK]


def test_a_source_that_changed_gives_an_error_and_no_mixture(attach, source):
    write(source.path / "huge", noise(40 * CHUNK))
    node = attach("--capacity", "8M").agent()
    file = node(os.open, "data/huge", os.O_RDONLY)
    assert node(os.pread, file, 100, 0) == noise(100)
    with open(source.path / "huge", "r+b") as same_file:
        same_file.write(noise(40 * CHUNK, seed=1))
    assert node(error_of, os.pread, file, 100, 30 * CHUNK) == "ESTALE"
    assert node(os.pread, file, 100, 0) == noise(100)


def test_a_corrupt_block_is_loaded_again(attach, source, tmp_path):
    files = make_files(source.path, 10, 10_000)
    instance = attach()
    wait_until(lambda: source.bytes_read() == 100_000, "the background load")
    wait_until(lambda: len(list(instance.scratch.rglob("*i"))) == 10, "the backing files")
    for backing_file in instance.scratch.rglob("*i"):
        with open(backing_file, "r+b") as file:
            file.write(b"bad")
    instance.mayfly("stage-out", "data", tmp_path / "out")
    assert contents(tmp_path / "out") == files


@pytest.mark.parametrize("lost", [0, 2])
def test_it_stays_readable_without_a_node(attach, source, lost):
    files = make_samples(source.path, 60, 5000, directories=6) | {"large": (12 * CHUNK, 0)}
    write(source.path / "large", noise(*files["large"]))
    instance = attach("--deadline", "2s", nodes=3)
    node = instance.agent(1)
    lose_node(instance, lost)
    assert node(read_all, files) == []
    assert node(contents, "data") == contents(source.path)


def test_it_outlives_a_killed_daemon(attach, source):
    files = make_samples(source.path, 60, 5000, directories=3)
    instance = attach()
    node = instance.agent(0)
    assert node(read_all, files) == []
    file = node(os.open, "data/1/1", os.O_RDONLY)
    os.kill(instance.status()["nodes"][0]["pid"], signal.SIGKILL)
    assert node(names, "data") == ["0", "1", "2"]
    assert node(os.read, file, 9999) == noise(5000, 1)
    assert node(read_all, files) == instance.agent(1)(read_all, files) == []


def test_nodes_pass_on_a_file_that_all_of_them_want(attach, source):
    write(source.path / "popular", noise(CHUNK - 1))
    instance = attach(nodes=16)

    def fetch(rank):
        return instance.exec("cat", instance.mount / "data/popular", node=rank, text=False).stdout

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(fetch, range(16))) == {noise(CHUNK - 1)}
    assert source.bytes_read() == CHUNK - 1
    assert max(node["sent_bytes"] for node in instance.status()["nodes"]) <= 10 * CHUNK
