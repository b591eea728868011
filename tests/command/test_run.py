"""`mayfly run` on one machine: its command, staging at both ends, and leaving nothing."""

import os
import pty
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from harness import (
    REPOSITORY,
    is_running,
    run,
    wait_until,
)
from harness.commands import with_huge_pages
from harness.sandbox import OWN_FAILURE, script, waiting_script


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
    box(*shlex.split(job.replace("\\\n", "")))
    assert "src/main.rs\n" in run("tar", "tf", box.work / "results/src.tar.gz").stdout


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
