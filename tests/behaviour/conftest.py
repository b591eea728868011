"""The behaviour suite: every test here runs on every arrangement of two nodes and two fronts.

`a` and `b` are processes in the two places. Both start in the same new directory.
"""

import secrets

import pytest

from harness.fronts import EVERY_ARRANGEMENT, arrange


@pytest.fixture(scope="session", params=EVERY_ARRANGEMENT)
def arrangement(request):
    return request.param


@pytest.fixture(scope="session")
def places(arrangement):
    with arrange(arrangement) as places:
        yield places


@pytest.fixture
def directory():
    return secrets.token_hex(4)


@pytest.fixture
def a(places, directory):
    with places[0].agent_in(directory) as agent:
        yield agent


@pytest.fixture
def b(places, directory):
    with places[1].agent_in(directory) as agent:
        yield agent


@pytest.fixture
def beside_a(places, directory, a):
    """A second process in the place of `a`, which a test may kill."""
    agent = places[0].new_agent(directory)
    yield agent
    agent.kill()
