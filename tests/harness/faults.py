"""Ways to harm an instance, and to see what that costs its daemons."""

import contextlib
import json
import os
import signal
from pathlib import Path

from harness.commands import is_running, wait_until


def daemon_pid(instance, rank):
    return wait_until(lambda: instance.status()["nodes"][rank]["pid"], f"node {rank} to be up")


def daemon_log(instance):
    directory = instance.exec("printenv", "MAYFLY_NODE_DIR").stdout.removesuffix("\n")
    return Path(directory).parent / "log"


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def corrupt(directory, marker):
    """Flips a bit in every file below `directory` that holds `marker`. Returns how many did."""
    count = 0
    for path in filter(
        Path.is_file, [*Path(directory).rglob("*i"), *Path(directory).rglob("*i.*")]
    ):
        if (offset := path.read_bytes().find(marker)) >= 0:
            with open(path, "r+b") as file:
                file.seek(offset)
                file.write(bytes([marker[0] ^ 1]))
            count += 1
    return count


def check(instance, status=0):
    return json.loads(instance.mayfly("check", "--json", status=status).stdout)


def memory_bytes(pid, kind):
    """The sum of one line of `smaps`, over the mappings that are code and over the others."""
    sums, is_code = {True: 0, False: 0}, False
    for first, second, *_ in map(str.split, Path(f"/proc/{pid}/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            is_code = second == "r-xp"
        elif first == f"{kind}:":
            sums[is_code] += int(second) << 10
    return sums[True], sums[False]


def private_bytes(pid):
    """The memory of a process, without its code, and the files and shared memory that it maps."""
    return memory_bytes(pid, "Anonymous")[1]


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def kill_all(pids):
    """None of them gets the time to notice another's end."""
    for sent in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, sent)
    wait_until(lambda: not any(map(is_running, pids)), "the processes to end")
