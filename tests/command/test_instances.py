"""Instances on one machine: finding them, who can reach them, and what happens to their daemons."""

import os
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest

from harness import (
    as_ordinary_user,
    is_running,
    run,
    wait_until,
)
from harness.sandbox import OWN_FAILURE, script


def test_a_name_or_a_mount_in_use_is_refused(box):
    box("up", "--name", "first", "--mount", "bb")
    assert "name first is in use" in box("up", "--name", "first", status=1).stderr
    assert "bb is in use" in box("up", "--name", "second", "--mount", "bb", status=1).stderr
    assert "first" in box("status", "--name", "frist", status=1).stderr
    box("exec", "--name", "first", *script("echo 1 > bb/a"))
    box("down", "--name", "first")


def test_commands_inside_an_instance_find_it(box):
    (box.work / "source").write_text("text")
    mayfly = box.words[-1]
    inside = f"""
        {mayfly} stage-in source "$MAYFLY_MOUNT/a"
        {mayfly} exec --node 1 -- sh -c 'mv "$MAYFLY_MOUNT/a" "$MAYFLY_MOUNT/b"; echo "$LD_PRELOAD"'
        {mayfly} stage-out b copy
        {mayfly} status"""
    lines = box("run", "--nodes", 2, "--name", "outer", *script(inside)).stdout.splitlines()
    assert lines[0].count("libmayfly") == 1
    assert lines[1].startswith("outer at ")
    assert [line.split()[:2] for line in lines[3:5]] == [["0", "up"], ["1", "up"]]
    assert (box.work / "copy").read_text() == "text"


def test_env_attaches_a_shell_and_keeps_other_preloads(box):
    box("up", "--nodes", 2, "--access", "preload", "--mount", "it's a $mount")
    box("exec", *script('echo hello > "$MAYFLY_MOUNT/a"'))
    exports = box("env", "--node", 1, env={"LD_PRELOAD": "libm.so.6"}).stdout
    shell = run(
        *as_ordinary_user(), "sh", "-c", f'{exports} cat "$MAYFLY_MOUNT/a"; echo $LD_PRELOAD'
    )
    assert shell.stdout.startswith("hello\nlibm.so.6:/")
    assert "no node 2" in box("exec", "--node", 2, "--", "true", status=OWN_FAILURE).stderr
    box("down")


def listening_addresses(pid):
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [row.split() for name in ("tcp", "tcp6") for row in open(f"/proc/net/{name}")]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_only_the_owner_and_only_loopback_can_reach_an_instance(box):
    box("up", "--nodes", 2, "--access", "preload")
    (directory,) = box.runtime.iterdir()
    for node in box.status()["nodes"]:
        (address,) = listening_addresses(node["pid"])
        assert address.startswith("0100007F:")
        for private in (directory, directory / str(node["rank"]), Path(node["scratch"])):
            assert stat.S_IMODE(private.stat().st_mode) == 0o700
        assert stat.S_IMODE((directory / str(node["rank"]) / "control").stat().st_mode) == 0o600
    box("down")


@pytest.mark.needs_root
def test_the_control_socket_turns_away_another_user(box):
    box("up")
    (path,) = box.runtime.glob("*/0/control")
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(10)
        control.connect(str(path))
        assert control.recv(100) == b""
    box("down")


@pytest.mark.needs_root
def test_the_shim_is_put_where_it_can_be_loaded(box):
    noexec = f'mount -t tmpfs -o noexec none {box.runtime}; exec "$@"'
    box.words = ["unshare", "--mount", "sh", "-ec", noexec, "sh", *box.words]
    write = script('echo 1 > "$MAYFLY_MOUNT/a"; echo "$LD_PRELOAD"')
    ran = box("run", "--access", "preload", "--stage-out", "a", "a", *write)
    assert Path(ran.stdout).is_relative_to(box.temporary)
    assert (box.work / "a").read_text() == "1\n"


def test_a_killed_daemon_comes_back_unless_its_scratch_is_gone(box):
    box("up", "--nodes", 2, "--access", "preload", "--deadline", "2s")
    box("exec", *script('cd "$MAYFLY_MOUNT"; for n in $(seq 20); do echo $n > $n; done'))
    first = box.status()["nodes"][0]
    port = listening_addresses(first["pid"])
    os.kill(first["pid"], signal.SIGKILL)
    again = wait_until(
        lambda: {box.status()["nodes"][0]["pid"]} - {None, first["pid"]}, "a restart"
    )
    (pid,) = again
    assert listening_addresses(pid) == port
    assert box("exec", *script('cat "$MAYFLY_MOUNT"/* | wc -l')).stdout == "20\n"

    os.kill(pid, signal.SIGSTOP)
    run("rm", "-r", first["scratch"])
    os.kill(pid, signal.SIGKILL)
    log = next(box.runtime.glob("*/log"))
    wait_until(lambda: "is gone" in log.read_text(), "the keeper to give up")
    assert [node["state"] for node in box.status()["nodes"]] == ["down", "up"]
    box("down")


def test_a_stopped_daemon_holds_up_neither_status_nor_down(box):
    box("up", "--nodes", 3)
    os.kill(box.status()["nodes"][0]["pid"], signal.SIGSTOP)
    assert [node["state"] for node in box.status()["nodes"]] == ["down", "up", "up"]
    box("down")
    assert box.leftovers() == []


def test_what_a_killed_instance_leaves_goes_with_the_next_start(box):
    box("up", "--name", "victim", "--nodes", 2)
    processes = box.processes()
    for sent in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes:
            os.kill(pid, sent)
    wait_until(lambda: not any(map(is_running, processes)), "the processes to end")
    assert "was killed" in box("status", "--name", "victim", status=1).stderr
    box("run", "--", "true")
    assert box.leftovers() == []


def test_sixty_four_daemons_serve_under_a_low_limit_of_open_files(box):
    box.words = ["prlimit", "--nofile=128:", *box.words]
    box("up", "--nodes", 64, "--access", "preload")
    assert [node["state"] for node in box.status()["nodes"]] == ["up"] * 64
    box("down")


def test_names_and_bytes_spread_over_four_nodes(up):
    instance = up(nodes=4)
    create = "import os\nos.mkdir('d')\nfor n in range(4000): open(f'd/{n:05}.png', 'w').close()"
    instance.shell(f'{sys.executable} -c "{create}"')
    entries = [node["entries"] for node in instance.status()["nodes"]]
    assert sum(entries) >= 4000
    assert all(0.15 < share / sum(entries) < 0.35 for share in entries), entries

    instance.shell("dd if=<(yes) of=big bs=1M count=512 iflag=fullblock conv=fsync")
    stored = [node["stored_bytes"] for node in instance.status()["nodes"]]
    assert sum(stored) >= 512 << 20
    assert all(0.15 < share / sum(stored) < 0.35 for share in stored), stored
