"""What the deciding thread asks of a disk, and which bytes it moves, as strace sees it."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess

import pytest

from harness.faults import check, daemon_pid
from harness.files import CHUNK, map_file, noise, read, store, write
from harness.trees import contents, make_files

# The kernel answers these from memory, or refuses.
NEVER_WAITS = re.compile(
    r"^(close|fcntl|fstat|statfs|fstatfs)\(|^statx\(\d+<[^>]*>, (\"\"|NULL),"
    r"|RESOLVE_CACHED|resolve=0x20\b|RWF_NOWAIT"
)


@contextlib.contextmanager
def traced(pid, log):
    """Traces the first thread alone."""
    tracer = subprocess.Popen(
        ["strace", "-y", "-s", "0", "-o", log, "-e", "trace=%file,%desc", "-p", str(pid)],
        stderr=subprocess.PIPE,
    )
    try:
        assert b"attached" in tracer.stderr.readline()
        yield
    finally:
        tracer.send_signal(signal.SIGINT)
        tracer.communicate()


def make_tree(top, count):
    for number in range(count):
        os.makedirs(f"{top}/{number % 7}", exist_ok=True)
        write(f"{top}/{number % 7}/{'long-name' * 25}{number}", noise(100, number))


def change_tree(top):
    for number, name in enumerate(sorted(os.listdir(f"{top}/0"))):
        os.setxattr(f"{top}/0/{name}", "user.note", b"x")
        with open(f"{top}/0/{name}", "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(50)
        os.rename(f"{top}/0/{name}", f"{top}/1/{number}")
    shutil.rmtree(f"{top}/2")


def change_shard(name):
    write(name, noise(6 * CHUNK, 1))
    with map_file(name) as view:
        store(view, 0, b"m")
    return read(name)[:1]


@pytest.mark.needs_root
def test_it_never_waits_for_scratch_whatever_outgrows_memory(disks, monkeypatch, tmp_path, up):
    (tmp_path / "source").mkdir()
    dataset = make_files(tmp_path / "source", 50, 800_000)
    first, second = disks("first"), disks("second")
    monkeypatch.setattr("tempfile.tempdir", str(first))
    instance = up(
        *("--scratch", second, "--memory", "16M", "--capacity", "24M", "--copies", 2),
        *("--dataset", tmp_path / "source", "data"),
        *("--drain", "out", tmp_path / "out", "--drain-deletes"),
        access="both",
    )
    one, other, fuse = instance.agent(0), instance.agent(1), instance.mount_on(0)
    with traced(daemon_pid(instance, 0), tmp_path / "trace"):
        one(make_tree, "out", 400)
        other(change_tree, "out")
        assert one(contents, "data") == contents(fuse / "data") == dataset
        assert one(change_shard, "out/shard") == other(change_shard, "out/shard") == b"m"
        assert change_shard(fuse / "out/shard") == b"m"
        instance.mayfly("drain", "--wait")
        assert contents(tmp_path / "out") == contents(fuse / "out")
        check(instance)
    assert list(first.rglob("records.redb")) and list(first.rglob("ledger-*"))
    calls = (tmp_path / "trace").read_text().splitlines()
    on_scratch = [call for call in calls if str(first) in call or str(second) in call]
    assert len(on_scratch) > 100
    assert [call for call in on_scratch if not NEVER_WAITS.search(call)][:20] == []


@pytest.mark.needs_root
@pytest.mark.parametrize("nodes", [1, 2])
def test_other_threads_move_a_large_file_through_fuse(tmp_path, up, nodes):
    instance, data = up(access="fuse", nodes=nodes), noise(32 * CHUNK + 5, 1)
    shard = instance.mount_on(0) / "shard"
    with traced(daemon_pid(instance, 0), tmp_path / "trace"):
        write(shard, data)
        with open(shard, "rb", buffering=0) as file:
            assert b"".join(iter(lambda: file.read(64 << 10), b"")) == data
    calls = (tmp_path / "trace").read_text()
    moved = re.findall(r"^p?(?:read|write)\w*\(\d+</.* = (\d+)$", calls, re.MULTILINE)
    assert 0 < sum(map(int, moved)) < len(data) / 8
