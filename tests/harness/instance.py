"""A running Mayfly, driven only through the built command."""

import json
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from harness.agent import Agent
from harness.commands import BINARY, is_running, mounts_under, run, wait_until


class Instance:
    """`mayfly up` on construction; `mayfly down` and a check for leaks at the end of a `with`.

    `options` are further START options. `mayfly` is the command, with any words that go before it.
    """

    def __init__(self, *options, nodes=2, access="preload", env=None, mayfly=(BINARY,)):
        self.name = f"test-{secrets.token_hex(4)}"
        self.nodes = nodes
        self.access = access
        self._mayfly = list(mayfly)
        self._agents = []
        self._is_up = False

        self.directory = Path(tempfile.mkdtemp(prefix="mayfly-test-")).resolve()
        self.mount = self.directory / "mount"
        self.scratch = self.directory / "scratch"
        self.scratch.mkdir()
        for shared_with_the_user in (self.directory, self.scratch):
            shared_with_the_user.chmod(0o1777)
        start = ["--nodes", nodes, "--access", access, "--mount", self.mount]
        try:
            self.started = self.mayfly("up", *start, "--scratch", self.scratch, *options, env=env)
        except BaseException:
            shutil.rmtree(self.directory, ignore_errors=True)
            raise
        self._is_up = True

    def mayfly(self, subcommand, *arguments, **options):
        """Runs `mayfly SUBCOMMAND --name NAME ARGUMENTS`, with the options of `run`."""
        return run(*self._mayfly, subcommand, "--name", self.name, *arguments, **options)

    def prefix(self, node=0):
        """The words to put before a command so that it runs on a node."""
        words = [*self._mayfly, "exec", "--name", self.name, "--node", node, "--"]
        return [str(word) for word in words]

    def exec(self, *command, node=0, **options):
        """Runs a command on a node, with the options of `run`."""
        return run(*self.prefix(node), *command, **options)

    def shell(self, script, node=0, **options):
        """Runs a bash script at the top of the mount, and returns what it printed."""
        script = f'set -euo pipefail; cd "$MAYFLY_MOUNT"\n{script}'
        return self.exec("bash", "-c", script, node=node, **options).stdout

    def mount_on(self, node):
        """Where programs on a node see the files."""
        return Path(self.exec("printenv", "MAYFLY_MOUNT", node=node).stdout.removesuffix("\n"))

    def agent(self, node=0):
        """A new Python process on a node, at the top of the mount. It ends with the instance."""
        agent = Agent(self.prefix(node))
        self._agents.append(agent)
        agent(lambda: os.chdir(os.environ["MAYFLY_MOUNT"]))
        return agent

    def status(self):
        return json.loads(self.mayfly("status", "--json").stdout)

    def drain(self, **options):
        """Waits until every finished file is safe, with the options of `run`."""
        return self.mayfly("drain", "--wait", **options)

    def down(self, *arguments, **options):
        """Runs `mayfly down`. If that succeeds, nothing of the instance may be left."""
        for agent in self._agents:
            agent.kill()
        pids = [node["pid"] for node in self.status()["nodes"] if node.get("pid")]
        result = self.mayfly("down", *arguments, **options)
        if result.returncode == 0:
            self._is_up = False
            wait_until(lambda: not any(map(is_running, pids)), f"the daemons {pids} to end", 5)
            assert mounts_under(self.directory) == []
            assert [path for path in self.directory.rglob("*") if path != self.scratch] == []
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._is_up:
            self.down()
        shutil.rmtree(self.directory)
