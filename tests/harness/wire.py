"""Daemons on loopback that reach each other through relays, which listen in and do harm."""

import contextlib
import socket
import threading

from harness.launched import LaunchedCluster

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


class RelayedCluster(LaunchedCluster):
    """`relays[caller, server]` carries the calls of a pair."""

    def __init__(self, directory, nodes, *options):
        super().__init__(directory, nodes, *options)
        pairs = [(one, other) for one in range(nodes) for other in range(nodes) if one != other]
        self.relays = {pair: Relay(self.ports[pair[1]]) for pair in pairs}
        for relay in self.relays.values():
            self.callback(relay.close)

    def ports_for(self, rank):
        return [
            port if other == rank else self.relays[rank, other].port
            for other, port in enumerate(self.ports)
        ]
