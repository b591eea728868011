"""The command on one machine: starting, attaching, staging at both ends, and leaving nothing."""

import os
import pty
import re
import secrets
import shlex
import shutil
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest

from harness import (
    REPOSITORY,
    as_ordinary_user,
    is_running,
    run,
    wait_until,
)
from harness.commands import with_huge_pages
from harness.sandbox import OWN_FAILURE, free_ports, script, waiting_script


def test_run_stages_in_runs_and_stages_out(box):
    (box.work / "images").mkdir()
    (box.work / "images/a").write_text("pixels")
    mount = box.work / "new/bb"
    ran = box(
        *["run", "--nodes", 4, "--access", "preload", "--mount", mount],
        *["--stage-in", "./images/", "data", "--stage-out", mount / "ckpt/", "results"],
        *["--manifest", "sums"],
        *script(f"mkdir {mount}/ckpt; tr a-z A-Z < {mount}/data/a > {mount}/ckpt/b; echo done"),
    )
    assert ran.stdout == "done\n"
    assert "1 file, 6 B" in ran.stderr
    assert (box.work / "results/b").read_text() == "PIXELS"
    run("sha256sum", "--check", "../sums", cwd=box.work / "results")
    assert sorted(os.listdir(box.work)) == ["images", "results", "sums"]
    assert box.leftovers() == []


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_job_keeps_its_callers_huge_pages_and_a_daemon_has_them_off(box, allowed):
    box.words[:0] = with_huge_pages(allowed)
    mayfly, look = box.words[-1], "grep THP_enabled /proc/self/status"
    ran = box("run", *script(f"{look}; {mayfly} exec -- {look}"))
    assert ran.stdout == f"THP_enabled:\t{allowed}\n" * 2
    box("up")
    daemon = Path(f"/proc/{box.status()['nodes'][0]['pid']}/status").read_text()
    box("down")
    assert "THP_enabled:\t0\n" in daemon


def test_the_readmes_job_runs(box):
    job = re.search(r"&& mayfly (run .*?)\n```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    shutil.copytree(REPOSITORY / "src", box.work / "src")
    box(*shlex.split(job.replace("\\\n", "").replace("/tmp/bb", f"{box.temporary}/bb")))
    assert "data/main.rs\n" in run("tar", "tf", box.work / "results/data.tar.gz").stdout


def test_one_instance_runs_inside_another(box):
    inner = f"{box.words[-1]} run --stage-in a a --stage-out a b -- true"
    (box.work / "a").write_text("text")
    box("run", *script(f'{inner}; cp b "$MAYFLY_MOUNT/c"; cmp a "$MAYFLY_MOUNT/c"'))


def test_run_needs_no_options_and_passes_on_its_input(box):
    ran = box("run", *script('cat > "$MAYFLY_MOUNT/a"; cat "$MAYFLY_MOUNT/a"'), input="text")
    assert ran.stdout == "text"
    assert box.leftovers() == []


def test_the_command_itself_may_be_in_the_mount(box):
    (box.work / "job.sh").write_text("#!/bin/sh\necho ran\n")
    (box.work / "job.sh").chmod(0o755)
    options = ["--access", "preload", "--mount", "bb", "--stage-in", "job.sh", "job.sh"]
    assert box("run", *options, "--", "bb/job.sh").stdout == "ran\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (script("exit 7"), 7),
        (script("kill -SEGV $$"), 139),
        (["--", "no-such-program"], 127),
        (["--", "/etc/passwd"], 126),
    ],
)
def test_run_has_its_commands_status(box, command, status):
    box(
        "run",
        "--stage-out",
        "never-written",
        "results",
        *command,
        status=status,
        env={"PATH": "/usr/bin:/bin"},
    )
    assert box.leftovers() == []


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_run_passes_on_a_signal_and_then_stages_out(box, sent):
    farewell = f"trap 'echo bye > $MAYFLY_MOUNT/ckpt/bye; exit 3' {sent.value}"
    process = box.start(
        "run", "--nodes", 2, "--stage-out", "ckpt", "out", *waiting_script(farewell)
    )
    process.stdout.readline()
    process.send_signal(sent)
    assert process.wait(30) == 3
    assert sorted(os.listdir(box.work / "out")) == ["bye", "last"]


