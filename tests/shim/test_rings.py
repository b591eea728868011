"""io_uring on the shim: a ring costs only the files that it uses, and gets their right bytes."""

import contextlib
import subprocess

import pytest

from harness import REPOSITORY, Instance, compile_c
from harness.files import CHUNK, noise, read, write

PROGRAMS = REPOSITORY / "tests/programs"
SETUPS = ["plain", "polled", "indexed"]


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    output = tmp_path_factory.mktemp("programs") / "rings"
    return compile_c(PROGRAMS / "rings.c", output, f"-I{PROGRAMS}", "-luring")


@pytest.fixture(scope="module")
def cramped(mayfly):
    """An instance with a file that fits on none of its nodes."""
    with Instance("--capacity", "16M", nodes=3) as instance:
        instance.agent()(write, "large", b"x" * 24 * CHUNK)
        yield instance


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("case", ["idle", "stream"])
def test_nodes_with_rings_share_a_log_and_a_file_too_large_to_copy(cramped, rings, case, setup):
    cramped.shell("rm -f log")
    script = f'cd "$MAYFLY_MOUNT" && exec {rings} {case} {setup}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as running:
        for node in range(2):
            command = [*cramped.prefix(node), "sh", "-c", script]
            program = running.enter_context(subprocess.Popen(command, **pipes))
            assert program.stdout.readline() == b"ready\n"
        assert cramped.shell("cat log", node=2) == "xx"


def test_a_request_that_cannot_be_honoured_fails_by_itself(cramped, rings):
    cramped.shell(f"{rings} too-large plain")


def test_a_file_that_gets_a_closed_rings_number_is_not_taken_for_the_ring(shared, rings):
    shared.shell(f"{rings} probe plain")


@pytest.mark.parametrize("setup", [*SETUPS, "duplicated"])
@pytest.mark.parametrize("case", ["linked", "mixed", "registered"])
def test_a_ring_copies_a_remote_file(shared, rings, case, setup):
    data, remote, folder = noise(3 * CHUNK + 17), shared.agent(1), f"{case}-{setup}"
    shared.shell(f"mkdir {folder}")
    remote(write, f"{folder}/from", data)
    shared.shell(f"cd {folder}; {rings} {case} {setup}")
    assert remote(read, f"{folder}/to") == data


@pytest.mark.parametrize("setup", SETUPS)
def test_paths_in_requests_reach_the_mount(either, rings, setup):
    either.shell(f"mkdir {setup}; cd {setup}; {rings} paths {setup}")
    assert either.shell(f"cat {setup}/folder/*", node=1) == "hello"
