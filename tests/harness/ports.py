"""Ports on loopback for servers that have to be told theirs."""

import socket

_reservations = []


def free_ports(count):
    """Each stays bound, so the kernel picks it for no other socket. A server that names it and sets
    SO_REUSEADDR can still listen there, and until then connections are refused."""
    for _ in range(count):
        _reservations.append(reservation := socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
    return [reservation.getsockname()[1] for reservation in _reservations[-count:]]