def test_ctrl_c_reaches_the_command_and_not_the_daemons(box):
    keyboard, terminal = pty.openpty()
    box.words = ["setsid", "--ctty", *box.words]
    process = box.start("run", "--stage-out", "ckpt", "out", *waiting_script(), stdin=terminal)
    process.stdout.readline()
    os.write(keyboard, b"\x03")
    assert process.wait(30) == 130
    assert (box.work / "out/last").read_text() == "saved\n"
    os.close(keyboard)
    os.close(terminal)


def test_a_killed_run_still_stages_out_and_leaves_nothing(box):
    process = box.start("run", "--nodes", 3, "--stage-out", "ckpt", "out", *waiting_script())
    command = int(process.stdout.readline())
    process.kill()
    wait_until(lambda: not box.leftovers(), "the instance to go")
    assert not is_running(command)
    assert (box.work / "out/last").read_text() == "saved\n"


def test_a_failed_stage_out_keeps_the_data_for_a_retry(box):
    spoil = 'mkdir -p out/weights "$MAYFLY_MOUNT/ckpt"; echo 1 > "$MAYFLY_MOUNT/ckpt/weights"'
    ran = box("run", "--nodes", 2, "--stage-out", "ckpt", "out", *script(spoil), status=OWN_FAILURE)
    assert "weights" in ran.stderr
    retry = re.search(r"To retry: +mayfly (.*)", ran.stderr)[1].split()
    assert "weights" in box(*retry, status=1).stderr
    (box.work / "out/weights").rmdir()
    box(*retry)
    assert (box.work / "out/weights").read_text() == "1\n"


