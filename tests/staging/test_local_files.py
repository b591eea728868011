"""Files that are made below a drain stay on their writer's node."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from harness.commands import BINARY, run
from harness.faults import check, daemon_pid
from harness.files import CHUNK, noise, read, write
from harness.fronts import ACCESS_MODES
from harness.trees import lose_node
from harness.wire import RelayedCluster


def save(path, chunks, seed=0):
    write(path, noise(chunks * CHUNK, seed))


def is_saved(path, chunks, seed=0):
    return read(path) == noise(chunks * CHUNK, seed)


def stored_chunks(instance):
    return [node["stored_bytes"] // CHUNK for node in instance.status()["nodes"]]


def on_each(agents, function):
    """Calls `function(rank)` on all agents at once."""
    with ThreadPoolExecutor(len(agents)) as pool:
        return list(pool.map(lambda rank: agents[rank](function, rank), range(len(agents))))


def test_shards_are_written_and_drained_without_the_network(mayfly, tmp_path):
    # More than one range of the copy.
    chunks, out = 72, tmp_path / "out"
    with RelayedCluster(tmp_path, 4, "--drain", "ckpt", out) as cluster:
        agents = [cluster.agent(rank) for rank in range(4)]
        agents[0](os.makedirs, "ckpt/step-1")
        on_each(agents, lambda rank: save(f"ckpt/step-1/{rank}.tmp", chunks, rank))
        on_each(agents, lambda rank: os.rename(f"ckpt/step-1/{rank}.tmp", f"ckpt/step-1/{rank}"))
        run(BINARY, "drain", "--wait", "--name", cluster.names[0])
        assert all(is_saved(out / f"step-1/{rank}", chunks, rank) for rank in range(4))
        seen = [way for it in cluster.relays.values() for ways in it.connections for way in ways]
        share = sum(map(len, seen)) / (4 * chunks * CHUNK)
        print(f"{share:.1%} of the bytes have crossed the wire")
        assert share < 0.05


@pytest.mark.parametrize("access", ACCESS_MODES[:2])
def test_only_what_programs_make_below_a_drain_stays_and_all_can_read_it(up, tmp_path, access):
    save(tmp_path / "old", 16)
    instance = up("--drain", "run/ckpt", tmp_path / "out", nodes=4, access=access)
    agents = [instance.agent(rank) for rank in range(4)]
    agents[0](os.makedirs, "run/ckpt/step-1")
    agents[2](save, "run/ckpt/step-1/model", 16)
    assert stored_chunks(instance)[2] >= 15
    assert on_each(agents, lambda _: is_saved("run/ckpt/step-1/model", 16)) == [True] * 4

    agents[2](os.unlink, "run/ckpt/step-1/model")
    agents[2](save, "run/ckpt-notes", 16)
    instance.mayfly("stage-in", tmp_path / "old", "run/ckpt/old")
    wait_until(lambda: max(stored_chunks(instance)) <= 10, "the other files to be spread")


def test_a_restarted_daemon_goes_on_keeping_files(up, tmp_path):
    instance = up("--drain", ".", tmp_path, nodes=3)
    os.kill(daemon_pid(instance, 2), signal.SIGKILL)
    instance.agent(2)(save, "model", 12)
    assert stored_chunks(instance)[2] >= 11


def test_a_file_may_be_larger_than_its_node(up, tmp_path):
    instance = up("--capacity", "24M", "--drain", ".", tmp_path, nodes=4)
    instance.agent(1)(save, "model", 80)
    assert instance.agent(3)(is_saved, "model", 80)
    instance.drain()
    assert is_saved(tmp_path / "model", 80)
    check(instance)


def test_with_two_copies_a_file_outlives_its_writers_node(up, tmp_path):
    options = ["--copies", 2, "--deadline", "2s", "--drain", "ckpt", tmp_path / "drained"]
    instance = up(*options, nodes=4)
    writer = instance.agent(2)
    writer(os.mkdir, "ckpt")
    writer(save, "ckpt/model", 12)
    assert stored_chunks(instance)[2] >= 11
    lose_node(instance, 2)
    assert instance.agent(1)(is_saved, "ckpt/model", 12)
    instance.mayfly("stage-out", "ckpt", tmp_path / "out")
    assert is_saved(tmp_path / "out/model", 12)
    instance.down()
    assert is_saved(tmp_path / "drained/model", 12)
