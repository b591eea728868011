"""A Python process that runs a test's functions somewhere else, usually on a node.

    node(os.mkdir, "d")                      # a call; its result or exception comes back
    node(lambda: os.stat("d").st_mode)       # lambdas, closures and the test's own functions too
    view = node.keep(mmap.mmap, fd, 0)       # stays there, and turns into the object in later calls
    node(lambda: view[:4])
    waiting = node.start(fcntl.flock, fd, fcntl.LOCK_EX)     # in the background
    waiting.result()

This file is also the program at the far end, so it imports nothing else of the harness.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle

CALL_TIMEOUT_S = 60


class Kept:
    """Stands for an object that stays in an agent."""

    def __init__(self, key):
        self.key = key

    def __reduce__(self):
        return (lambda key: sys.modules["__main__"].KEPT[key]), (self.key,)


class Pending:
    """A call that an agent is working on. It takes no other until `result` has returned."""

    def __init__(self, connection):
        self._connection = connection
        self.is_collected = False

    def is_done(self, within=0.0):
        return self._connection.poll(within)

    def result(self, timeout=CALL_TIMEOUT_S):
        if not self.is_done(timeout):
            raise AssertionError(f"the call did not return in {timeout} s")
        try:
            value, error = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise AssertionError("the agent died during the call") from None
        self.is_collected = True
        if error is not None:
            raise error
        return value


class Agent:
    """Starts the process, with the words of `prefix` before its command."""

    def __init__(self, prefix=(), env=None):
        self._connection, far_end = Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-P", __file__, str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=env,
            )
        self.pid = self.process.pid
        self._last_call = None

    def __call__(self, function, /, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result()

    def start(self, function, /, *arguments, **keywords):
        send_tests_by_value()
        self._connection.send_bytes(cloudpickle.dumps((function, arguments, keywords)))
        self._last_call = Pending(self._connection)
        return self._last_call

    def keep(self, function, /, *arguments, **keywords):
        def call_and_keep():
            kept = sys.modules["__main__"].KEPT
            kept.append(function(*arguments, **keywords))
            return len(kept) - 1

        return Kept(self(call_and_keep))

    def is_idle(self):
        is_busy = self._last_call is not None and not self._last_call.is_collected
        return self.process.poll() is None and not is_busy

    def reset(self):
        """Drops what was kept, closes what was opened, and leaves the working directory."""
        self(lambda: sys.modules["__main__"].reset())

    def exit(self):
        """Lets the process exit normally, with whatever it has open."""
        self._connection.close()
        assert self.process.wait(CALL_TIMEOUT_S) == 0

    def kill(self):
        self.process.kill()
        self.process.wait(CALL_TIMEOUT_S)
        self._connection.close()


def send_tests_by_value():
    """Spares the far end from importing the tests' modules, and all that they import."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("test_", "harness", "conftest")):
            cloudpickle.register_pickle_by_value(module)


def reset():
    KEPT.clear()
    gc.collect()
    for descriptor in set(os.listdir("/proc/self/fd")) - FIRST_DESCRIPTORS:
        with contextlib.suppress(OSError):
            os.close(int(descriptor))
    os.chdir("/")
    os.umask(0o022)


def answer(request):
    try:
        function, arguments, keywords = pickle.loads(request)
        return cloudpickle.dumps((function(*arguments, **keywords), None))
    except BaseException as error:
        error.add_note(f"In the agent:\n{traceback.format_exc()}")
        return cloudpickle.dumps((None, error))


def serve(connection):
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        connection.send_bytes(answer(request))


if __name__ == "__main__":
    KEPT = []
    FIRST_DESCRIPTORS = {"0", "1", "2", sys.argv[1]}
    sys.path.append(str(Path(__file__).parents[1]))
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
