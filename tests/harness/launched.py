"""A cluster on loopback with one `mayfly daemon` for each node, which can be lost and replaced."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

from harness.agent import Agent
from harness.commands import BINARY, clean_environment, is_running, run, wait_until
from harness.ports import free_ports


class LaunchedCluster(contextlib.ExitStack):
    def __init__(self, directory, nodes, *options):
        super().__init__()
        self.directory, self.options, self.ports = directory, options, free_ports(nodes)
        self.names = [f"test-{secrets.token_hex(4)}" for _ in range(nodes)]
        self.launchers, self.agents = {}, {rank: [] for rank in range(nodes)}

    def __enter__(self):
        (self.directory / "secret").touch(0o600)
        (self.directory / "secret").write_text(secrets.token_hex(32))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for launcher in [self.start(rank) for rank in range(len(self.names))]:
                assert launcher.stdout.readline() == b"ready\n"
            on_failure.pop_all()
        self.callback(self._discard)
        return self

    def _discard(self):
        for name in self.names:
            print(*(log.read_text() for log in Path("/dev/shm").glob(f"mayfly-*-{name}/log")))
        for rank, launcher in self.launchers.items():
            for agent in self.agents[rank]:
                agent.kill()
            if launcher.poll() is None:
                self.mayfly(rank, "down", "--discard", status=None)

    def ports_for(self, rank):
        return self.ports

    def start(self, rank):
        (scratch := self.directory / f"scratch-{rank}").mkdir(exist_ok=True)
        words = [BINARY, "daemon", "--name", self.names[rank], "--rank", rank, "--peers"]
        words += [",".join(f"127.0.0.1:{port}" for port in self.ports_for(rank))]
        words += ["--scratch", scratch, "--secret-file", self.directory / "secret"]
        words = [str(word) for word in (*words, "--access", "preload", *self.options)]
        launcher = subprocess.Popen(words, stdout=subprocess.PIPE, env=clean_environment())
        self.launchers[rank] = self.enter_context(launcher)
        self.callback(launcher.terminate)
        return launcher

    def mayfly(self, rank, subcommand, *arguments, **options):
        return run(BINARY, subcommand, "--name", self.names[rank], *arguments, **options)

    def agent(self, rank):
        agent = Agent([str(BINARY), "exec", "--name", self.names[rank], "--"])
        self.agents[rank].append(agent)
        agent(lambda: os.chdir(os.environ["MAYFLY_MOUNT"]))
        return agent

    def nodes(self, rank=0):
        """The status of every node, as `rank` sees it."""
        return json.loads(self.mayfly(rank, "status", "--json").stdout)["nodes"]

    def pids(self):
        return [node["pid"] for node in self.nodes()]

    def lose(self, rank):
        """Ends all processes of a node at once, and takes its scratch away."""
        daemon = self.nodes(rank)[rank]["pid"]
        keeper = int(Path(f"/proc/{daemon}/stat").read_text().rsplit(")", 1)[1].split()[1])
        launcher, agents = self.launchers.pop(rank), self.agents[rank]
        pids = [daemon, keeper, launcher.pid, *(agent.pid for agent in agents)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        launcher.wait()
        while agents:
            agents.pop().kill()
        wait_until(lambda: not any(map(is_running, pids)), f"node {rank} to end")
        shutil.rmtree(self.directory / f"scratch-{rank}")
        self.mayfly(rank, "down", "--discard")

    def replace(self, rank):
        """Starts an empty node in the place of a lost one, at another address."""
        [self.ports[rank]] = free_ports(1)
        assert self.start(rank).stdout.readline() == b"ready\n"
        self.callback(self._discard)

    def await_two_copies(self, rank):
        def is_mended():
            nodes = [node for node in self.nodes(rank) if node["rank"] in self.launchers]
            return all(
                (node["state"], node["lost"]) == ("up", False)
                and node["single_copy_entries"] == node["single_copy_bytes"] == 0
                for node in nodes
            )

        wait_until(is_mended, "everything to have two copies", 60)
