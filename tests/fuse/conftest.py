"""Fixtures for the tests that use both fronts together."""

import pytest

from harness import Agent, Instance
from harness.fronts import Place


@pytest.fixture(scope="module")
def both(mayfly):
    with Instance("--capacity", "1G", access="both", nodes=3) as instance:
        yield instance


@pytest.fixture
def on(both, tmp_path):
    """Starts a process on a front and a node, in the test's own directory."""
    agents = []
    both.shell(f"mkdir {tmp_path.name}")

    def start(front, node=0):
        place = Place(front, both.prefix(node) * (front == "shim"), both.mount_on(node))
        agents.append(place.new_agent(tmp_path.name))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()


@pytest.fixture
def plain():
    """A process that uses mounts with no help from `mayfly exec`."""
    agent = Agent()
    yield agent
    agent.kill()
