"""`mayfly daemon`: a cluster that a launcher other than Slurm starts."""

import secrets

import pytest

from harness import (
    as_ordinary_user,
    run,
)
from harness.ports import free_ports
from harness.sandbox import script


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
