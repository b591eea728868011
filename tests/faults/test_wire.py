"""What a relay between real daemons learns and can change, and what late or repeated calls do."""

import contextlib
import os
import socket
import ssl
import time

import pytest

from harness import wait_until
from harness.files import CHUNK, error_of, names, noise, read, write
from harness.wire import REPLIES, REQUESTS, RelayedCluster

NAMES = [f"file-{number}" for number in range(12)]
TLS_ALERT = 21


@pytest.fixture
def cluster(mayfly, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda nodes, *options: stack.enter_context(RelayedCluster(tmp_path, nodes, *options))


def names_on(agent, rank, count):
    """Makes files at the top until `count` have their owner on `rank`."""
    found, number = [], 0
    while len(found) < count:
        agent(write, name := f"on-{rank}-{(number := number + 1)}")
        if agent(os.stat, name).st_ino >> 48 == rank:
            found.append(name)
    return found


def test_a_relay_learns_no_name_and_no_byte(cluster):
    nodes = cluster(2)
    writer, reader, data = nodes.agent(0), nodes.agent(1), b"the weights. " * CHUNK
    for name in NAMES:
        writer(write, f"classified-{name}", b"the weights")
    writer(write, "classified", data)
    assert reader(read, "classified") == data and len(reader(names)) == len(NAMES) + 1
    seen = [bytes for it in nodes.relays.values() for both in it.connections for bytes in both]
    assert sum(map(len, seen)) > len(data)
    assert not any(text in bytes for bytes in seen for text in (b"classified", b"weights"))


def test_what_a_relay_changes_is_never_taken(cluster):
    nodes = cluster(2)
    writer, reader = nodes.agent(0), nodes.agent(1)
    for seed in range(3):
        nodes.relays[0, 1].flips[REQUESTS] = nodes.relays[1, 0].flips[REPLIES] = 2
        writer(write, "file", noise(8 * CHUNK, seed))
        assert reader(read, "file") == noise(8 * CHUNK, seed)
        assert nodes.relays[0, 1].flips == nodes.relays[1, 0].flips == [0, 0]
    assert len(nodes.relays[0, 1].connections) > 3


def test_with_control_encrypted_only_long_data_shows_and_damage_to_it_is_found(cluster):
    nodes = cluster(2, "--encrypt", "control")
    writer, reader, data = nodes.agent(0), nodes.agent(1), b"the weights. " * CHUNK
    for flips in (0, 2):
        nodes.relays[0, 1].flips[REQUESTS] = nodes.relays[1, 0].flips[REPLIES] = flips
        writer(write, f"classified-{flips}", data)
        assert reader(read, f"classified-{flips}") == data
        assert nodes.relays[0, 1].flips == nodes.relays[1, 0].flips == [0, 0]
    seen = [bytes for it in nodes.relays.values() for both in it.connections for bytes in both]
    assert any(b"weights" in bytes for bytes in seen)
    assert not any(b"classified" in bytes for bytes in seen)

    # Whoever has listened cannot open a connection for data, with the ticket seen or the next one.
    ticket = next(
        bytes(it[:36]) for it, _ in reversed(nodes.relays[0, 1].connections) if it[:1] == b"P"
    )
    for number in range(ticket[3], ticket[3] + 2):
        assert answer_to(nodes.ports[1], ticket[:3] + bytes([number]) + ticket[4:]) == b""


def test_a_relay_cannot_pass_one_daemon_off_as_another(cluster):
    nodes = cluster(3, "--deadline", "3s")
    program, relay = nodes.agent(0), nodes.relays[0, 1]
    (name,) = names_on(nodes.agent(1), 1, 1)
    relay.target = nodes.ports[2]
    relay.reset()
    assert program(error_of, os.stat, name) == "EIO"
    relay.target = nodes.ports[1]
    wait_until(lambda: program(os.path.exists, name), "node 1 to be reached again")


def answer_to(port, said):
    """All that the daemon says until it hangs up."""
    answer = b""
    with socket.create_connection(("127.0.0.1", port), timeout=20) as stranger:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(said)
            while more := stranger.recv(1 << 16):
                answer += more
    return answer


def test_a_stranger_gets_nowhere_with_or_without_a_recording(cluster):
    nodes = cluster(2, "--deadline", "4s")
    program, pids, port = nodes.agent(0), nodes.pids(), nodes.ports[1]
    (name,) = names_on(program, 1, 1)
    program(os.unlink, name)
    recordings = [bytes(requests) for requests, _ in nodes.relays[0, 1].connections]
    nodes.agent(1)(write, name, b"newer")

    for recording in recordings:
        answer_to(port, recording)
    assert answer_to(port, b"") == b""
    assert answer_to(port, noise(100))[:1] in (b"", bytes([TLS_ALERT]))
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = version
        with pytest.raises(ssl.SSLError), socket.create_connection(("127.0.0.1", port), 20) as it:
            context.wrap_socket(it)
    assert program(read, name) == b"newer" and nodes.pids() == pids


def test_a_truncation_that_was_given_up_spares_newer_bytes(cluster):
    def save(name):
        with open(name, "wb") as file:
            file.write(b"x" * 8 * CHUNK)
            file.flush()
            os.fsync(file.fileno())

    nodes = cluster(3, "--deadline", "9s")
    reader, writer = nodes.agent(1), nodes.agent(2)
    (name,) = names_on(writer, 0, 1)
    writer(write, name, b"old")
    assert reader(read, name) == b"old"
    for pair in [(0, 1), (1, 0)]:
        nodes.relays[pair].hold()
    writer(save, name)
    for relay in nodes.relays.values():
        relay.release()
    # The reply to this comes after the late truncation has had its turn.
    (probe,) = names_on(writer, 1, 1)
    owner = nodes.agent(0)
    wait_until(lambda: owner(os.path.exists, probe), "node 1 to be reached again")
    assert owner(read, name) == writer(read, name) == b"x" * 8 * CHUNK


def test_changes_that_are_sent_again_after_many_others_apply_once(cluster):
    nodes = cluster(2, "--deadline", "100s")
    busy, logger, remover, relay = *map(nodes.agent, (0, 1, 1)), nodes.relays[1, 0]
    log, removed, other = names_on(busy, 0, 3)
    descriptor = logger(os.open, log, os.O_WRONLY | os.O_APPEND)
    logger(os.write, descriptor, b"1")

    relay.hold(REPLIES)
    calls = [logger.start(os.write, descriptor, b"2"), remover.start(os.unlink, removed)]
    wait_until(lambda: busy(read, log) == b"12", "the append")
    wait_until(lambda: not busy(os.path.exists, removed), "the removal")
    busy(write, removed, b"newer")
    many = busy(os.open, other, os.O_WRONLY | os.O_APPEND)
    for _ in range(10):
        busy(lambda: sum(os.write(many, b"x") for _ in range(3500)))
    relay.reset()
    time.sleep(0.1)
    relay.release()
    assert [call.result() for call in calls] == [1, None]
    assert (busy(read, log), busy(read, removed)) == (b"12", b"newer")
