"""What is safe at a buffer's source gives way, so a job can write more than the pool holds."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.commands import small_tmpfs
from harness.files import CHUNK, error_of, noise, read, write
from harness.fronts import NEEDS_FUSE
from harness.trees import WatchedSource, contents

POOL = ["--capacity", "8M"]
POOL_BYTES = 2 * 8 * CHUNK


def write_shards(top, seeds, size):
    for seed in seeds:
        write(f"{top}/{seed}", noise(size, seed))


def are_whole(top, seeds, size):
    return all(read(f"{top}/{seed}") == noise(size, seed) for seed in seeds)


@pytest.mark.parametrize(
    ("size", "access", "more"),
    [
        (3 * CHUNK + 1, "preload", []),
        (200_000, "preload", []),
        (CHUNK + 1, "preload", ["--copies", 2]),
        pytest.param(2 * CHUNK, "fuse", [], marks=NEEDS_FUSE),
    ],
)
def test_a_job_writes_ten_times_the_pool_and_reads_it_back(up, tmp_path, size, access, more):
    instance = up("--buffer", tmp_path / "run", "run", *POOL, *more, access=access)
    seeds, agents = range(10 * POOL_BYTES // size + 1), [instance.agent(0), instance.agent(1)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: agents[n](write_shards, "run", seeds[n::2], size), range(2)))
    assert agents[1](are_whole, "run", seeds, size)
    instance.down()
    assert are_whole(tmp_path / "run", seeds, size)


def test_a_writer_waits_for_a_slow_source(up, tmp_path):
    source = WatchedSource(tmp_path, microseconds=30_000)
    instance = up("--buffer", source.path, *POOL, env=source.environment)
    instance.agent(1)(write_shards, source.path, range(8), 5 * CHUNK)
    instance.down()
    assert are_whole(source.path, range(8), 5 * CHUNK)


def test_an_evicted_file_is_renamed_changed_and_read_through_an_old_descriptor(up, tmp_path):
    instance = up("--buffer", tmp_path, *POOL)
    agent, size = instance.agent(1), 2 * CHUNK
    agent(os.chdir, tmp_path)
    agent(write_shards, ".", range(3), size)
    descriptor = agent(os.open, "2", os.O_RDONLY)
    agent(write_shards, ".", range(3, 24), size)
    agent(os.rename, "0", "first")
    instance.exec("sh", "-c", "printf more >> 1; rm 2", cwd=tmp_path)
    instance.drain()
    assert agent(os.pread, descriptor, size, 0) == noise(size, 2)
    for reader in (agent, lambda function, name: function(tmp_path / name)):
        assert reader(read, "first") == noise(size, 0)
        assert reader(read, "1") == noise(size, 1) + b"more"


def test_an_old_file_is_appended_to_while_new_ones_fill_the_pool(up, tmp_path):
    write(tmp_path / "log", noise(7 * CHUNK))
    instance = up("--buffer", tmp_path, "--capacity", "16M", "--deadline", "1h", nodes=1)

    def fill_and_append():
        write_shards(tmp_path, range(6), 2 * CHUNK)
        with open(tmp_path / "log", "ab") as file:
            file.write(b"more")

    instance.agent()(fill_and_append)
    instance.down()
    assert read(tmp_path / "log") == noise(7 * CHUNK) + b"more"


def test_one_file_that_is_larger_than_the_pool_is_refused_and_spoils_nothing(up, tmp_path):
    write(tmp_path / "model", b"whole")
    instance = up("--buffer", tmp_path, *POOL)
    agent = instance.agent(1)
    assert agent(error_of, write, tmp_path / "model.new", noise(2 * POOL_BYTES)) == "ENOSPC"
    agent(os.unlink, tmp_path / "model.new")
    agent(write, tmp_path / "next", noise(4 * CHUNK))
    instance.down()
    assert contents(tmp_path) == {"model": b"whole", "next": noise(4 * CHUNK)}


def test_files_outside_the_buffer_take_the_room_of_saved_ones(up, tmp_path):
    instance = up("--buffer", tmp_path, *POOL)
    agent = instance.agent(1)
    agent(write_shards, tmp_path, range(6), 2 * CHUNK)
    agent(write_shards, ".", range(5), 2 * CHUNK)
    assert agent(error_of, write_shards, ".", range(5, 10), 2 * CHUNK) == "ENOSPC"
    assert agent(are_whole, tmp_path, range(6), 2 * CHUNK)
    instance.shell("rm [0-9]")


@pytest.mark.needs_root
def test_a_writer_waits_until_a_full_source_has_room_again(up, tmp_path):
    with small_tmpfs(tmp_path / "small", "48m") as small:
        write(small / "ballast", noise(46 * CHUNK))
        instance = up("--buffer", small / "run", "run", *POOL)
        writing = instance.agent(1).start(write_shards, "run", range(8), 3 * CHUNK)
        assert not writing.is_done(within=4)
        (small / "ballast").unlink()
        writing.result()
        instance.down()
        assert are_whole(small / "run", range(8), 3 * CHUNK)
