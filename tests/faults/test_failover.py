"""With two copies and three nodes or more, a job goes on without a node."""

import contextlib
import fcntl
import mmap
import os
import time

import pytest

from harness import wait_until
from harness.faults import check, daemon_pid, stopped
from harness.files import CHUNK, error_of, noise, read, write
from harness.launched import LaunchedCluster
from harness.losses import lose_and_replace
from harness.trees import contents, lose_node, make_files

DEADLINE_S = 3
START = ["--copies", 2, "--deadline", f"{DEADLINE_S}s"]
NAMES = [f"file-{number}" for number in range(12)]


def hold(name):
    descriptor = os.open(name, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def test_nodes_are_lost_and_replaced_under_load(tmp_path):
    assert lose_and_replace(tmp_path, 3) > 20


@pytest.mark.parametrize(("access", "lost"), [("preload", 0), ("fuse", 2)])
def test_descriptors_locks_and_mappings_carry_on_and_the_lost_locks_end(up, access, lost):
    instance = up(*START, nodes=3, access=access)
    doomed, holder, rival = (instance.agent((lost + step) % 3) for step in range(3))
    size = 4 * CHUNK
    doomed(lambda: [write(name, noise(size)) for name in [*NAMES, "doomed"]])
    doomed(hold, "doomed")
    descriptors = holder(lambda: [hold(name) for name in NAMES])
    views = holder.keep(lambda: [mmap.mmap(it, size) for it in descriptors])
    holder(lambda: [view.write(b"before") for view in views])

    began = time.monotonic()
    lose_node(instance, lost)
    assert rival(lambda: {error_of(hold, name) for name in NAMES}) == {"EAGAIN"}
    rival(hold, "doomed")
    assert time.monotonic() - began < DEADLINE_S + 10
    holder(lambda: [os.pwrite(it, b"after", 3 * CHUNK) for it in descriptors])
    holder(lambda: [(view.write(b", mapped"), view.flush()) for view in views])
    expected = (
        b"before, mapped" + noise(size)[14 : 3 * CHUNK] + b"after" + noise(size)[3 * CHUNK + 5 :]
    )
    assert rival(lambda: all(read(name) == expected for name in NAMES))


def test_a_paused_node_changes_nothing_and_rejoins(up):
    instance = up(*START, nodes=3)
    sleeper, other = instance.agent(0), instance.agent(1)
    sleeper(lambda: [(write(name, b"old"), read(name)) for name in [*NAMES, "locked"]])
    descriptor = sleeper(hold, "locked")
    with stopped(daemon_pid(instance, 0)):
        other(lambda: [write(name, b"new") for name in NAMES])
        taken = other(hold, "locked")
        other(lambda: (os.write(taken, b"new"), os.close(taken)))
        reading = sleeper.start(lambda: {error_of(read, it) or read(it) for it in NAMES})
        time.sleep(0.2)
    assert reading.result() <= {b"new", "EIO"}
    assert sleeper(error_of, lambda: (os.write(descriptor, b"bad"), os.fsync(descriptor))) == "EIO"
    sleeper(error_of, os.close, descriptor)
    wait_until(lambda: not instance.status()["nodes"][0]["lost"], "the node to rejoin")
    assert sleeper(lambda: {read(name) for name in [*NAMES, "locked"]}) == {b"new"}
    sleeper(write, "locked", b"again")
    assert other(read, "locked") == b"again"
    check(instance)


def test_a_lack_of_room_for_second_copies_is_shown_until_it_ends(up):
    instance = up(*START, "--capacity", "48M", nodes=3)
    program = instance.agent(0)
    program(lambda: [write(str(number), noise(CHUNK)) for number in range(54)])
    lose_node(instance, 2)

    def table():
        return instance.mayfly("status", status=None).stdout

    wait_until(lambda: "no node has room for the second" in table(), "the lack to be shown", 30)
    assert "node 2: lost" in table()
    program(lambda: [os.unlink(str(number)) for number in range(30)])
    program(write, "more", noise(CHUNK))
    wait_until(lambda: "only one copy" not in table(), "second copies", 30)


def test_a_replacement_has_the_dataset_and_the_buffer_and_ends_the_job(tmp_path):
    (data := tmp_path / "data").mkdir()
    (run7 := tmp_path / "run7").mkdir()
    samples = make_files(data, 20, 3000, directories=2)
    write(run7 / "old", b"old")
    with LaunchedCluster(tmp_path, 3, *START, "--dataset", data, "--buffer", run7) as cluster:
        program = cluster.agent(1)
        program(lambda: [write(run7 / name, b"first") for name in NAMES])
        cluster.mayfly(1, "drain", "--wait")
        cluster.lose(0)
        program(lambda: [write(run7 / name, b"second") for name in NAMES[:6]])
        program(lambda: [os.unlink(run7 / name) for name in NAMES[6:]])
        cluster.replace(0)
        newcomer = cluster.agent(0)
        assert newcomer(contents, data) == samples
        newcomer(os.rename, run7 / "old", run7 / "moved")
        cluster.mayfly(0, "down")
    assert contents(run7) == dict.fromkeys(NAMES[:6], b"second") | {"moved": b"old"}


def test_a_second_daemon_does_not_displace_a_node_that_answers(tmp_path):
    with LaunchedCluster(tmp_path, 3, *START, "--barrier-deadline", "4s") as cluster:
        files = cluster.agent(1)(make_files, ".", 20, 3000)
        (other := tmp_path / "other").mkdir()
        (other / "secret").hardlink_to(tmp_path / "secret")
        with contextlib.ExitStack() as stack:
            twin = LaunchedCluster(other, 3, *cluster.options)
            stack.push(twin)
            twin.ports[:2] = cluster.ports[:2]
            assert twin.start(2).wait(30) == 1
        assert not any(node["lost"] for node in cluster.nodes())
        assert cluster.agent(2)(contents, ".") == files


def test_a_node_that_leaves_alone_ends_nothing(tmp_path):
    options = [*START, "--barrier-deadline", "3s", "--drain", ".", tmp_path / "out"]
    with LaunchedCluster(tmp_path, 3, *options) as cluster:
        program = cluster.agent(1)
        program(write, "before", b"1")
        cluster.launchers[0].terminate()
        assert cluster.launchers[0].wait(30) == 0
        program(write, "after", b"2")
        wait_until(lambda: (tmp_path / "out/after").exists(), "the drain to go on", 30)
        assert list((tmp_path / "scratch-0").iterdir()) == []


def test_a_lone_survivor_saves_what_it_has_beside_the_destination(up, tmp_path):
    instance = up(*START, nodes=3)
    program = instance.agent(1)
    program(lambda: [write(name, name.encode()) for name in NAMES])
    with stopped(daemon_pid(instance, 0)):
        lose_node(instance, 2)
        instance.exec(*instance.prefix(1)[:1], "stage-out", ".", tmp_path, node=1, status=1)
    saved = contents(tmp_path / ".mayfly-incomplete")
    assert os.listdir(tmp_path) == [".mayfly-incomplete"]
    assert saved and all(content == name.encode() for name, content in saved.items())
