"""Daemons that are killed and started again, under programs on the shim."""

import fcntl
import itertools
import mmap
import os
import random
import signal
import time
from pathlib import Path

import pytest

from harness import wait_until
from harness.faults import check, daemon_log, daemon_pid, stopped
from harness.files import CHUNK, PAGE, error_of, names, noise, range_lock, read, write

SIZES = (0, 100, 5000, 5000, 110_000, 110_000, CHUNK + 5000)
KEPT_ROUNDS = 10


def content(worker, turn):
    return noise(SIZES[turn % len(SIZES)], seed=worker * 1_000_000 + turn)


def record(worker, turn):
    return f"{worker} {turn}".ljust(99).encode() + b"\n"


def work(signals, worker):
    """Every call has to succeed, and to take effect once. Returns the number of rounds."""
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    for turn in itertools.count():
        if (signals / "stop").exists():
            return turn
        (signals / "progress").touch()
        draft, name = f"drafts/{worker}-{turn}", f"done/{worker}-{turn}"
        os.mkdir(draft)
        with open(f"{draft}/part", "xb") as file:
            file.write(content(worker, turn))
        os.rename(f"{draft}/part", f"{draft}/data")
        os.rename(draft, name)
        write(f"state-{worker}", record(worker, turn))
        os.link(f"{name}/data", f"next-{worker}")
        os.rename(f"next-{worker}", f"latest-{worker}")
        os.write(log, record(worker, turn))
        assert read(f"latest-{worker}") == content(worker, turn)
        if turn >= KEPT_ROUNDS:
            os.unlink(f"done/{worker}-{turn - KEPT_ROUNDS}/data")
            os.rmdir(f"done/{worker}-{turn - KEPT_ROUNDS}")


def verify(rounds):
    assert names("drafts") == []
    kept = [
        (worker, turn) for worker, end in enumerate(rounds) for turn in range(end)[-KEPT_ROUNDS:]
    ]
    assert names("done") == sorted(f"{worker}-{turn}" for worker, turn in kept)
    for worker, turn in kept:
        assert names(f"done/{worker}-{turn}") == ["data"]
        assert read(f"done/{worker}-{turn}/data") == content(worker, turn)
    records = read("log").splitlines(keepends=True)
    assert len(records) == sum(rounds)
    for worker, end in enumerate(rounds):
        own = [line for line in records if line.startswith(f"{worker} ".encode())]
        assert own == [record(worker, turn) for turn in range(end)]
        assert read(f"state-{worker}") == record(worker, end - 1)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("copies", "kills"), [(1, 100), (2, 25)])
def test_random_kills_lose_nothing_that_was_acknowledged(up, tmp_path, copies, kills):
    instance = up("--copies", copies, "--memory", "16M", nodes=3)
    instance.shell("mkdir drafts done; touch log")
    nodes = [instance.agent(rank) for rank in range(3)]
    workers = [node.start(work, tmp_path, rank) for rank, node in enumerate(nodes)]
    chance, killed = random.Random(copies), set()

    def has_progressed():
        return (tmp_path / "progress").exists() or any(worker.is_done() for worker in workers)

    while len(killed) < kills and not any(worker.is_done() for worker in workers):
        pids = [node["pid"] for node in instance.status()["nodes"] if node["pid"]]
        # Kills that follow each other too closely would leave no work to lose.
        (tmp_path / "progress").unlink(missing_ok=True)
        wait_until(has_progressed, "the workers to go on", 60)
        for pid in chance.sample(pids, min(len(pids), chance.choice([1, 1, 1, 2, 3]))):
            time.sleep(chance.uniform(0, 0.06))
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
    (tmp_path / "stop").touch()
    rounds = [worker.result() for worker in workers]
    assert len(killed) >= kills and min(rounds) > 0
    for node in nodes:
        node(verify, rounds)
    assert check(instance)["repaired"] == []


def test_open_files_locks_and_mappings_outlast_a_restart_of_every_daemon(up):
    instance = up()
    holder, other = instance.agent(0), instance.agent(1)
    data = noise(3 * CHUNK)
    holder(os.mkdir, "folder")
    for agent in (holder, other):
        agent(os.chdir, "folder")
    for name in ("unlinked", "mapped", "flocked", "ranged"):
        other(write, name, data)
    unlinked, mapped, flocked, ranged, written = (
        holder(os.open, name, os.O_RDWR | os.O_CREAT)
        for name in ("unlinked", "mapped", "flocked", "ranged", "written")
    )
    other(os.unlink, "unlinked")
    view = holder.keep(mmap.mmap, mapped, 0)
    holder(fcntl.flock, flocked, fcntl.LOCK_EX)
    holder(range_lock, ranged, fcntl.F_SETLK, fcntl.F_WRLCK, 10, 10)
    holder(os.read, unlinked, 100)
    holder(lambda: view.__setitem__(slice(CHUNK, CHUNK + 6), b"before"))

    pids = [daemon_pid(instance, rank) for rank in range(2)]
    holder(os.write, written, data)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)

    assert holder(os.read, unlinked, 3 * CHUNK) == data[100:]
    holder(os.write, written, b"after")
    holder(os.close, written)
    assert other(read, "written") == data + b"after"
    holder(lambda: (view.__setitem__(slice(PAGE, PAGE + 5), b"after"), view.flush()))
    changed = data[:PAGE] + b"after" + data[PAGE + 5 : CHUNK] + b"before" + data[CHUNK + 6 :]
    assert other(read, "mapped") == changed

    rivals = [other(os.open, name, os.O_RDWR) for name in ("flocked", "ranged")]

    def try_locks():
        return [
            error_of(fcntl.flock, rivals[0], fcntl.LOCK_EX | fcntl.LOCK_NB),
            error_of(range_lock, rivals[1], fcntl.F_SETLK, fcntl.F_WRLCK, 15, 1),
        ]

    assert other(try_locks) == ["EAGAIN"] * 2
    holder.kill()
    assert other(try_locks) == [None] * 2
    assert not set(pids) & {node["pid"] for node in instance.status()["nodes"]}


def test_a_daemon_with_a_damaged_journal_stays_down_and_says_why(up):
    instance = up("--deadline", "2s")
    log, program = daemon_log(instance), instance.agent(1)
    program(lambda: [write(str(number)) for number in range(20)])
    node = instance.status()["nodes"][1]
    with stopped(node["pid"]):
        (journal,) = Path(node["scratch"]).glob("journal.*")
        with open(journal, "r+b") as file:
            file.seek(100)
            file.write(b"damage")
        os.kill(node["pid"], signal.SIGKILL)
    wait_until(lambda: f"{journal} is damaged" in log.read_text(), "the reason in the log")
    assert program(error_of, os.listdir, ".") == "EIO"
    assert [node["state"] for node in instance.status()["nodes"]] == ["up", "down"]
