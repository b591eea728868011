import contextlib

import pytest

from harness.disks import disk


@pytest.fixture
def disks(tmp_path):
    """Makes disks that outlast the test's instances, if it is asked for before `up`."""
    with contextlib.ExitStack() as stack:
        yield lambda name, *size: stack.enter_context(disk(tmp_path / name, *size))
