"""Scratch on several devices, and disks that stall, fill up or fail."""

import contextlib
import json
import mmap
import os
import secrets
import signal
import time
from pathlib import Path

import pytest

from harness import BINARY, run, undocumented, wait_until
from harness.agent import Agent
from harness.disks import break_disk, frozen, slow_journal
from harness.faults import check, daemon_pid, kill_all
from harness.files import CHUNK, error_of, map_file, noise, read, store, write
from harness.fronts import ACCESS_MODES
from harness.launched import LaunchedCluster
from harness.sandbox import Sandbox
from harness.trees import contents, make_files


def also(*directories):
    return [word for directory in directories for word in ("--scratch", directory)]


def devices(instance, rank=0):
    return instance.status()["nodes"][rank]["devices"]


def save_shards(prefix, count, chunks=4):
    for number in range(count):
        write(f"{prefix}-{number}", noise(chunks * CHUNK, number))


def shard_errors(prefix, count, chunks=4):
    def verify(number):
        assert read(f"{prefix}-{number}") == noise(chunks * CHUNK, number)

    return [error_of(verify, number) for number in range(count)]


@pytest.mark.parametrize("access", ACCESS_MODES)
def test_files_are_spread_and_work_on_every_device(up, tmp_path, access):
    (tmp_path / "source").mkdir()
    dataset = make_files(tmp_path / "source", 9, 5000)
    further = [tmp_path / "second", tmp_path / "missing/third"]
    instance = up(*also(*further), "--dataset", tmp_path / "source", "data", nodes=1, access=access)
    program = instance.agent()
    program(save_shards, "shard", 6)
    assert [it["written_bytes"] // CHUNK for it in devices(instance)] == [8, 8, 8]
    assert undocumented(instance.status(), "monitoring.md") == set()
    assert str(further[1]) in instance.mayfly("status").stdout

    # Each kind of descriptor is known again after exec.
    script = """for n in 0 1 2; do
        (echo old; /bin/echo new) > log$n; /bin/echo more >> log$n; cat < log$n
        cp /bin/echo echo$n; ./echo$n ran
    done"""
    assert instance.shell(script) == "old\nnew\nmore\nran\n" * 3
    assert program(contents, "data") == program(contents, "data") == dataset
    assert (
        program(lambda: [map_file(f"shard-{n}")[:] == noise(4 * CHUNK, n) for n in range(3)])
        == [True] * 3
    )
    os.kill(daemon_pid(instance, 0), signal.SIGKILL)
    daemon_pid(instance, 0)
    assert instance.agent()(shard_errors, "shard", 6) == [None] * 6
    check(instance)

    instance.shell("rm shard-*")
    large = lambda: [it for it in tmp_path.rglob("backing/*") if it.stat().st_size > CHUNK]  # noqa: E731
    wait_until(lambda: not large(), "the shards to be freed")
    instance.down()
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_device_is_named_once(mayfly, tmp_path):
    refusal = run(mayfly, "run", *also(tmp_path, tmp_path / "."), "--", "true", status=125)
    assert "named twice" in refusal.stderr


@pytest.mark.needs_root
def test_a_full_device_takes_no_other_with_it(disks, up):
    instance = up(*also(small := disks("small", 64)), nodes=1)
    program = instance.agent()
    assert error_of(write, small / "other", bytes(64 * CHUNK)) == "ENOSPC"
    program(save_shards, "shard", 6)
    assert program(shard_errors, "shard", 6) == [None] * 6
    assert [(it["written_bytes"], it["errors"]) for it in devices(instance)] == [
        (24 * CHUNK, 0),
        (0, 0),
    ]


@pytest.mark.needs_root
@pytest.mark.parametrize("copies", [1, 2])
def test_a_failed_device_takes_only_its_own_files(disks, tmp_path, copies):
    failing = disks("failing")
    name = ["--name", f"test-{secrets.token_hex(4)}"]
    # Both would otherwise count on a disk that is many times larger.
    start = [*also(disks("first"), failing), "--nodes", 2, "--copies", copies]
    run(BINARY, "up", *name, *start, "--access", "preload", "--mount", tmp_path / "mount")
    program = Agent([str(BINARY), "exec", *name, "--"])
    try:
        program(os.chdir, tmp_path / "mount")
        program(save_shards, "old", 8, 1)
        break_disk(failing)
        assert set(program(shard_errors, "old", 8, 1)) == {None, "EIO"}
        program(save_shards, "new", 8)
        assert program(shard_errors, "new", 8) == [None] * 8
        program(lambda: [os.unlink(f"old-{number}") for number in range(8)])
        for node in json.loads(run(BINARY, "status", "--json", *name).stdout)["nodes"]:
            assert [it["errors"] > 0 for it in node["devices"]] == [False, True]
        assert "a device is failing" in run(BINARY, "status", *name).stdout
    finally:
        program.kill()
        run(BINARY, "down", *name, status=None)
    assert [path.name for path in (tmp_path / "first").iterdir()] == ["lost+found"]


@pytest.fixture
def box(public_path):
    """For root, who owns the disks."""
    return Sandbox([BINARY], public_path)


@contextlib.contextmanager
def on_disks(box, scratches, *options):
    """A program in an instance whose results go to `out`."""
    box("up", *also(*scratches), "--access", "preload", "--stage-out", ".", "out", *options)
    program = Agent(["env", f"MAYFLY_RUNTIME_DIR={box.runtime}", str(BINARY), "exec", "--"])
    try:
        program(lambda: os.chdir(os.environ["MAYFLY_MOUNT"]))
        yield program
    finally:
        program.kill()
        box("down", "--discard", status=None)


def fill_disk(point):
    assert error_of(write, point / "other", bytes(256 * CHUNK)) == "ENOSPC"


def make_names(prefix, count):
    for number in range(count):
        os.symlink(str(number), f"{prefix}-{number}")


def left_in(*points):
    return {path.name for point in points for path in point.iterdir()} - {"lost+found", "other"}


@pytest.mark.needs_root
@pytest.mark.parametrize("harm", [break_disk, fill_disk])
def test_the_records_outlast_one_drive_after_another(disks, box, harm):
    scratches = [disks(name) for name in ("first", "second", "third")]
    with on_disks(box, scratches, "--memory", "16M") as program:
        # Enough for several checkpoints, before a restart and after it.
        program(make_names, "early", 2000)
        os.kill(box.status()["nodes"][0]["pid"], signal.SIGKILL)
        program(make_names, "late", 2000)
        program(save_shards, "old", 6, 1)
        logs = [program(os.open, f"log-{n}", os.O_CREAT | os.O_RDWR) for n in range(3)]
        for count, point in enumerate(scratches[:2], 1):
            harm(point)
            program(save_shards, f"new{count}", 4)
            assert program(shard_errors, f"new{count}", 4) == [None] * 4
            lost = 2 * count if harm is break_disk else 0
            errors = program(shard_errors, "old", 6, 1)
            assert (errors.count("EIO"), errors.count(None)) == (lost, 6 - lost)
        for prefix in ("early", "late"):
            targets = program(lambda it: [os.readlink(f"{it}-{n}") for n in range(2000)], prefix)
            assert targets == [str(number) for number in range(2000)]
        # This one lies on the third drive, and has stayed open.
        program(lambda: (os.write(logs[2], b"on"), os.fsync(logs[2])))
        assert program(os.pread, logs[2], 9, 0) == program(read, "log-2") == b"on"
    assert left_in(*scratches[2 if harm is break_disk else 0 :]) == set()


@pytest.mark.needs_root
@pytest.mark.parametrize("harm", ["fill", "break", "remove"])
def test_results_are_rescued_after_the_records_have_moved(disks, box, harm):
    scratches = first, *others = [disks(name) for name in ("first", "second", "third")]
    with on_disks(box, scratches) as program:
        (fill_disk if harm == "fill" else break_disk)(first)
        program(save_shards, "shard", 4)
        if harm == "remove":
            run("mount", "-t", "tmpfs", "new", first)
        program.kill()
        kill_all(box.processes())
        box("list", "--scratch", others[0])
        box("rescue", "default", status=None if harm == "break" else 0)
        if harm == "remove":
            run("umount", first)
    assert contents(box.work / "out") == {f"shard-{n}": noise(4 * CHUNK, n) for n in range(4)}
    assert left_in(*others) == set()


@pytest.mark.needs_root
@pytest.mark.parametrize("first", ["read", "write"])
def test_a_job_goes_on_without_a_node_whose_only_device_fails(disks, tmp_path, first):
    failing = disks("scratch-1")
    with LaunchedCluster(tmp_path, 3, "--copies", 2, "--deadline", "2s") as cluster:
        writer, reader = cluster.agent(0), cluster.agent(2)
        writer(save_shards, "old", 8)
        break_disk(failing)
        if first == "read":
            assert reader(shard_errors, "old", 8) == [None] * 8
        writer(save_shards, "new", 8)
        assert reader(lambda: shard_errors("old", 8) + shard_errors("new", 8)) == [None] * 16
        assert [node["lost"] for node in cluster.nodes()] == [False, True, False]


@pytest.mark.needs_root
def test_no_write_fails_before_a_node_knows_that_its_journal_has(disks, tmp_path):
    failing = disks("scratch-1")
    with LaunchedCluster(tmp_path, 3, "--copies", 2, "--deadline", "2s") as cluster:
        writer, pid = cluster.agent(0), cluster.pids()[1]
        descriptor = writer(os.open, "new-0", os.O_CREAT | os.O_WRONLY)
        writer(save_shards, "old", 2)
        with slow_journal(pid):
            break_disk(failing)
            writer(lambda: os.write(descriptor, noise(12 * CHUNK, 0)))
            writer(os.close, descriptor)
        assert cluster.agent(2)(shard_errors, "new", 1, 12) == [None]


@pytest.mark.needs_root
@pytest.mark.parametrize("access", ["preload", "fuse"])
def test_a_disk_that_stalls_for_many_deadlines_is_only_slow(disks, monkeypatch, up, access):
    stalling = disks("stalling")
    monkeypatch.setattr("tempfile.tempdir", str(stalling))
    instance = up("--deadline", "2s", "--copies", 2, nodes=3, access=access)
    programs, pids = [instance.agent(0), instance.agent(1)], [daemon_pid(instance, 0)]
    with frozen(stalling):
        calls = [it.start(save_shards, f"shard-{rank}", 2) for rank, it in enumerate(programs)]
        # Longer than the supervisor would wait for a daemon that hangs, too.
        time.sleep(16)
    assert [call.result() for call in calls] == [None, None]
    assert instance.agent(2)(shard_errors, "shard-1", 2) == [None, None]
    assert [daemon_pid(instance, 0)] == pids
    check(instance)


@pytest.mark.needs_root
def test_a_daemon_answers_while_changes_of_every_kind_wait_for_its_disk(disks, monkeypatch, up):
    stalling = disks("stalling")
    monkeypatch.setattr("tempfile.tempdir", str(stalling))
    instance = up("--deadline", "10s", nodes=2, access="preload")
    reader, *programs = (instance.agent(rank % 2) for rank in range(7))
    reader(save_shards, "shard", 4)
    files = [it(os.open, f"shard-{n % 2}", os.O_RDWR) for n, it in enumerate(programs[:2])]
    views = [it.keep(mmap.mmap, it(os.open, "shard-2", os.O_RDWR), 0) for it in programs[2:4]]
    for number, (program, view) in enumerate(zip(programs[2:4], views, strict=True)):
        program(store, view, number, b"m")
    reader(os.symlink, "target", "link")
    changes = [
        (lambda: (os.pwrite(files[0], bytes(4 * CHUNK), 0), os.fsync(files[0])),),
        (os.ftruncate, files[1], 1),
        *((mmap.mmap.flush, view) for view in views),
        (os.unlink, "shard-3"),
        (make_names, "new", 20),
    ]
    pids = [daemon_pid(instance, rank) for rank in range(2)]
    with frozen(stalling):
        calls = [it.start(*change) for it, change in zip(programs, changes, strict=True)]
        for _ in range(20):
            time.sleep(0.05)
            states = [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in pids]
            assert "D" not in states
            assert reader(os.readlink, "link") == "target"
        assert [node["pid"] for node in instance.status()["nodes"]] == pids
    for call in calls:
        call.result()
    assert reader(read, "shard-2")[:2] == b"mm"
    check(instance)
