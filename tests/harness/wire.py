"""Daemons on loopback that reach each other through relays, which listen in and do harm."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import threading

from harness.agent import Agent
from harness.commands import BINARY, clean_environment, run
from harness.sandbox import free_ports

REQUESTS, REPLIES = 0, 1


class Relay:
    """Passes connections on to a port. What it holds back arrives later, as with TCP."""

    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.target = self.listener.getsockname()[1], port
        self.connections = []  # For each, the bytes of its requests and of its replies.
        self.flowing = [threading.Event(), threading.Event()]
        self.flips = [0, 0]  # So many of the next long reads get a bit flipped.
        self._sockets = []
        self.release()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, *directions):
        for direction in directions or (REQUESTS, REPLIES):
            self.flowing[direction].clear()

    def release(self):
        for flowing in self.flowing:
            flowing.set()

    def reset(self):
        """Ends the connections, with what was held back."""
        ended, self._sockets = self._sockets, []
        for end in ended:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.reset()
        self.release()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._connect(self.listener.accept()[0])

    def _connect(self, caller):
        try:
            server = socket.create_connection(("127.0.0.1", self.target))
        except ConnectionRefusedError:
            return caller.close()
        self._sockets += [caller, server]
        self.connections.append(seen := (bytearray(), bytearray()))
        for direction, ends in enumerate([(caller, server), (server, caller)]):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = (*ends, direction, seen[direction])
            threading.Thread(target=self._pass, args=arguments, daemon=True).start()

    def _pass(self, source, sink, direction, seen):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                self.flowing[direction].wait()
                if self.flips[direction] and len(data) > 4096:
                    self.flips[direction] -= 1
                    data[len(data) // 2] ^= 1
                seen += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class RelayedCluster(contextlib.ExitStack):
    """One `mayfly daemon` for each node. `relays[caller, server]` carries the calls of a pair."""

    def __init__(self, directory, nodes, *options):
        super().__init__()
        self.directory, self.options, self.ports = directory, options, free_ports(nodes)
        self.names = [f"test-{secrets.token_hex(4)}" for _ in range(nodes)]
        pairs = [(one, other) for one in range(nodes) for other in range(nodes) if one != other]
        self.relays = {pair: Relay(self.ports[pair[1]]) for pair in pairs}
        for relay in self.relays.values():
            self.callback(relay.close)

    def __enter__(self):
        (self.directory / "secret").touch(0o600)
        (self.directory / "secret").write_text(secrets.token_hex(32))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            daemons = [self._start(rank) for rank in range(len(self.names))]
            for daemon in daemons:
                assert daemon.stdout.readline() == b"ready\n"
            on_failure.pop_all()
        self.callback(run, BINARY, "down", "--discard", "--name", self.names[0])
        return self

    def _start(self, rank):
        ports = [
            port if other == rank else self.relays[rank, other].port
            for other, port in enumerate(self.ports)
        ]
        (scratch := self.directory / f"scratch-{rank}").mkdir()
        words = [BINARY, "daemon", "--name", self.names[rank], "--rank", str(rank), "--peers"]
        words += [",".join(f"127.0.0.1:{port}" for port in ports), "--scratch", scratch]
        words += ["--secret-file", self.directory / "secret", "--access", "preload", *self.options]
        daemon = subprocess.Popen(words, stdout=subprocess.PIPE, env=clean_environment())
        self.enter_context(daemon)
        self.callback(daemon.terminate)
        return daemon

    def agent(self, rank):
        agent = Agent([str(BINARY), "exec", "--name", self.names[rank], "--"])
        self.callback(agent.kill)
        agent(lambda: os.chdir(os.environ["MAYFLY_MOUNT"]))
        return agent

    def pids(self):
        status = json.loads(run(BINARY, "status", "--json", "--name", self.names[0]).stdout)
        return [node["pid"] for node in status["nodes"]]
