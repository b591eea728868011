"""Two places to run programs that share one directory, for each way of reaching Mayfly."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from harness.agent import Agent
from harness.instance import Instance
from harness.trees import make_files

# Where only root may mount FUSE, the tests of it need root.
NEEDS_FUSE = [] if os.access("/dev/fuse", os.R_OK | os.W_OK) else [pytest.mark.needs_root]
ACCESS_MODES = ["preload", *(pytest.param(mode, marks=NEEDS_FUSE) for mode in ("fuse", "both"))]

# Each arrangement: `--access`, then the front and node of the first place and of the second.
# "local" is a plain directory. It shows that the tests ask for nothing that Linux does not do.
# "buffer" is a folder with content that is served in place.
ARRANGEMENTS = {
    "local": (None, ("local", 0), ("local", 0)),
    "preload": ("preload", ("shim", 0), ("shim", 1)),
    "fuse": ("fuse", ("fuse", 0), ("fuse", 1)),
    "both": ("both", ("shim", 0), ("fuse", 1)),
    "both-on-one-node": ("both", ("fuse", 1), ("shim", 1)),
    "buffer": ("preload", ("shim", 0), ("shim", 1)),
}
EVERY_ARRANGEMENT = [
    pytest.param(name, marks=NEEDS_FUSE if access in ("fuse", "both") else [])
    for name, (access, *_) in ARRANGEMENTS.items()
]


class Place:
    """One front on one node. Its agent lasts from test to test, because starting one is slow."""

    def __init__(self, front, prefix, mount):
        self.front = front
        self.prefix = prefix
        self.mount = mount
        self._agent = None

    def new_agent(self, directory):
        agent = Agent(self.prefix)
        agent(os.chdir, self.mount / directory)
        return agent

    @contextlib.contextmanager
    def agent_in(self, directory):
        """The lasting agent, in a directory of the mount. It closes everything afterwards."""
        if self._agent is None:
            self._agent = Agent(self.prefix)
        agent = self._agent
        agent(os.makedirs, self.mount / directory, exist_ok=True)
        agent(os.chdir, self.mount / directory)
        yield agent
        if agent.is_idle():
            agent.reset()
        else:
            self.close()

    def close(self):
        if self._agent is not None:
            self._agent.kill()
            self._agent = None


@contextlib.contextmanager
def arrange(name):
    """Yields the two places of an arrangement."""
    access, *seats = ARRANGEMENTS[name]
    with contextlib.ExitStack() as stack:
        if access is None:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
            places = [Place(front, [], directory) for front, _ in seats]
        elif name == "buffer":
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
            make_files(source, 20, 1000, directories=4)
            instance = stack.enter_context(Instance("--capacity", "1G", "--buffer", source))
            places = [Place(front, instance.prefix(node), source) for front, node in seats]
        else:
            instance = stack.enter_context(Instance("--capacity", "1G", access=access))
            # A FUSE mount needs no `mayfly exec`, which with `both` would add the shim.
            places = [
                Place(front, instance.prefix(node) * (front == "shim"), instance.mount_on(node))
                for front, node in seats
            ]
        for place in places:
            stack.callback(place.close)
        yield places
