"""A destination only ever shows a past of the job, at every step of a copy.

The daemons stop before each step that changes the destination, and it is checked then, as a crash
would leave it. A seed picks the way of saving, the node of each operation, the pauses, and a
fault. `MAYFLY_SEEDS=FIRST..END` runs others.
"""

import errno
import os
import re
import signal
import socketserver
import threading
import time
from random import Random

import pytest

from harness import REPOSITORY, Instance, compile_c
from harness.files import names
from harness.saving import OPERATIONS, WAYS, apply, check_order, check_resumable, look

SEEDS = range(*map(int, os.environ.get("MAYFLY_SEEDS", "0..14").split("..")))
FAULTS = ["kill", "full", "no exchange", "none"]
NODES = 3
SAVES = 5


class Observer(socketserver.UnixStreamServer):
    """Checks the destination before each step, and brings about the fault."""

    request_queue_size = 512

    def __init__(self, path, destination, fault, random):
        super().__init__(str(path), None)
        self.destination, self.fault, self.fault_step = destination, fault, random.randrange(5, 60)
        self.history, self.seen, self.daemons, self.complaints = [{}], {}, [], []
        self.steps, self.follows_deletions, self.full_steps = 0, True, 3

    def finish_request(self, connection, _):
        call, _, path = connection.makefile().readline().strip().partition(" ")
        self.steps += 1
        self.check(at_rest=call == "unlinkat" and bool(re.fullmatch(r"/\.mayfly-\w+\.part", path)))
        answer, is_due = 0, self.steps >= self.fault_step
        if self.fault == "kill" and is_due and self.daemons:
            for pid in self.daemons:
                os.kill(pid, signal.SIGKILL)
            # The ledger may have missed the last files, and then leaves them alone.
            self.daemons, self.follows_deletions = [], False
            return
        if self.fault == "full" and is_due and call in ("pwrite64", "mkdirat") and self.full_steps:
            answer, self.full_steps = errno.ENOSPC, self.full_steps - 1
        if self.fault == "no exchange" and call == "renameat2":
            answer = errno.EINVAL
        connection.sendall(bytes([answer]))
        connection.recv(1)

    def handle_error(self, *_):
        """A daemon that was waiting has been killed."""

    def check(self, at_rest):
        state, history = look(self.destination), list(self.history)
        # Where two renames stand in for an exchange, the old directory is briefly visible.
        state = {path: content for path, content in state.items() if ".replaced/" not in path}
        try:
            check_resumable(state)
            check_order(history, self.seen, state)
            assert state in history or not (at_rest and self.follows_deletions), "no past state"
        except AssertionError as error:
            shown = {path: content[:12] for path, content in sorted(state.items())}
            self.complaints.append(f"step {self.steps}: {str(error)[:200]}: {shown}")
        self.seen = state


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    source = REPOSITORY / "tests/programs/destination_steps.c"
    return compile_c(source, tmp_path_factory.mktemp("layer") / "steps.so", "-shared", "-fPIC")


def run_job(instance, observer, way, random, stages_out):
    agents = [instance.agent(node) for node in range(NODES)]
    for step in range(SAVES):
        for operation, path, *arguments in way(step, random):
            observer.history.append(apply(observer.history[-1], operation, path, *arguments))
            random.choice(agents)(OPERATIONS[operation], path, *arguments)
            time.sleep(random.choice([0] * 12 + [0.1, 0.4]))
        if random.random() < 0.5:
            # A kill may take the daemon that was asked.
            words = ["stage-out", ".", observer.destination] if stages_out else ["drain", "--wait"]
            instance.mayfly(*words, status=None if observer.fault == "kill" else 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_step_of_a_copy_leaves_a_past_of_the_job(layer, public_path, seed):
    random, destination, socket = Random(seed), public_path / "out", public_path / "socket"
    way, fault = WAYS[seed % len(WAYS)], FAULTS[seed % len(FAULTS)]
    stages_out = seed % 3 == 2
    destination.mkdir()
    options = ["--stage-out" if stages_out else "--drain", ".", destination]
    options += [] if stages_out else ["--drain-deletes"]
    environment = {"LD_PRELOAD": layer, "STEPS_FOLDER": destination, "STEPS_SOCKET": socket}
    with Observer(socket, destination, fault, random) as observer:
        observer.follows_deletions = not stages_out
        threading.Thread(target=observer.serve_forever, args=[0.02]).start()
        try:
            with Instance(*options, nodes=NODES, env=environment) as instance:
                observer.daemons = [node["pid"] for node in instance.status()["nodes"]]
                run_job(instance, observer, way, random, stages_out)
                observer.daemons = []
        finally:
            observer.shutdown()
    observer.check(at_rest=True)
    assert observer.complaints == [], (way.__name__, fault)
    assert observer.steps > 5 and observer.seen.items() >= observer.history[-1].items()
    assert [name for name in names(destination) if name.startswith(".mayfly-")] == []
