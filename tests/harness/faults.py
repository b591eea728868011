"""Ways to harm an instance, and to see what that costs its daemons."""

import contextlib
import json
import os
import signal
from pathlib import Path

from harness.commands import wait_until


def daemon_pid(instance, rank):
    return wait_until(lambda: instance.status()["nodes"][rank]["pid"], f"node {rank} to be up")


def daemon_log(instance):
    folder = instance.exec("printenv", "MAYFLY_NODE_DIR").stdout.removesuffix("\n")
    return Path(folder).parent / "log"


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def rot(folder, marker):
    """Flips a bit in every file below `folder` that holds `marker`. Returns how many did."""
    count = 0
    for path in filter(Path.is_file, Path(folder).rglob("*i")):
        if (offset := path.read_bytes().find(marker)) >= 0:
            with open(path, "r+b") as file:
                file.seek(offset)
                file.write(bytes([marker[0] ^ 1]))
            count += 1
    return count


def check(instance, status=0):
    return json.loads(instance.mayfly("check", "--json", status=status).stdout)


def private_bytes(pid):
    """The memory of a process, without the files and the shared memory that it has mapped."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))
