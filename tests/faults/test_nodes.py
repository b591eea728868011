"""Nodes that are slow, silent or lost. The tests of staging and Slurm lose nodes too."""

import os
import signal
import threading
import time

import pytest

from harness import wait_until
from harness.faults import check, daemon_pid, stopped
from harness.files import CHUNK, error_of, noise, read, write
from harness.trees import contents, lose_node, make_files

DEADLINE_S = 4


def timed(function, *arguments):
    began = time.monotonic()
    return error_of(function, *arguments), time.monotonic() - began


def test_a_silent_node_fails_only_the_calls_that_need_it_until_it_is_back(up):
    instance = up("--deadline", f"{DEADLINE_S}s", nodes=3)
    program, stranded = instance.agent(1), instance.agent(2)
    instance.shell("for name in $(seq 30); do echo $name > $name; done")
    # An inode's number starts with the rank of its owner.
    owners = {str(name): program(os.stat, str(name)).st_ino >> 48 for name in range(1, 31)}
    needy = [name for name, owner in owners.items() if owner == 2]
    others = [name for name, owner in owners.items() if owner != 2]

    with stopped(daemon_pid(instance, 2)):
        waiting = stranded.start(error_of, read, others[0])
        error, seconds = program(timed, read, needy[0])
        assert error == "EIO" and DEADLINE_S / 2 < seconds < 2 * DEADLINE_S
        later = program(lambda: [timed(read, name) for name in needy])
        assert {error for error, _ in later} == {"EIO"}
        assert sum(seconds for _, seconds in later) < DEADLINE_S
        for name in others:
            assert program(read, name) == f"{name}\n".encode()
            program(write, name, b"new")
        assert waiting.result() == "EIO"
        assert [node["state"] for node in instance.status()["nodes"]] == ["up", "up", "down"]

    wait_until(lambda: program(error_of, read, needy[0]) is None, "the node to be back")
    wait_until(lambda: stranded(error_of, read, others[0]) is None, "its programs to be served")
    assert {stranded(read, name) for name in others} == {b"new"}
    check(instance)


def test_a_slow_node_is_flagged_and_fails_nothing(up):
    instance = up()
    program, pid = instance.agent(0), daemon_pid(instance, 1)

    def is_flagged_after(pause_s):
        os.kill(pid, signal.SIGSTOP)
        waking = threading.Timer(pause_s, os.kill, [pid, signal.SIGCONT])
        waking.start()
        node = instance.status()["nodes"][1]
        waking.join()
        return (node["state"], node["slow"]) == ("up", True)

    writing = program.start(write, "file", noise(12 * CHUNK))
    # On a crowded machine, `status` takes a while to ask.
    assert any(map(is_flagged_after, [2, 3.5, 5, 7]))
    writing.result()
    assert instance.agent(1)(read, "file") == noise(12 * CHUNK)


def fill():
    files = make_files(".", 40, 3000, directories=4) | {"large": noise(9 * CHUNK + 1)}
    write("draft", files["large"])
    os.rename("draft", "large")
    os.rename("0/0", "1/moved")
    os.link("1/1", "2/linked")
    os.truncate("2/2", 100)
    os.unlink("3/3")
    os.symlink("large", "pointer")
    os.setxattr("large", "user.step", b"100")
    return contents(".")


def try_changes(files):
    """Returns the files as they must be afterwards. A change that fails may take effect."""
    errors = set()
    for name in sorted(files.keys() - {"large", "pointer", "1/1", "2/linked"}):
        if error := error_of(write, name, b"changed"):
            errors.add(error)
            assert read(name) in (files[name], b"", b"changed")
            files[name] = read(name)
        else:
            files[name] = b"changed"
    assert errors == {"EIO"}
    return files


@pytest.mark.parametrize("lost", range(2))
def test_one_of_two_nodes_has_all_that_was_committed(up, tmp_path, lost):
    instance = up("--copies", 2, "--deadline", f"{DEADLINE_S}s")
    files = instance.agent(lost)(fill)
    survivor = instance.agent(1 - lost)

    lose_node(instance, lost)
    assert survivor(contents, ".") == files
    assert survivor(os.getxattr, "pointer", "user.step") == b"100"
    files = survivor(try_changes, files)

    instance.mayfly("stage-out", ".", tmp_path)
    assert contents(tmp_path) == files
    report = check(instance, status=1)
    assert report["damaged"] == []
    assert report["unchecked"] and all(f"node {lost} " in line for line in report["unchecked"])


@pytest.mark.parametrize("lost", range(3))
def test_two_copies_outlast_the_loss_of_any_node_and_then_of_another(up, tmp_path, lost):
    instance = up("--copies", 2, "--deadline", f"{DEADLINE_S}s", nodes=3)
    files = instance.agent(lost)(fill)
    first, second = (instance.agent((lost + step) % 3) for step in (1, 2))

    lose_node(instance, lost)
    readings = [node.start(contents, ".") for node in (first, second)]
    assert [reading.result() for reading in readings] == [files] * 2
    assert first(os.getxattr, "pointer", "user.step") == b"100"
    changed = files.keys() - {"large", "pointer", "1/1", "2/linked"}
    first(lambda: [write(name, b"changed") for name in changed])
    files |= dict.fromkeys(changed, b"changed")
    assert second(contents, ".") == files

    wait_until(lambda: "one copy" not in instance.mayfly("status", status=None).stdout, "copies")
    check(instance)
    lose_node(instance, (lost + 1) % 3)
    instance.mayfly("stage-out", ".", tmp_path)
    assert contents(tmp_path) == files