def test_a_misspelt_stage_out_keeps_the_data_until_it_is_discarded(box):
    write = script('echo 1 > "$MAYFLY_MOUNT/ckpt"')
    ran = box("run", "--stage-out", "cpkt", "out", *write, status=OWN_FAILURE)
    assert "cpkt" in ran.stderr
    box(*re.search(r"To discard it: +mayfly (.*)", ran.stderr)[1].split())
    assert box.leftovers() == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--stage-in", "no-such-source", "data"], "no-such-source"),
        (["--dataset", "no-such-source", "data"], "no-such-source"),
        (["--stage-out", "ckpt", "/usr/results"], "/usr/results"),
        (["--drain", "ckpt", "/usr/results"], "/usr/results"),
        (["--stage-out", "ckpt", "out", "--manifest", "/usr/sums"], "/usr/sums"),
        (["--scratch", "/usr/lib"], "/usr/lib"),
        (["--scratch", "/etc/passwd"], "/etc/passwd"),
        (["--mount", "/etc"], "/etc would hide existing files"),
        (["--mount", "/usr/bb"], "/usr/bb"),
        (["--mount", "bb", "--scratch", "bb/scratch"], "would hide scratch"),
        (["--mount", "bb", "--stage-out", "ckpt", "bb/out"], "bb/out is inside the mount"),
        (["--capacity", "12 parsecs"], "12 parsecs"),
        (["--capacity", "-1G"], "-1G"),
        (["--memory", "0"], "--memory"),
        (["--stage-in", "/etc/passwd", "a/../../b"], "a/../../b leaves the mount"),
        (["--stage-out", "/etc", "out"], "/etc leaves the mount"),
        (["--copies", "2"], "--copies 2"),
        (["--nodes", "0"], "--nodes"),
        (["--name", "../up"], "../up"),
        (["--access", "preload", "--allow-other"], "--allow-other"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_refused_by_name_before_the_command_starts(box, options, named):
    refused = box("run", *options, "--", "touch", "ran", status=None)
    assert refused.returncode in (2, OWN_FAILURE)
    assert named in refused.stderr
    assert os.listdir(box.work) == []
    assert box.leftovers() == []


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
    (folder,) = box.runtime.iterdir()
    for node in box.status()["nodes"]:
        (address,) = listening_addresses(node["pid"])
        assert address.startswith("0100007F:")
        for private in (folder, folder / str(node["rank"]), Path(node["scratch"])):
            assert stat.S_IMODE(private.stat().st_mode) == 0o700
        assert stat.S_IMODE((folder / str(node["rank"]) / "control").stat().st_mode) == 0o600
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


def test_progress_is_a_bar_on_a_terminal_and_plain_in_a_log(box):
    (box.work / "many").mkdir()
    for number in range(50):
        (box.work / f"many/{number}").write_text("x")
    box("up", "--nodes", 2)
    screen, terminal = pty.openpty()
    run("stty", "-F", os.ttyname(terminal), "cols", 100, "rows", 24)
    box.env["TERM"] = "xterm"

    # The copies last for as long as one node is held up.
    held = box.status()["nodes"][1]["pid"]
    os.kill(held, signal.SIGSTOP)
    on_terminal = box.start("stage-in", "many", "a", stderr=terminal)
    in_log = box.start("stage-in", "many", "b")
    assert re.match(r"mayfly: stage-in .* -> b: .*/s, .* files$", in_log.stderr.readline())
    assert re.search(rb"stage-in \[[=> ]{20}\] .*/s, ", os.read(screen, 4096))
    os.kill(held, signal.SIGCONT)
    while b"50 files, 50 B" not in os.read(screen, 1 << 16):
        pass
    assert re.search(r"b: 50 files, 50 B in .* s\n$", rest := in_log.communicate()[1])
    assert "\x1b" not in rest
    assert on_terminal.wait(30) == 0
    os.close(screen)
    os.close(terminal)
    box("down")


@pytest.mark.parametrize("ending", ["down", "SIGTERM"])
def test_daemon_makes_a_cluster_under_another_launcher(box, ending):
    make_secret = f"umask 077; echo {secrets.token_hex(16)} > secret; echo text > source"
    run(*as_ordinary_user(), "sh", "-c", make_secret, cwd=box.work)
    peers = ",".join(f"127.0.0.1:{port}" for port in free_ports(2))
    shared = ["--peers", peers, "--secret-file", "secret", "--stage-in", "source", "a"]
    daemons = [
        box.start(
            "daemon", "--rank", rank, "--name", f"n{rank}", *shared, "--stage-out", "b", "copy"
        )
        for rank in (1, 0)
    ]
    assert [daemon.stdout.readline() for daemon in daemons] == ["ready\n"] * 2
    box("exec", "--name", "n1", *script('cp "$MAYFLY_MOUNT/a" "$MAYFLY_MOUNT/b"'))
    if ending == "down":
        box("down", "--name", "n1")
    else:
        for daemon in daemons:
            daemon.terminate()
    assert [daemon.wait(30) for daemon in daemons] == [0, 0]
    assert (box.work / "copy").read_text() == "text\n"


def test_daemon_names_the_peer_that_never_came(box):
    run(
        *as_ordinary_user(), "sh", "-c", "umask 077; head -c 32 /dev/urandom > secret", cwd=box.work
    )
    own, absent = (f"127.0.0.1:{port}" for port in free_ports(2))
    words = ["daemon", "--rank", 0, "--peers", f"{own},{absent}", "--secret-file", "secret"]
    assert absent in box(*words, "--barrier-deadline", "0.5s", status=1).stderr
    (box.work / "secret").chmod(0o644)
    assert "mode 600" in box(*words, status=1).stderr


def test_each_module_uses_only_those_after_it_in_the_table():
    source = REPOSITORY / "src"
    table = "".join(re.findall(r"^//! \|.*", (source / "main.rs").read_text(), re.MULTILINE))
    order = re.findall(r"\[`(\w+)`\]", table)
    assert {path.stem for path in source.iterdir()} == {*order, "main", "seeded"}
    for place, module in enumerate(order):
        for path in [*source.glob(f"{module}.rs"), *source.glob(f"{module}/*.rs")]:
            code = re.sub("//.*", "", path.read_text())
            named = " ".join(re.findall(r"\bcrate::(\w+|\{.*?\})", code, re.DOTALL))
            assert set(re.findall(r"\w+", named)) & set(order[:place]) == set(), path
